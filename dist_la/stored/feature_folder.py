"""The folder in which `embed` stores features."""

import os
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from dist_la.config import as_stored, build
from dist_la.config.images import ImageSettings
from dist_la.data.digests import NO_DIGEST
from dist_la.data.index import Index
from dist_la.data.labels.class_names import number_classes
from dist_la.data.sources.scan import fingerprint_of
from dist_la.encoders.encoder import Encoder
from dist_la.encoders.extractor import Extractor
from dist_la.encoders.saved import SavedEncoder
from dist_la.errors import UsageError
from dist_la.features.cache import Block, digests_of, feature_blocks
from dist_la.features.of_images import Features
from dist_la.runtime.watchdog import enter_phase
from dist_la.storage import files, outputs
from dist_la.storage.tables import read_columns, write_table

VECTORS, ITEMS, DIGESTS, ABOUT = "features.npy", "items.csv", "digests.npy", "features.json"
_UNFINISHED = ".embedding"
_HEADER_BYTES = 128  # of any two-dimensional .npy file
_BLOCK_ROWS = 1 << 14


@dataclass(frozen=True)
class StoredFeatures(Features):
    """The folder that `embed` writes. Other commands take it in the place of its images."""

    about: dict[str, Any]
    label_problem: str | None = None  # why the labels that the source seems to have were not taken

    @staticmethod
    def lie_in(source: str) -> bool:
        return all(os.path.isfile(Path(source) / name) for name in (ABOUT, VECTORS))  # noqa: PTH113 (a URL can be too long)

    @classmethod
    def open(cls, source: str) -> "StoredFeatures":
        folder = Path(source)
        about = files.read_json(folder / ABOUT)
        try:
            vectors = np.load(folder / VECTORS, mmap_mode="r")
            keys, names = read_columns(folder / ITEMS, ["key", "label"])
            has_digests = about["format"] > 1
            digests = np.load(folder / DIGESTS) if has_digests else np.full(len(vectors), NO_DIGEST, np.uint64)
        except (OSError, ValueError, KeyError, EOFError) as error:
            raise UsageError(f"{folder} is not as `embed` wrote it, with `key,label` in {ITEMS}: {error}") from None
        if not len(keys) == len(vectors) == len(digests):
            raise UsageError(f"{folder} has {len(keys)} rows in {ITEMS} and {len(vectors)} in {VECTORS}")
        labels, classes = number_classes(names)
        if has_digests and about["keys"] != fingerprint_of(keys):
            raise UsageError(
                f"the keys in {folder / ITEMS} were sorted or changed, so its rows no longer match those of {VECTORS}. "
                f"Move it elsewhere, embed again, and use it as a list: data=LIST.csv::{folder}"
            )
        left_out, problem = about.get("left_out", {}), None if classes else about.get("label_problem")
        return cls(source, vectors, np.arange(len(keys)), keys, labels, classes, digests, left_out, about, problem)

    def __fspath__(self) -> str:
        return self.source

    def __str__(self) -> str:
        return self.source

    def __repr__(self) -> str:
        return f"<{self.vectors.shape[1]:,} features of each of {len(self):,} images, in {self.source}>"

    @property
    def layer(self) -> str:
        return str(self.about["layer"])

    @property
    def image(self) -> dict[str, Any]:
        """The preprocessing that gave these features, as `load_encoder` takes it."""
        return as_stored(ImageSettings, self.about["image"])

    @property
    def fingerprint(self) -> str:
        return fingerprint_of([self.about["data"], self.classes], self.labels)

    def take(self, rows: np.ndarray, names: Sequence[str | None] | None = None) -> Self:
        about = {**self.about, "data": fingerprint_of([self.about["data"]], rows)}
        return replace(super().take(rows, names), about=about)

    def check(self, encoder: Encoder | SavedEncoder, layer: str) -> None:
        """Refuse features that this job would not have computed itself."""
        if self.about["weights"] != encoder.fingerprint():
            named = f" ({self.about['encoder']}, as it was then)" if "encoder" in self.about else ""
            raise UsageError(f"{self.source} was embedded with other weights{named}. Use those, or embed again")
        stored = build(ImageSettings, self.image)
        others = [f"layer={self.layer}, not {layer}"] if self.layer != layer else []
        others += [
            f"image.{name}={getattr(stored, name)}, not {getattr(encoder.image, name)}"
            for name in encoder.image.differences(self.about["image"])
        ]
        if others:
            raise UsageError(f"{self.source} was embedded with {'; '.join(others)}. Ask for that, or embed again")


