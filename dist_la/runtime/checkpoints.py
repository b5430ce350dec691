"""Checkpoints: folders of safetensors files that the ranks write together and a rename commits."""

import logging
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import PositiveInt
from torch import Tensor

from dist_la.config import Settings
from dist_la.errors import UsageError
from dist_la.runtime import files
from dist_la.runtime.watchdog import enter_phase
from dist_la.runtime.world import World

log = logging.getLogger(__name__)

STATE, KEEP = "state.json", "keep"
Part = tuple[Mapping[str, Tensor], Mapping[str, Any]]  # a file's tensors, and what to say about them


class CheckpointSettings(Settings):
    every_steps: PositiveInt = 2000
    """A checkpoint is also saved after each epoch or task, and on a stop signal."""
    keep: PositiveInt = 2
    """Older ones are deleted."""


def list_checkpoints(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted(folder.glob("step-" + "[0-9]" * 9))


def save_checkpoint(
    folder: Path, step: int, state: Mapping[str, Any], parts: Mapping[str, Part], world: World, keep: bool = False
) -> Path:
    """Write this rank's `parts`, by file name, and the main rank's `state`. Every rank calls this."""
    enter_phase("saving")
    path = folder / f"step-{step:09d}"
    aside = folder / f".{path.name}.partial"
    checksums = {}
    for name, (tensors, about) in parts.items():
        files.write_tensors(aside / name, tensors, **about)
        checksums[name] = _checksum(aside / name)
    checksums = {name: value for each in world.gather_objects(checksums) for name, value in each.items()}
    if world.is_main:
        files.write_json(aside / STATE, {**state, "step": step, "checksums": checksums})
        if keep:
            files.write_text(aside / KEEP, "")
        aside.rename(path)
        files.flush(folder)
    world.barrier()
    return path


def prune_checkpoints(folder: Path, keep: int) -> None:
    """Delete all but the newest `keep`, and those that hold a file named KEEP."""
    for path in list_checkpoints(folder)[:-keep]:
        if not (path / KEEP).exists():
            files.remove(path.rename(folder / f".{path.name}.old.partial"))


def find_resumable(folder: Path, world: World) -> Path | None:
    """The newest checkpoint that is sound. Newer, damaged ones are set aside. Every rank calls this."""
    enter_phase("checking checkpoints", unbounded=True)
    if world.is_main:
        files.remove_partial_files(folder)
    damaged: dict[Path, str] = {}
    for path in reversed(world.share(list_checkpoints(folder))):
        if faults := [fault for fault in world.gather_objects(_find_fault(path, world)) if fault]:
            damaged[path] = faults[0]
            continue
        for bad, fault in damaged.items() if world.is_main else ():
            log.warning("checkpoint %s is damaged (%s); resuming from %s instead", bad.name, fault, path.name)
            files.remove(aside := folder / f"damaged-{bad.name}")
            bad.rename(aside)
        enter_phase("restoring")
        return path
    if damaged:
        faults = [f"{path}: {fault}" for path, fault in damaged.items()]
        raise UsageError("\n  ".join(["every checkpoint is damaged. Restore one, or choose another `out`:", *faults]))
    enter_phase("starting")
    return None


def require_sound(path: Path, prefix: str, world: World) -> None:
    """Refuse a checkpoint in which a file whose name starts with `prefix` is damaged. Every rank calls this."""
    if fault := _find_fault(path, world, prefix):
        raise UsageError(f"the checkpoint {path} is damaged ({fault}). Name an older one")


def _find_fault(path: Path, world: World, prefix: str = "") -> str | None:
    """Check this rank's share of the files."""
    try:
        for name, checksum in sorted(files.read_json(path / STATE)["checksums"].items())[world.rank :: world.size]:
            if name.startswith(prefix) and _checksum(path / name) != checksum:
                return f"{name} has changed"
    except files.NewerFormat:
        raise
    except (OSError, UsageError, KeyError) as error:
        return str(error)
    return None


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 22):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))
