"""The labelled images that a classifier has been given, known by their content, with their features."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from dist_la.classifiers.rows import LazyRows, Stacked
from dist_la.errors import UsageError
from dist_la.measures.copies import sketch
from dist_la.storage import files

_PART = re.compile(r"examples-[0-9a-f]{16}\.npy")


class Batch(NamedTuple):
    """Labelled images, no two with the same digest."""

    digests: np.ndarray  # [n] uint64
    keys: np.ndarray  # [n] str objects
    labels: np.ndarray  # [n] class names
    x: LazyRows  # [n, D] prepared features

    def select(self, rows: np.ndarray) -> "Batch":
        return Batch(self.digests[rows], self.keys[rows], self.labels[rows], self.x[rows])


@dataclass(frozen=True)
class KnownExamples:
    """The features lie in the files `parts` of `folder`, which never change, so that adding a few costs little."""

    folder: Path
    digests: np.ndarray  # [N] uint64, as `content_digests` gives them
    keys: np.ndarray  # [N] str objects: each image's name in the source that it first came from
    labels: np.ndarray  # [N] class names
    rows: np.ndarray  # [N] where the features lie among the rows of all parts
    parts: tuple[str, ...] = ()

    @classmethod
    def none(cls, folder: Path) -> "KnownExamples":
        return cls(folder, np.zeros(0, np.uint64), np.zeros(0, object), np.zeros(0, str), np.zeros(0, np.int64))

    def __len__(self) -> int:
        return len(self.digests)

    @cached_property
    def x(self) -> LazyRows:
        """[N, D] the prepared features, which are read when they are used."""
        try:
            stacked = Stacked([np.load(self.folder / name, mmap_mode="r") for name in self.parts])
        except (OSError, ValueError, EOFError) as error:
            raise UsageError(f"cannot read the examples of {self.folder}: {error}") from None
        return LazyRows(stacked, self.rows)

    def find(self, digests: np.ndarray) -> np.ndarray:
        """The position [n] of each digest among the examples, or -1."""
        if not len(self):
            return np.full(len(digests), -1)
        order = np.argsort(self.digests)
        nearest = order[np.searchsorted(self.digests, digests, sorter=order).clip(max=len(self) - 1)]
        return np.where(self.digests[nearest] == digests, nearest, -1)

    def select(self, rows: np.ndarray) -> "KnownExamples":
        columns = {name: getattr(self, name)[rows] for name in ("digests", "keys", "labels", "rows")}
        return replace(self, **columns)

    def relabelled(self, positions: np.ndarray, labels: np.ndarray) -> "KnownExamples":
        changed = self.labels.astype(np.result_type(self.labels, labels))  # a longer name needs wider strings
        changed[positions] = labels
        return replace(self, labels=changed)

    def extended(self, new: Batch) -> "KnownExamples":
        """These examples and then the `new` ones, whose features are written to a part of their own."""
        if not len(new.x):
            return self
        start = self.x.array.shape[0] if self.parts else 0
        return KnownExamples(
            self.folder,
            np.concatenate([self.digests, new.digests]),
            np.concatenate([self.keys, new.keys]),
            np.concatenate([self.labels, new.labels]),
            np.concatenate([self.rows, start + np.arange(len(new.x))]),
            (*self.parts, _write_part(self.folder, new.x)),
        )

    def _order_by_features(self) -> np.ndarray:
        """An order that depends neither on when the images came, nor on their names or file formats."""
        return np.lexsort((self.digests, np.concatenate([sketch(values).sum(axis=1) for _, values in self.x.chunks()])))

    def tidied(self) -> "KnownExamples":
        """The same examples in one part, in an order that does not depend on how they arrived."""
        order = self._order_by_features()
        if len(self.parts) == 1 and np.array_equal(self.rows[order], np.arange(self.x.array.shape[0])):
            return self.select(order)
        return self.none(self.folder).extended(Batch(self.digests, self.keys, self.labels, self.x).select(order))

    def as_tensors(self, classes: np.ndarray) -> dict[str, Tensor]:
        """All but the `parts`. Labels become positions in the sorted `classes`."""
        keys = "\0".join(self.keys).encode(errors="surrogatepass")
        return {
            "example_digests": torch.tensor(self.digests.view(np.int64)),
            "example_keys": torch.tensor(np.frombuffer(keys, np.uint8)),
            "example_classes": torch.tensor(np.searchsorted(classes, self.labels)),
            "example_rows": torch.tensor(self.rows),
        }

    @classmethod
    def from_tensors(
        cls, folder: Path, tensors: Mapping[str, Tensor], classes: np.ndarray, parts: Sequence[str]
    ) -> "KnownExamples":
        digests, keys, codes, rows = (
            tensors[f"example_{name}"].numpy() for name in ("digests", "keys", "classes", "rows")
        )
        if not all(map(_PART.fullmatch, parts)):
            raise UsageError(f"{folder} is damaged: its examples are said to lie in {', '.join(parts)}")
        names = np.array(keys.tobytes().decode(errors="surrogatepass").split("\0")[: len(digests)], object)
        return cls(folder, digests.view(np.uint64), names, classes[codes], rows, tuple(parts))


def remove_other_parts(folder: Path, parts: Sequence[str]) -> None:
    """Delete the files of features that are not among `parts`. Only the holder of the folder's lock may call this."""
    for path in folder.glob("examples-*.npy"):
        if _PART.fullmatch(path.name) and path.name not in parts:
            files.remove(path)


def _write_part(folder: Path, x: LazyRows) -> str:
    """Write the features a few rows at a time, to a file that is named after its content."""
    digest, unnamed = xxhash.xxh3_64(), folder / f"examples-{0:016x}.npy"
    with files.written_aside(unnamed) as aside, aside.open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (len(x), x.width)}
        np.lib.format.write_array_header_1_0(file, header)
        for _, values in x.chunks():
            file.write(content := values.astype("<f4").tobytes())
            digest.update(content)
    return unnamed.replace(folder / f"examples-{digest.hexdigest()}.npy").name
