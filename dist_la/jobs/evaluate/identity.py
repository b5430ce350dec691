"""What tells one result from another: a readable name for its folder, and a digest of all that decides it."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from dist_la.config import RECIPES, as_stored, build, fields, flatten, nest, read_recipe
from dist_la.config.evaluate import EvalSettings
from dist_la.jobs.evaluate.subject import Subject

# The digests of format 1 hold these settings, by section. Any other counts only when it differs from what it would
# have been then, so that a stored result, or a stopped probe, is still found after settings are added.
_ALWAYS_IN_DIGEST = {
    "": "kind seed precision batch_size k temperature layer gallery solver layers held_out epochs rates momentum "
    "weight_decay crops methods new_share shots random_start",
    "augment": "size min_area max_ratio flip grey jitter brightness contrast saturation hue",
    "data": "train_split val_split",
    "detector": "min_side max_side anchor_sizes region_size regions_per_image proposals frozen_stages batchnorm",
    "estimator": "n_components objective n_centroids metric targets",
    "optimizer": "kind lr momentum weight_decay",
    "schedule": "kind milestones factor ramp_epochs",
}


def task_digest(kind: str, settings: EvalSettings, subject: Subject) -> str:
    """Of the protocol, the preprocessing and the data, but not of the weights."""
    defaults = flatten(as_stored(type(settings), {}))

    def counts(key: str, value: Any) -> bool:
        section, _, name = key.rpartition(".")
        return name in _ALWAYS_IN_DIGEST.get(section, "").split() or value != defaults.get(key)

    protocol = nest(item for item in flatten({"kind": kind, **settings.protocol()}).items() if counts(*item))
    # Decoding at a reduced scale is a quicker way to the same crop.
    protocol["image"] = {key: value for key, value in subject.encoder.image.identity().items() if key != "reduce_jpeg"}
    return digest([protocol, {name: each["fingerprint"] for name, each in subject.data.items()}])


def folder_name(kind: str, settings: EvalSettings, subject: Subject) -> str:
    """The kind, and then whatever differs from its defaults."""
    recipe = read_recipe(settings.recipe, type(settings), RECIPES / kind) if settings.recipe else {}
    required = {key: "." for key, field in fields(type(settings)) if field.is_required()}
    defaults = flatten(build(type(settings), recipe, nest(required.items())).protocol())
    changes = [f"{key}-{value}" for key, value in flatten(settings.protocol()).items() if value != defaults.get(key)]
    origin, parts = subject.origin, [kind, settings.recipe and Path(settings.recipe).stem]
    chosen = origin.run and origin.checkpoint and Path(settings.encoder).expanduser().absolute() != origin.run.path
    if origin.run and chosen and subject.encoder.step != origin.run.read_record().get("last_step"):
        parts.append(f"step-{subject.encoder.step}")
    parts += [subject.data_name, *(changes if len("".join(changes)) < 60 else [digest(changes)])]
    return re.sub(r"[^\w.]+", "-", "-".join(filter(None, parts))).strip("-")


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]