def store_features(
    extractor: Extractor, index: Index, layer: str, out: Path, named: Mapping[str, str] | None = None
) -> None:
    """Bring the folder `out` up to date, embedding only new and changed images. Every rank calls this.

    `named` has the `encoder` and the `source` as the command named them, to be stored with the features.
    """
    world, encoder, named = extractor.world, extractor.encoder, named or {}
    old = world.broadcast_object(files.read_json(out / ABOUT) if world.is_main and (out / ABOUT).exists() else {})
    if encoder.image.value_range is None and (kept := old.get("image", {}).get("value_range")):
        encoder.image = encoder.image.model_copy(update={"value_range": tuple(kept)})  # new images would shift it
    extractor.settle_range(index)
    if world.is_main:
        _check_folder(out, old, encoder, layer, index, named)
    (digests, stored), provenance = digests_of(index, world), _provenance(encoder, layer)
    about = {**provenance, **named, "index": index.fingerprint, "data": fingerprint_of([index.fingerprint], stored)}
    about["shrunk"] = bool((digests != stored).any())  # then `digests` do not tell which features can be used again
    if world.broadcast_object(
        about.items() <= old.items() and all((out / name).exists() for name in (VECTORS, ITEMS, DIGESTS))
    ):
        return
    if world.is_main:
        if old.get("format", 1) > 1:
            outputs.check(out / ITEMS, "embed")  # someone may have typed labels into it
        known = _stored_blocks(out) if {**provenance, "shrunk": False}.items() <= old.items() else None
        _write(out, feature_blocks(extractor, index, layer, stored, known), index, digests, about)
    else:
        deque(feature_blocks(extractor, index, layer, stored), maxlen=0)
        enter_phase("writing features", unbounded=True)
    world.barrier()


def _check_folder(
    out: Path,
    old: Mapping[str, Any],
    encoder: Encoder | SavedEncoder,
    layer: str,
    index: Index,
    named: Mapping[str, str],
) -> None:
    """Refuse a folder with files that a different command wrote. `old` is what its ABOUT holds, if it has one."""
    if not old:
        if not (out / _UNFINISHED).exists():
            outputs.require_free(out, [VECTORS, ITEMS, DIGESTS], "embed")
        return
    repeated = {name for name, value in named.items() if old.get(name) == value}
    if old["format"] == 1:  # which does not name its source
        same_size = old["images"] + old["unreadable"] == len(index)
        same_images = same_size and set(StoredFeatures.open(str(out)).keys) <= set(index.keys())
    else:
        same_images = "source" in repeated or old.get("index") == index.fingerprint
    same_encoder = "encoder" in repeated or old.get("weights") == encoder.fingerprint()
    if not (same_images and same_encoder and old.get("layer") == layer) or encoder.image.differences(old["image"]):
        raise UsageError(f"{out} holds other features. Delete them, or choose another `out`")


def _provenance(encoder: Encoder | SavedEncoder, layer: str) -> dict[str, Any]:
    """What decides the features of an image."""
    return {"weights": encoder.fingerprint(), "layer": layer, "image": encoder.image.identity()}


def _stored_blocks(folder: Path) -> Iterator[Block]:
    try:
        digests, vectors = np.load(folder / DIGESTS), np.load(folder / VECTORS, mmap_mode="r")
    except (OSError, ValueError, EOFError):  # of format 1, or damaged
        return
    for start in range(0, len(digests) if len(digests) == len(vectors) else 0, _BLOCK_ROWS):
        yield digests[start : start + _BLOCK_ROWS], vectors[start : start + _BLOCK_ROWS]


def _write(out: Path, blocks: Iterator[Block], index: Index, digests: np.ndarray, about: dict[str, Any]) -> None:
    """The folder keeps its earlier features until the new ones are whole. Without ABOUT, nothing reads it."""
    files.remove_partial_files(out)
    with files.written_aside(out / VECTORS) as aside:
        kept = _write_vectors(aside, blocks, len(index))
        keys = [index.key(id) for id in kept.tolist()]
        files.write_text(out / _UNFINISHED, "")
        with outputs.writing(out / ITEMS, "embed") as items:
            write_table(items, ["key", "label"], zip(keys, map(index.class_name, kept.tolist()), strict=True))
            if (out / ABOUT).exists() and (out / ITEMS).exists() and items.read_bytes() != (out / ITEMS).read_bytes():
                outputs.check(out / ITEMS, "embed")
            files.remove(out / ABOUT)
    with files.written_aside(out / DIGESTS) as aside, aside.open("wb") as file:
        np.save(file, digests[kept])
    left_out = {index.key(id): index.class_name(id) for id in np.setdiff1d(np.arange(len(index)), kept).tolist()}
    held = {"keys": fingerprint_of(keys), "images": len(kept), "unreadable": len(left_out), "left_out": left_out}
    files.write_json(out / ABOUT, {**about, **held, "classes": index.classes, "label_problem": index.label_problem})
    files.remove(out / _UNFINISHED)


def _write_vectors(path: Path, blocks: Iterator[Block], num_images: int) -> np.ndarray:
    """Write a .npy file as the features come, never holding them all. Returns the ids of its rows."""
    written, width = np.zeros(num_images, bool), 0
    with path.open("w+b") as file:
        for ids, vectors in blocks:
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
    return kept
