"""What tells one result from another: its subject, a readable name for its folder, and a digest."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dist_la.config import RECIPES, Settings, as_stored, build, fields, flatten, nest, read_recipe
from dist_la.config.evaluate import EvalSettings
from dist_la.encoders.loading import Origin
from dist_la.encoders.saved import SavedEncoder
from dist_la.errors import UsageError
from dist_la.storage.run_folder import RunFolder


@dataclass(frozen=True)
class Subject:
    """What is evaluated, and on what."""

    encoder: SavedEncoder
    origin: Origin
    data: Mapping[str, Any]  # the source, fingerprint and size of each set
    data_name: str | None  # None for the run's own data


def run_of(settings: EvalSettings, origin: Origin) -> RunFolder:
    """The folder whose `eval/` gets the result."""
    if run := RunFolder(settings.out) if settings.out else origin.run:
        return run
    raise UsageError(f"{settings.encoder} belongs to no run, so say where the result goes: out=FOLDER")


def task_digest(kind: str, settings: EvalSettings, subject: Subject) -> str:
    """A digest of all that decides a result, except the weights: protocol, network, preprocessing and data."""
    encoder, sets = subject.encoder, {name: each["fingerprint"] for name, each in subject.data.items()}
    protocol = _changed(type(settings), settings.protocol())
    network = [_changed(type(each), each.model_dump(mode="json")) for each in (encoder.model, encoder.image)]
    return digest([kind, protocol, network, sets])


def _changed(kind: type[Settings], tree: Mapping[str, Any]) -> dict[str, Any]:
    """Only those that differ from their defaults, so that a digest stays the same when a version adds settings."""
    defaults = flatten(as_stored(kind, {}))
    return {key: value for key, value in flatten(tree).items() if value != defaults.get(key)}


def folder_name(kind: str, settings: EvalSettings, subject: Subject) -> str:
    """The name of a result's folder: the kind of evaluation, and then whatever differs from its defaults."""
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
