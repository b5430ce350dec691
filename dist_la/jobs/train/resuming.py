"""Which settings a run that resumes takes from its checkpoint, and which ones may change."""

import logging

from dist_la.config import flatten
from dist_la.config.train import TrainSettings
from dist_la.storage.checkpoints import Checkpoint
from dist_la.storage.run_folder import RunFolder, as_begun, find_changes

log = logging.getLogger(__name__)

# The training images may move too: they are compared by their fingerprint instead.
FREE_TO_CHANGE = (
    "out",
    "max_steps",
    "device",
    "precision",
    "compile",
    "micro_batches",
    "recompute",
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


def resumed_settings(settings: TrainSettings, checkpoint: Checkpoint) -> TrainSettings:
    """Under `derive`, the run keeps all that it has chosen, since it might choose otherwise on other hardware."""
    stored = checkpoint.facts["settings"]
    fixed = [key for key in flatten(stored) if {key, key.partition(".")[0]}.isdisjoint(FREE_TO_CHANGE)]
    return as_begun(settings, stored, also=fixed if settings.derive else ())


def refuse_changes(settings: TrainSettings, checkpoint: Checkpoint, num_images: int) -> None:
    """Refuse settings that would make the rest of the run differ from what it began as."""
    before, now = checkpoint.facts["settings"], settings.stored()
    free: tuple[str, ...] = FREE_TO_CHANGE
    if settings.epochs > before["epochs"]:
        free += ("epochs",)
    epoch = (checkpoint.step - 1) // -(-num_images // before["batch_size"])  # of the latest step
    warming_up = not settings.aggregates_in(epoch) and (before["method"] == "ir" or epoch < before["ir_epochs"])
    if warming_up and settings.model.head != "adapter":  # an adapter in that place was trained before the first step
        free += _FREE_UNTIL_AGGREGATION
        if "method" in settings.model_fields_set:  # forgetting to repeat method=ir must not turn a baseline into LA
            free += ("method",)
    RunFolder(settings.out).refuse_changes(find_changes(TrainSettings, before, now, free))
    for change in find_changes(TrainSettings, before, now, FREE_TO_CHANGE):
        log.warning("%s", change)
