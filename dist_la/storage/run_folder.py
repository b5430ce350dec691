"""A run folder: where its files lie, and whether a command may continue it."""

import platform
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml

from dist_la import __version__
from dist_la.config import flatten
from dist_la.errors import UsageError
from dist_la.runtime import hardware
from dist_la.runtime.world import World
from dist_la.storage import files
from dist_la.storage.metrics import METRICS

MODEL = "model.safetensors"
LEARNER, PREDICTIONS = "learner.safetensors", "predictions.safetensors"  # in a checkpoint of `online`


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def record(self) -> Path:
        return self.path / "run.json"

    @property
    def error(self) -> Path:
        return self.path / "error.json"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def export(self) -> Path:
        return self.path / "export" / MODEL

    @property
    def evaluations(self) -> Path:
        return self.path / "eval"

    def read_record(self) -> dict[str, Any]:
        return files.read_json(self.record) if self.record.exists() else {}

    @contextmanager
    def claimed(self, world: World) -> Iterator[None]:
        """Be the only job that writes here. Every rank calls this."""
        with files.locked(self.path) if world.is_main else nullcontext():
            ours = (self.config, self.checkpoints, self.export.parent, self.path / METRICS)
            if world.is_main and not self.record.exists() and (taken := [path for path in ours if path.exists()]):
                raise files.FolderInUse(
                    f"{self.path} is not a run folder, and has {taken[0].name}. Choose another `out`"
                )
            world.barrier()
            yield

    def refuse_to_lose_export(self) -> None:
        """Called when there is no checkpoint to resume from."""
        if self.export.exists():
            raise UsageError(f"{self.path} has an export but no checkpoint. Use init_from with another `out`")

    def start(self, config: Mapping[str, Any], world: World, **facts: Any) -> None:
        """Record the resolved settings, and that a job has started or restarted. The caller holds the lock."""
        files.remove(self.error)
        for folder in (self.path, self.export.parent):
            files.remove_partial_files(folder)
        packages = {name: version(name) for name in ("torch", "torchvision", "numpy", "pillow")}
        record = {
            "state": "running",
            "restarts": self.read_record().get("restarts", -1) + 1,
            "versions": {"python": platform.python_version(), "dist_la": __version__, **packages},
            "hardware": {"ranks": world.size, **hardware.describe(world.device)},
        }
        files.write_json(self.record, record | facts)
        files.write_text(self.config, yaml.safe_dump(dict(config), sort_keys=False, allow_unicode=True))

    def update(self, **facts: Any) -> None:
        files.write_json(self.record, self.read_record() | facts)


def find_changes(before: Mapping[str, Any], now: Mapping[str, Any], free: Collection[str]) -> list[str]:
    """In words. `free` lists the keys and sections to pass over."""
    before, now = flatten(before), flatten(now)
    return [
        f"{key} was {before[key]} and is now {value}"
        for key, value in now.items()
        if before.get(key, value) != value and key not in free and key.partition(".")[0] not in free
    ]


def refuse_changes(folder: Path, before: Mapping[str, Any], now: Mapping[str, Any], free: Collection[str]) -> None:
    """Refuse to continue with settings that differ and are not `free` to."""
    if changes := find_changes(before, now, free):
        advice = f"{folder} holds a run with other settings. Put them back to resume it, or choose another `out`:"
        raise UsageError("\n  ".join([advice, *changes]))
