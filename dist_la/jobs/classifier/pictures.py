"""Images that a Python program hands over one by one, as Pillow images or paths, in place of a source."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image, ImageOps

from dist_la.config.classifier import PredictSettings
from dist_la.config.data import LoaderSettings
from dist_la.config.locations import LIST_ROOT
from dist_la.data.images.decode import is_image_name
from dist_la.encoders.extractor import Extractor
from dist_la.errors import UsageError
from dist_la.jobs.classifier.predict import COMMAND, Predictions
from dist_la.runtime.hardware import plain_arithmetic
from dist_la.runtime.world import World
from dist_la.storage import outputs
from dist_la.storage.tables import write_table
from dist_la.stored.classifier import StoredClassifier

Picture = Image.Image | str | os.PathLike[str]
Images = Picture | Iterable[Picture]  # one path that is no image file's names a source


def listed(images: Images) -> list[Picture] | None:
    """The single images, or None if `images` names a source."""
    if isinstance(images, str | os.PathLike):
        name = os.fspath(images)
        is_file = os.path.isfile(os.path.expanduser(name))  # noqa: PTH111, PTH113 (pathlib raises on a long URL)
        return [name] if is_file and is_image_name(name) else None
    pictures: list[Picture] = [*images] if isinstance(images, Iterable) else [images]
    if odd := [each for each in pictures if not isinstance(each, Image.Image | str | os.PathLike)]:
        raise UsageError(f"images must be Pillow images or paths, not {type(odd[0]).__name__}")
    return pictures


@plain_arithmetic()
def predict(classifier: StoredClassifier, pictures: Sequence[Picture], settings: PredictSettings) -> Predictions:
    """What `classifier predict` gives for a source of these images. An image's key is its path, or its position."""
    keys = [str(place) if isinstance(each, Image.Image) else os.fspath(each) for place, each in enumerate(pictures)]
    if settings.out:
        outputs.check(settings.out, COMMAND)
    extractor = Extractor(
        classifier.encoder, World(device=classifier.device), LoaderSettings(), settings.precision, settings.batch_size
    )
    vectors, ids = extractor.embed_pictures(pictures, classifier.layer), np.arange(len(pictures))
    predictions = Predictions.of(classifier, keys, vectors, ids, settings.top, settings.min_probability)
    return predictions.written(settings.out) if settings.out else predictions


@contextmanager
def as_source(pictures: Sequence[Picture], labels: Iterable[object] | None) -> Iterator[str]:
    """A temporary source of these images, so that they are read, recognised and cached like any others."""
    names = [None] * len(pictures) if labels is None else [*labels]
    if isinstance(labels, str) or len(names) != len(pictures) or not pictures:
        raise UsageError(f"give one or more images, and a list with a label for each: there are {len(pictures)} images")
    with TemporaryDirectory(prefix="dist_la-images-") as folder:
        keys = [_put(each, Path(folder), f"{place:06d}") for place, each in enumerate(pictures)]
        write_table(table := Path(folder) / "labels.csv", ["key", "label"], zip(keys, map(_name, names), strict=True))
        yield f"{table}{LIST_ROOT}{folder}"


def _name(label: object) -> str:
    """Tables and tensors have their own types of number, and NaN where a label is missing."""
    value = label.item() if hasattr(label, "item") else label
    if isinstance(value, float):
        return "" if np.isnan(value) else str(int(value) if value.is_integer() else value)
    return "" if value is None else str(value)


def _put(picture: Picture, folder: Path, stem: str) -> str:
    """Link to the image's file if it has one, so that the file is known again in any source. Returns the key."""
    file = _file_of(picture) if isinstance(picture, Image.Image) else Path(picture).expanduser().absolute()
    if file is not None:
        if not file.is_file():
            raise UsageError(f"there is no image file {picture}")
        (link := folder / f"{stem}-{file.name[-60:]}").symlink_to(file)
        return link.name
    assert isinstance(picture, Image.Image)
    try:
        ImageOps.exif_transpose(picture).save(folder / f"{stem}.tiff", compression="raw")
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot use the image at position {int(stem)}: {error}") from None
    return f"{stem}.tiff"


def _file_of(picture: Image.Image) -> Path | None:
    """The file that the picture was opened from, unless the picture has been changed since."""
    path = Path(os.fsdecode(getattr(picture, "filename", ""))).absolute()
    with suppress(OSError, ValueError), Image.open(path) as stored:
        if (stored.mode, stored.size, stored.tobytes()) == (picture.mode, picture.size, picture.tobytes()):
            return path
    return None
