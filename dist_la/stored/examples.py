"""The labelled images that a classifier has been given, known by their content, with their features."""

import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_la.classifiers.rows import LazyRows, Stacked
from dist_la.data.digests import NO_DIGEST, digest_of
from dist_la.errors import UsageError
from dist_la.features.of_images import Features
from dist_la.measures.copies import Evidence
from dist_la.measures.sketches import SKETCH_BYTES
from dist_la.runtime.randomness import uniform
from dist_la.storage import files

MAX_PARTS = 100  # each is held open while the features are read
_PART = re.compile(r"(examples|sketches)-[0-9a-f]{16}\.npy")


class LabelledImages(NamedTuple):
    """Labelled images, no two with the same digest."""

    digests: np.ndarray  # [n] uint64
    keys: np.ndarray  # [n] str objects
    labels: np.ndarray  # [n] class names
    groups: np.ndarray  # [n] int64, equal for images that may be copies of each other
    sketches: np.ndarray  # [n, SKETCH_BYTES] by which a copy in another file is recognised
    x: LazyRows  # [n, D] prepared features

    def select(self, rows: np.ndarray) -> "LabelledImages":
        return LabelledImages._make(column[rows] for column in self)


@dataclass(frozen=True)
class KnownExamples:
    """Features and sketches lie in the files `parts` of `folder`, which never change, so adding costs little."""

    folder: Path
    digests: np.ndarray  # [N] uint64, as `content_digests` gives them
    keys: np.ndarray  # [N] str objects: each image's name in the source that it first came from
    labels: np.ndarray  # [N] class names
    groups: np.ndarray  # [N] as in `LabelledImages`, or 0 if not known
    rows: np.ndarray  # [N] where the features lie among the rows of all parts
    parts: tuple[str, ...] = ()

    @classmethod
    def none(cls, folder: Path) -> "KnownExamples":
        numbers = np.zeros(0, np.int64)
        return cls(folder, np.zeros(0, np.uint64), np.zeros(0, object), np.zeros(0, str), numbers, numbers)

    def __len__(self) -> int:
        return len(self.digests)

    @cached_property
    def x(self) -> LazyRows:
        """[N, D] the prepared features, which are read when they are used."""
        return LazyRows(Stacked([self._load(name) for name in self.parts]), self.rows)

    def sketches(self) -> np.ndarray:
        """[N, SKETCH_BYTES], with zeros for the examples of a part that has none."""
        found = [np.zeros((0, SKETCH_BYTES), np.uint8)]
        for part in self.parts:
            name, shape = _sketches_of(part), (len(self._load(part)), SKETCH_BYTES)
            found.append(self._load(name) if (self.folder / name).exists() else np.zeros(shape, np.uint8))
        sketches: np.ndarray = np.concatenate(found)[self.rows]
        return sketches

    def evidence(self) -> Evidence:
        """What tells the examples' copies, now that their files may be gone."""
        vectors = self.x if self.parts else np.zeros((0, 0))
        return Evidence(self.digests, self.sketches(), vectors, is_compared=bool(self.groups.all()))

    def among(self, others: "KnownExamples") -> np.ndarray:
        """A mask [N]: whether the `others` have the same image with the same label."""
        _, ours, theirs = np.intersect1d(self.digests, others.digests, assume_unique=True, return_indices=True)
        mask = np.zeros(len(self), bool)
        mask[ours] = self.labels[ours] == others.labels[theirs]
        return mask

    def select(self, rows: np.ndarray) -> "KnownExamples":
        columns = {name: getattr(self, name)[rows] for name in ("digests", "keys", "labels", "groups", "rows")}
        return replace(self, **columns)

    def relabelled(self, positions: np.ndarray, labels: np.ndarray) -> "KnownExamples":
        changed = self.labels.astype(np.result_type(self.labels, labels))  # a longer name needs wider strings
        changed[positions] = labels
        return replace(self, labels=changed)

    def extended(self, new: LabelledImages) -> "KnownExamples":
        """These examples and then the `new` ones, whose features are written to a part of their own."""
        if not len(new.x):
            return self
        if len(self.parts) >= MAX_PARTS:
            return self.tidied().extended(new)
        start = self.x.array.shape[0] if self.parts else 0
        return KnownExamples(
            self.folder,
            np.concatenate([self.digests, new.digests]),
            np.concatenate([self.keys, new.keys]),
            np.concatenate([self.labels, new.labels]),
            np.concatenate([self.groups, new.groups]),
            np.concatenate([self.rows, start + np.arange(len(new.x))]),
            (*self.parts, _write_part(self.folder, new)),
        )

    def tidied(self) -> "KnownExamples":
        """The same examples in one part, in an order that depends on neither their arrival, names nor file formats."""
        if not len(self):
            return self.none(self.folder)
        direction = (uniform((0,), np.arange(self.x.width), 16) - 0.5).sum(axis=1)
        order = np.lexsort((self.digests, np.concatenate([values @ direction for _, values in self.x.chunks()])))
        if len(self.parts) == 1 and np.array_equal(self.rows[order], np.arange(self.x.array.shape[0])):
            return self.select(order)
        images = LabelledImages(self.digests, self.keys, self.labels, self.groups, self.sketches(), self.x)
        return self.none(self.folder).extended(images.select(order))

    def as_tensors(self, classes: np.ndarray) -> dict[str, Tensor]:
        """All but the `parts`. Labels become positions in the sorted `classes`."""
        keys = "\0".join(self.keys).encode(errors="surrogatepass")
        return {
            "example_digests": torch.tensor(self.digests.view(np.int64)),
            "example_keys": torch.tensor(np.frombuffer(keys, np.uint8)),
            "example_classes": torch.tensor(np.searchsorted(classes, self.labels)),
            "example_groups": torch.tensor(self.groups),
            "example_rows": torch.tensor(self.rows),
        }

    @classmethod
    def from_tensors(
        cls, folder: Path, tensors: Mapping[str, Tensor], classes: np.ndarray, parts: Sequence[str]
    ) -> "KnownExamples":
        digests, keys, codes, groups, rows = (
            tensors[f"example_{name}"].numpy() for name in ("digests", "keys", "classes", "groups", "rows")
        )
        if not all(map(_PART.fullmatch, parts)):
            raise UsageError(f"{folder} is damaged: its examples are said to lie in {', '.join(parts)}")
        names = np.array(keys.tobytes().decode(errors="surrogatepass").split("\0")[: len(digests)], object)
        return cls(folder, digests.view(np.uint64), names, classes[codes], groups, rows, tuple(parts))

    def _load(self, name: str) -> np.ndarray:
        try:
            values: np.ndarray = np.load(self.folder / name, mmap_mode="r")
        except (OSError, ValueError, EOFError) as error:
            raise UsageError(f"cannot read the examples of {self.folder}: {error}") from None
        return values


def identities(found: Features) -> np.ndarray:
    """[N] the images' digests. Where a folder of format 1 does not know the files, the features stand for them."""
    digests = found.digests.copy()
    for row in np.flatnonzero(digests == NO_DIGEST):
        digests[row] = digest_of(found.vectors[row].tobytes())
    return digests


def remove_other_parts(folder: Path, parts: Sequence[str]) -> None:
    """Delete the features and sketches that are not of these `parts`. Only the folder's writer may call this."""
    for path in folder.glob("*.npy"):
        if _PART.fullmatch(path.name) and path.name not in [*parts, *map(_sketches_of, parts)]:
            files.remove(path)


def _sketches_of(part: str) -> str:
    return part.replace("examples", "sketches")


def _write_part(folder: Path, images: LabelledImages) -> str:
    """Write the features, a few rows at a time, and the sketches. Returns the name of the features' file."""
    name = f"examples-{secrets.token_hex(8)}.npy"
    with files.written_aside(folder / name) as aside, aside.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": images.x.shape})
        for _, values in images.x.chunks():
            file.write(values.astype("<f4").tobytes())
    with files.written_aside(folder / _sketches_of(name)) as aside, aside.open("wb") as file:
        np.save(file, images.sketches)
    return name
