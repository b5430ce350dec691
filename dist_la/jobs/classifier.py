"""`dist-la classifier`: label a few images, get a classifier, and add classes later without training."""

import logging
import shutil
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from pydantic import Field, PositiveInt

from dist_la.classifiers import load_estimator, save_estimator
from dist_la.classifiers.base import MeanClassifier
from dist_la.classifiers.protocols import cross_validate_per_class
from dist_la.classifiers.settings import EstimatorSettings, Method
from dist_la.config import JobSettings, Location, Settings
from dist_la.data.index import Index, open_index
from dist_la.data.labels import require_labels, some
from dist_la.data.locations import LIST_ROOT
from dist_la.encoders.encoder import load_shared
from dist_la.encoders.extractor import EncoderJobSettings, Extractor, SourceSettings
from dist_la.encoders.stored_features import StoredFeatures, store_features
from dist_la.errors import UsageError
from dist_la.runtime.launch import alone
from dist_la.runtime.watchdog import enter_phase
from dist_la.runtime.world import World
from dist_la.storage import files
from dist_la.storage.tables import write_table

log = logging.getLogger(__name__)

_ABOUT, _ENCODER, _ESTIMATOR = "classifier.json", "encoder.safetensors", "estimator.safetensors"


class FitSettings(EncoderJobSettings):
    out: Location
    """The classifier's folder, which gets its own copy of the encoder."""
    method: Method = "ncmml"
    """ncm, ncmml, ncmc or lmnn."""
    layer: str = "pooled"
    """pooled, embedding, or a feature map (conv1, ...), which is averaged."""
    folds: int = Field(5, ge=0)
    """Of the cross-validation. 0 skips it."""
    data: SourceSettings
    estimator: EstimatorSettings


class _UseSettings(JobSettings):
    folder: Location
    """The classifier."""
    batch_size: PositiveInt | None = None
    """By default what suits the device and the image size."""
    data: SourceSettings


class AddSettings(_UseSettings):
    label: str | None = None
    """The class of all these images; by default each has its own label."""


class PredictSettings(_UseSettings):
    out: Location
    """The CSV file to write."""
    top: PositiveInt = 3
    """How many classes to list per image."""


class RemoveSettings(Settings):
    folder: Location
    """The classifier."""
    classes: str
    """A class name, or several with commas between."""


def fit(settings: FitSettings) -> None:
    out = settings.out
    with alone(settings) as world, files.locked(out):
        if (out / _ABOUT).exists():
            raise UsageError(f"{out} already holds a classifier. Use `classifier add`, or choose another `out`")
        index = open_index(settings.data.source)
        require_labels(index)
        encoder, _ = load_shared(settings.encoder, settings.image.model_dump(exclude_none=True), world)
        encoder.check_layers([settings.layer])
        extractor = Extractor(encoder, world, settings.data, settings.precision, settings.batch_size)
        estimator = settings.estimator.build(settings.method, world.device, settings.seed)
        with _features(extractor, index, settings.layer, out) as (x, y):
            estimator.fit(x, y)
            checked = cross_validate_per_class(estimator, x, y, folds=settings.folds) if settings.folds else None
        encoder.save(out / _ENCODER)
        _save(estimator, out)
        files.write_json(out / _ABOUT, {"layer": settings.layer, "cross_validation": checked})
    if checked:
        width = max(len(name) for name in ["class", *index.classes])
        print(f"{'class':{width}}  images  cross-validated accuracy")
        for row in [*checked["classes"], {"label": "all", "count": len(y), "top1": checked["top1"]}]:
            score = "needs two images" if row["top1"] is None else f"{row['top1']:.1f}%"
            print(f"{row['label']:{width}}  {row['count']:6}  {score}")
    log.info("%s knows %d classes", out, len(estimator.classes_))


def add(settings: AddSettings) -> None:
    """Only the estimator's file changes, by one rename at the end."""
    _read_layer(settings.folder)
    with alone(settings) as world, files.locked(settings.folder):
        saved, index = _Saved.open(settings, world), open_index(settings.data.source)
        if settings.label is None:
            require_labels(index)
        before = set(saved.estimator.classes_.tolist())
        with _features(saved.extractor, index, saved.layer, settings.folder, settings.label) as (x, y):
            saved.estimator.partial_fit(x, y)
        _save(saved.estimator, settings.folder)
    new = sorted(set(y.tolist()) - before)
    log.info("added %d images; new classes: %s; %d classes in all", len(y), some(new) or "none", len(before) + len(new))


def remove(settings: RemoveSettings) -> None:
    _read_layer(settings.folder)
    with files.locked(settings.folder):
        estimator = load_estimator(settings.folder / _ESTIMATOR)
        names = unicodedata.normalize("NFC", settings.classes)
        estimator.remove_classes(
            [names] if names in estimator.classes_ else [name.strip() for name in names.split(",")]
        )
        _save(estimator, settings.folder)
    log.info("%d classes remain", len(estimator.classes_))


def predict(settings: PredictSettings) -> None:
    """One row per image, in the order of the source. An unreadable image's has only its key."""
    if str(settings.out) in settings.data.source.split(LIST_ROOT):
        raise UsageError(f"out={settings.out} would overwrite the list of images")
    with alone(settings) as world:
        saved, index = _Saved.open(settings, world), open_index(settings.data.source)
        estimator, rows = saved.estimator, {}
        top = min(settings.top, len(estimator.classes_))
        for ids, vectors in saved.extractor.batches(index, [saved.layer]):
            if len(x := vectors[saved.layer].cpu().numpy()):
                columns = zip(*estimator.predict_top(x, top), estimator.nearest_mean_distance(x), strict=True)
                for id, (names, chances, distance) in zip(ids.tolist(), columns, strict=True):
                    pairs = zip(names.tolist(), (round(chance, 4) for chance in chances.tolist()), strict=True)
                    rows[id] = [*chain.from_iterable(pairs), round(float(distance), 3)]
        header = ["key", *(f"{column}_{place}" for place in range(1, top + 1) for column in ("class", "probability"))]
        blank = [""] * len(header)
        write_table(
            settings.out, [*header, "distance"], ([index.key(id), *rows.get(id, blank)] for id in range(len(index)))
        )
    log.info("wrote %d predictions to %s", len(rows), settings.out)


@dataclass(frozen=True)
class _Saved:
    extractor: Extractor
    estimator: MeanClassifier
    layer: str

    @classmethod
    def open(cls, settings: _UseSettings, world: World) -> "_Saved":
        layer = _read_layer(settings.folder)
        encoder, _ = load_shared(str(settings.folder / _ENCODER), {}, world)
        extractor = Extractor(encoder, world, settings.data, settings.precision, settings.batch_size)
        return cls(extractor, load_estimator(settings.folder / _ESTIMATOR, world.device), layer)


def _read_layer(folder: Path) -> str:
    if not (folder / _ABOUT).exists():
        raise UsageError(f"{folder} is not a classifier. Make one with `dist-la classifier fit`")
    return str(files.read_json(folder / _ABOUT)["layer"])


@contextmanager
def _features(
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


def _save(estimator: MeanClassifier, folder: Path) -> None:
    with files.written_aside(folder / _ESTIMATOR) as aside:
        save_estimator(estimator, aside)
        shutil.copymode(folder / _ENCODER, aside)
