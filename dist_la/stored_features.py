"""The folder that `embed` writes, which evaluations take in the place of its images."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dist_la.data.index import fingerprint_of, number_classes
from dist_la.encoder import Encoder
from dist_la.errors import UsageError
from dist_la.runtime import files
from dist_la.runtime.tables import read_table

VECTORS, ITEMS, ABOUT = "features.npy", "items.csv", "features.json"


def provenance(encoder: Encoder, layer: str) -> dict[str, Any]:
    """What decides the features of an image."""
    return {"weights": encoder.fingerprint(), "layer": layer, "image": encoder.image.model_dump(mode="json")}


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

    def __len__(self) -> int:
        return len(self.keys)

    def key(self, id: int) -> str:
        return self.keys[id]

    def check(self, encoder: Encoder, layer: str) -> None:
        """Refuse features that this job would not have computed itself."""
        for name, wanted in provenance(encoder, layer).items():
            if self.about[name] != wanted:
                raise UsageError(
                    f"{self.source} was embedded with other {name} settings: {self.about[name]}, not {wanted} "
                    f"(by {self.about['encoder']}). Ask for those, or embed again"
                )
