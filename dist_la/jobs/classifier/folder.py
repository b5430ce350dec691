"""A classifier's folder."""

import shutil
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from pydantic import PositiveInt

from dist_la.classifiers import load_estimator, save_estimator
from dist_la.classifiers.base import MeanClassifier
from dist_la.config import JobSettings, Location
from dist_la.data.index import Index
from dist_la.data.labels import some
from dist_la.encoders.extractor import Extractor, SourceSettings
from dist_la.encoders.loading import load_shared
from dist_la.encoders.stored_features import StoredFeatures, store_features
from dist_la.errors import UsageError
from dist_la.runtime.watchdog import enter_phase
from dist_la.runtime.world import World
from dist_la.storage import files

ABOUT, ENCODER, ESTIMATOR = "classifier.json", "encoder.safetensors", "estimator.safetensors"


class UseSettings(JobSettings):
    folder: Location
    """The classifier."""
    batch_size: PositiveInt | None = None
    """By default what suits the device and the image size."""
    data: SourceSettings


@dataclass(frozen=True)
class Saved:
    extractor: Extractor
    estimator: MeanClassifier
    layer: str

    @classmethod
    def open(cls, settings: UseSettings, world: World) -> "Saved":
        layer = read_layer(settings.folder)
        encoder, _ = load_shared(str(settings.folder / ENCODER), {}, world)
        extractor = Extractor(encoder, world, settings.data, settings.precision, settings.batch_size)
        return cls(extractor, load_estimator(settings.folder / ESTIMATOR, world.device), layer)


def read_layer(folder: Path) -> str:
    if not (folder / ABOUT).exists():
        raise UsageError(f"{folder} is not a classifier. Make one with `dist-la classifier fit`")
    return str(files.read_json(folder / ABOUT)["layer"])


@contextmanager
def features_of(
    extractor: Extractor, index: Index, layer: str, folder: Path, label: str | None = None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Memory-mapped features and class names. They lie in `folder`, since /tmp may be memory."""
    files.remove_partial_files(folder)
    with TemporaryDirectory(".partial", ".features", folder, ignore_cleanup_errors=True) as scratch:
        store_features(extractor, index, layer, Path(scratch))
        stored = StoredFeatures.open(scratch)
        if label is None and (lost := sorted(set(index.classes) - set(stored.classes))):
            raise UsageError(f"no image can be read of {some(lost)}")
        enter_phase("fitting class means", unbounded=True)
        names = np.full(len(stored), unicodedata.normalize("NFC", label)) if label else stored.class_names()
        yield stored.vectors, names


def save(estimator: MeanClassifier, folder: Path) -> None:
    with files.written_aside(folder / ESTIMATOR) as aside:
        save_estimator(estimator, aside)
        shutil.copymode(folder / ENCODER, aside)
