"""Which settings a run that resumes takes from its checkpoint, and which ones may change."""

import logging
from contextlib import suppress

from dist_la.config import as_stored, build, flatten, nest
from dist_la.config.train import TrainSettings
from dist_la.errors import UsageError
from dist_la.storage.checkpoints import Checkpoint, list_checkpoints
from dist_la.storage.run_folder import RunFolder, find_changes

log = logging.getLogger(__name__)

# The training images may move too: they are compared by their fingerprint instead.
FREE_TO_CHANGE = (
    "out",
    "max_steps",
    "device",
    "precision",
    "compile",
    "la.search",
    "hang_seconds",
    "data",
    "checkpoint",
    "monitor",
    "evaluate",
)
# These may differ as long as no step has used them, so that several runs can share a warm-up.
_FREE_UNTIL_AGGREGATION = ("ir_epochs", "la", "clustering")


def holds_work(checkpoint: Checkpoint) -> bool:
    """Whether anything was trained before it. If not, the run may start afresh with other settings."""
    return checkpoint.step > 0 or checkpoint.facts["settings"]["model"]["head"] == "adapter"


def latest_work(folder: RunFolder) -> Checkpoint | None:
    """The checkpoint whose settings a run in `folder` must keep. Refuses a folder that `train` cannot use."""
    latest = folder.check_usable("train")
    for checkpoint in () if latest else map(Checkpoint, list_checkpoints(folder.checkpoints)[:1]):
        with suppress(UsageError):  # a damaged one is set aside later
            return checkpoint if checkpoint.kind == "train" and holds_work(checkpoint) else None
    return latest


def as_begun(settings: TrainSettings, checkpoint: Checkpoint) -> TrainSettings:
    """Fill in what the user has not given and the run has settled.

    That is the images' measured range, the settings that are newer than the run, and under `derive` all the others.
    """
    given, stored = flatten(settings.model_dump(exclude_unset=True)), flatten(checkpoint.facts["settings"])
    settled = {
        key: value
        for key, value in flatten(as_stored(TrainSettings, checkpoint.facts["settings"])).items()
        if key not in stored or (settings.derive and not _is_free(key))
    }
    if settings.image.value_range is None:
        given["image.value_range"] = stored.get("image.value_range")
    return build(TrainSettings, nest(settled.items()), nest(given.items()))


def refuse_changes(settings: TrainSettings, checkpoint: Checkpoint, num_images: int) -> None:
    """Refuse settings that would make the rest of the run differ from what it began as."""
    before, now = checkpoint.facts["settings"], settings.stored()
    free: tuple[str, ...] = FREE_TO_CHANGE
    if settings.epochs > before["epochs"]:
        free += ("epochs",)
    if before["image"].get("value_range") is None:
        free += ("image.value_range",)
    epoch = (checkpoint.step - 1) // -(-num_images // before["batch_size"])  # of the latest step
    warming_up = not settings.aggregates_in(epoch) and (before["method"] == "ir" or epoch < before["ir_epochs"])
    if warming_up and settings.model.head != "adapter":  # an adapter in that place was trained before the first step
        free += _FREE_UNTIL_AGGREGATION
        if "method" in settings.model_fields_set:  # forgetting to repeat method=ir must not turn a baseline into LA
            free += ("method",)
    RunFolder(settings.out).refuse_changes(find_changes(TrainSettings, before, now, free))
    for change in find_changes(TrainSettings, before, now, FREE_TO_CHANGE):
        log.warning("%s", change)


def _is_free(key: str) -> bool:
    return key in FREE_TO_CHANGE or key.partition(".")[0] in FREE_TO_CHANGE
