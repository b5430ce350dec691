"""Where an evaluation's result goes, so that it never overwrites a different one."""

import hashlib
import json
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dist_la.config import RECIPES, Location, build, fields, flatten, nest, read_recipe
from dist_la.encoders.encoder import Encoder
from dist_la.encoders.extractor import EncoderJobSettings
from dist_la.encoders.loading import Origin
from dist_la.errors import UsageError
from dist_la.runtime.world import World
from dist_la.storage import files
from dist_la.storage.locks import locked
from dist_la.storage.results import RESULTS, read_and_log, write_results
from dist_la.storage.run_folder import RunFolder

_IDENTITY = "identity.json"
SCRATCH = "checkpoints"  # what lets an evaluation resume; deleted with the result
_NOT_PROTOCOL = {
    **dict.fromkeys(["encoder", "out", "recipe", "device", "hang_seconds", "checkpoint_steps"], True),
    "data": {"train", "val", "source", "workers", "max_unreadable", "shuffle_buffer"},
}


class EvalSettings(EncoderJobSettings):
    out: Location | None = None
    """The folder whose `eval/` gets the result; by default the encoder's run."""
    recipe: str | None = None
    """A named protocol, or a YAML file of these settings."""

    def protocol(self) -> dict[str, Any]:
        """The settings that can change the result."""
        return self.model_dump(mode="json", exclude=_NOT_PROTOCOL)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Subject:
    """What is evaluated, and on what."""

    encoder: Encoder
    origin: Origin
    data: Mapping[str, Any]  # of each set: source, fingerprint, size
    data_name: str | None  # None for the run's own data


@dataclass(frozen=True)
class ResultFolder:
    path: Path
    header: dict[str, Any]
    world: World

    def earlier_result(self) -> dict[str, Any] | None:
        """What an earlier job has found, if one has finished. Every rank calls this."""
        done = self.world.is_main and (self.path / RESULTS).exists()
        return self.world.share(read_and_log(self.path) if done else None)

    def write(self, metrics: Mapping[str, float], details: Mapping[str, Any]) -> dict[str, Any]:
        """Store the main rank's result, and return it. The `metrics` are its headline. Every rank calls this."""
        results = None
        if self.world.is_main:
            results = write_results(self.path, metrics, {**details, **self.header}, self.header["encoder"]["step"] or 0)
            files.remove(self.path / SCRATCH)
        return self.world.share(results)


def run_of(settings: EvalSettings, origin: Origin) -> RunFolder:
    if run := RunFolder(settings.out) if settings.out else origin.run:
        return run
    raise UsageError(f"{settings.encoder} belongs to no run, so say where the result goes: out=FOLDER")


@contextmanager
def result_folder(kind: str, settings: EvalSettings, subject: Subject, world: World) -> Iterator[ResultFolder]:
    """Find and lock the folder of this very evaluation. Every rank calls this."""
    encoder, run = subject.encoder, run_of(settings, subject.origin)
    protocol = {"kind": kind, **settings.protocol(), "image": encoder.image.identity()}
    about = {"name": settings.encoder, "backbone": encoder.model.backbone, "step": encoder.step}
    header = {"protocol": protocol, "encoder": {**about, "weights": encoder.fingerprint()}, "data": subject.data}
    data = {name: each["fingerprint"] for name, each in subject.data.items()}
    identity = {"task": _digest([protocol, data]), "weights": header["encoder"]["weights"], "step": encoder.step}
    with ExitStack() as stack:
        path = None
        if world.is_main:
            path = run.evaluations / _name(kind, settings, subject)
            before = files.read_json(path / _IDENTITY) if (path / _IDENTITY).exists() else identity
            if (
                before["task"] == identity["task"]
                and before["weights"] != identity["weights"]
                and run == subject.origin.run
            ):
                _retire(path, before)  # the run has trained on, and the plain name is for its newest weights
            elif (before["task"], before["weights"]) != (identity["task"], identity["weights"]):
                path = path.with_name(f"{path.name}-{_digest(identity)}")
            stack.enter_context(locked(path))
            files.write_json(path / _IDENTITY, identity)
        yield ResultFolder(world.share(path), header, world)


def _retire(path: Path, identity: Mapping[str, Any]) -> None:
    names = [f"{path.name}-step-{identity['step']}", f"{path.name}-step-{identity['step']}-{uuid.uuid4().hex[:6]}"]
    with locked(path):
        path.rename(next(path.with_name(name) for name in names if not path.with_name(name).exists()))


def _name(kind: str, settings: EvalSettings, subject: Subject) -> str:
    """The kind, and then whatever differs from its defaults."""
    recipe = read_recipe(settings.recipe, type(settings), RECIPES / kind) if settings.recipe else {}
    required = {key: "." for key, field in fields(type(settings)) if field.is_required()}
    defaults = flatten(build(type(settings), recipe, nest(required.items())).protocol())
    changes = [f"{key}-{value}" for key, value in flatten(settings.protocol()).items() if value != defaults.get(key)]
    origin, parts = subject.origin, [kind, settings.recipe and Path(settings.recipe).stem]
    chosen = origin.run and origin.checkpoint and Path(settings.encoder).expanduser().absolute() != origin.run.path
    if origin.run and chosen and subject.encoder.step != origin.run.read_record().get("last_step"):
        parts.append(f"step-{subject.encoder.step}")
    parts += [subject.data_name, *(changes if len("".join(changes)) < 60 else [_digest(changes)])]
    return re.sub(r"[^\w.]+", "-", "-".join(filter(None, parts))).strip("-")


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]
