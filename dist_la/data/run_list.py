"""A run's own list of images."""

from pathlib import Path

import torch

from dist_la.data.index import Index, open_index
from dist_la.data.reading import ReadingSettings
from dist_la.errors import UsageError
from dist_la.runtime.world import World
from dist_la.storage import files

RUN_LIST = "images.safetensors"


def save_run_list(index: Index, folder: Path) -> None:
    """Write the list into the run folder, unless it is there. Only the main rank calls this."""
    keys = {"key_bytes": torch.tensor(index.key_bytes), "key_bounds": torch.tensor(index.key_bounds)}
    files.write_tensors(folder / RUN_LIST, keys, fingerprint=index.fingerprint)


def open_run_list(
    source: str, folder: Path, fingerprint: str, world: World | None = None, reading: ReadingSettings | None = None
) -> Index:
    """Open `source` with the ids that it had for the run in `folder`, whose checkpoints hold `fingerprint`."""
    index = open_index(source, world, reading)
    if index.fingerprint != fingerprint:
        raise UsageError(f"{index.source} does not hold the images that {folder} was trained on")
    return index
