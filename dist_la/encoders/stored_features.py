"""The folder that `embed` writes, which evaluations take in the place of its images."""

import os
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dist_la.data.index import Index, fingerprint_of, number_classes
from dist_la.encoders.encoder import Encoder
from dist_la.encoders.extractor import Extractor
from dist_la.errors import UsageError
from dist_la.runtime.watchdog import enter_phase
from dist_la.storage import files
from dist_la.storage.tables import read_table, write_table

VECTORS, ITEMS, ABOUT = "features.npy", "items.csv", "features.json"
_UNFINISHED = ".embedding"
_HEADER_BYTES = 128  # of any two-dimensional .npy file


def provenance(encoder: Encoder, layer: str) -> dict[str, Any]:
    """What decides the features of an image."""
    return {"weights": encoder.fingerprint(), "layer": layer, "image": encoder.image.identity()}


@dataclass(frozen=True)
class StoredFeatures:
    source: str
    about: dict[str, Any]
    vectors: np.ndarray  # [N, D], memory-mapped
    keys: list[str]
    labels: np.ndarray
    classes: list[str]
    fingerprint: str

    @staticmethod
    def lie_in(source: str) -> bool:
        return os.path.isfile(Path(source) / ABOUT)  # noqa: PTH113 (pathlib raises on a URL too long to be a name)

    @classmethod
    def open(cls, source: str) -> "StoredFeatures":
        folder = Path(source)
        about = files.read_json(folder / ABOUT)
        try:
            vectors = np.load(folder / VECTORS, mmap_mode="r")
            items = [(row["key"], row["label"]) for row in read_table(folder / ITEMS)]
        except (OSError, ValueError, KeyError) as error:
            raise UsageError(f"{folder} must hold {VECTORS}, and {ITEMS} with `key,label`: {error}") from None
        if len(items) != len(vectors):
            raise UsageError(f"{folder} has {len(items)} rows in {ITEMS} and {len(vectors)} in {VECTORS}")
        labels, classes = number_classes([label for _, label in items])
        fingerprint = fingerprint_of([about["data"], classes], labels)
        return cls(source, about, vectors, [key for key, _ in items], labels, classes, fingerprint)

    def __fspath__(self) -> str:
        return self.source

    def __len__(self) -> int:
        return len(self.keys)

    def key(self, id: int) -> str:
        return self.keys[id]

    def class_names(self) -> np.ndarray:
        """[N] of a set that is fully labelled."""
        return np.array(self.classes)[self.labels]

    def check(self, encoder: Encoder, layer: str) -> None:
        """Refuse features that this job would not have computed itself."""
        for name, wanted in provenance(encoder, layer).items():
            if self.about[name] != wanted:
                raise UsageError(
                    f"{self.source} was embedded with other `{name}`: {self.about[name]}, not {wanted}. "
                    "Ask for those, or embed again"
                )


def store_features(extractor: Extractor, index: Index, layer: str, out: Path) -> None:
    """Write the features in the order of the source as they come, unless `out` has them. Every rank calls this."""
    world, about = extractor.world, {**provenance(extractor.encoder, layer), "data": index.fingerprint}
    if world.share(world.is_main and _is_done(out, about)):
        return
    batches = (
        (world.concatenate(ids)[0].cpu().numpy(), world.concatenate(vectors[layer])[0].cpu().numpy())
        for ids, vectors in extractor.batches(index, [layer])
    )
    if world.is_main:
        _write(out, batches, index, about)
    else:
        deque(batches, maxlen=0)
        enter_phase("writing features", unbounded=True)
    world.barrier()


def _is_done(out: Path, about: dict[str, object]) -> bool:
    """Other features in the folder are never overwritten; the remains of an interrupted `embed` are."""
    if (out / ABOUT).exists() and about.items() <= files.read_json(out / ABOUT).items():
        return True
    if not (out / _UNFINISHED).exists() and any((out / name).exists() for name in (ABOUT, VECTORS, ITEMS)):
        raise UsageError(f"{out} holds other features. Delete them, or choose another `out`")
    files.remove_partial_files(out)
    return False


def _write(out: Path, batches: Iterator[tuple[np.ndarray, np.ndarray]], index: Index, about: dict[str, object]) -> None:
    written, width = np.zeros(len(index), bool), 0
    files.write_text(out / _UNFINISHED, "")
    with files.written_aside(out / VECTORS) as aside, aside.open("w+b") as file:
        for ids, vectors in batches:
            written[ids], width = True, vectors.shape[1]
            for id, vector in zip(ids.tolist(), vectors, strict=True):
                file.seek(_HEADER_BYTES + id * vector.nbytes)
                file.write(vector.tobytes())
        enter_phase("writing features", unbounded=True)
        kept = np.flatnonzero(written)
        for row in np.flatnonzero(kept != np.arange(len(kept))).tolist():  # close the gaps of unreadable images
            file.seek(_HEADER_BYTES + int(kept[row]) * 4 * width)
            content = file.read(4 * width)
            file.seek(_HEADER_BYTES + row * 4 * width)
            file.write(content)
        file.truncate(_HEADER_BYTES + len(kept) * 4 * width)
        file.seek(0)
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": (len(kept), width)}
        )
        assert file.tell() == _HEADER_BYTES
    write_table(out / ITEMS, ["key", "label"], ([index.key(id), index.class_name(id)] for id in kept.tolist()))
    files.write_json(out / ABOUT, {**about, "images": len(kept), "unreadable": len(index) - len(kept)})
    files.remove(out / _UNFINISHED)
