"""Images that a Python program hands over in the place of a source: paths, Pillow images, arrays, or a DataFrame.

They are written as a list, so that they are read, recognised and cached like any others.
"""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import xxhash
from PIL import Image, ImageOps
from torch import Tensor

from dist_la.config import absolute_path
from dist_la.data.images.decode import is_image_name
from dist_la.data.images.pictures import Picture, pillow_image_of
from dist_la.data.sources.scan_cache import cache_folder
from dist_la.errors import UsageError
from dist_la.storage.tables import write_table

Columns = dict[str, list[Any]]  # the pictures under "key", then any labels


def with_sources(data: Any) -> Any:
    """A job's `data`, with a source in the cache folder wherever it has images. A run can resume from that."""
    if not isinstance(data, Mapping):
        return data if _names_a_source(data) else write_source(columns_of(data), cache_folder() / "given")
    section = dict(data)
    for name in section.keys() & {"source", "train", "val", "gallery"}:
        if not _names_a_source(section[name]):
            columns = columns_of(section[name], key_column=data.get("key_column"))
            section[name], section["key_column"] = write_source(columns, cache_folder() / "given"), None
    return section


def are_loose(images: Any) -> bool:
    """Whether these are images by themselves, of which one may be a file's path, and not the name of a source."""
    return not _names_a_source(images) or (images is not None and _is_picture(images))


def columns_of(images: Any, labels: Iterable[object] | None = None, key_column: str | None = None) -> Columns:
    """From one picture, several, or a DataFrame. Its pictures are in `key_column`, or the only column that has any."""
    if hasattr(images, "columns"):
        columns = {str(name): list(images[name]) for name in images.columns}
        found = (
            [key_column] if key_column else [name for name, cells in columns.items() if any(map(_is_picture, cells))]
        )
        if len(found) != 1 or found[0] not in columns:
            raise UsageError(
                f"one column must hold images or the paths of image files, as seen from {Path.cwd()}. "
                f"Choose it among {', '.join(columns)} with data={{'key_column': ...}}"
            )
        pictures = columns.pop(found[0])
    else:
        is_one = _is_picture(images) or not isinstance(images, Iterable)
        pictures, columns = [images] if is_one else list(images), {}
    if labels is not None:
        columns = {"label": list(labels)}
        if isinstance(labels, str) or len(columns["label"]) != len(pictures):
            raise UsageError(f"give a list with a label for each image: there are {len(pictures)} images")
    return {"key": pictures} | {name: cells for name, cells in columns.items() if name != "key"}


def write_source(columns: Columns, parent: Path) -> str:
    """Write a list and any pictures without a file into a folder of `parent` that is named after their content."""
    if not columns["key"]:
        raise UsageError("give one or more images")
    digest = xxhash.xxh3_64()
    try:
        parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=parent) as aside:
            (folder := Path(aside) / "source").mkdir()
            keys = [_key_of(each, folder / f"{place:06d}.tiff") for place, each in enumerate(columns["key"])]
            others = ([*map(_as_cell, cells)] for name, cells in columns.items() if name != "key")
            write_table(folder / "images.csv", [*columns], zip(keys, *others, strict=True))
            for path in sorted(folder.iterdir()):
                digest.update(path.read_bytes())
            with suppress(OSError):  # an earlier call or another rank has written the same
                folder.rename(parent / digest.hexdigest())
    except OSError as error:
        raise UsageError(f"cannot write the images to {parent}: {error}") from None
    return str(parent / digest.hexdigest() / "images.csv")


def _names_a_source(value: Any) -> bool:
    return value is None or isinstance(value, str | os.PathLike)


def _is_picture(value: Any) -> bool:
    if isinstance(value, str | os.PathLike):
        name = os.fspath(value)
        return is_image_name(name) and os.path.isfile(absolute_path(name))  # noqa: PTH113 (pathlib raises on long URLs)
    if isinstance(value, np.ndarray | Tensor):
        return value.ndim == 2 or (value.ndim == 3 and not {1, 3, 4}.isdisjoint(value.shape[::2]))
    return isinstance(value, Image.Image)


def _key_of(picture: Picture, spare: Path) -> str:
    """The path of the picture's own file, by which any source knows it again, or else the name of `spare`, written."""
    if isinstance(picture, str | os.PathLike):
        if not (path := absolute_path(os.fspath(picture))).is_file():
            raise UsageError(f"there is no image file {picture}")
        return str(path)
    image = picture if isinstance(picture, Image.Image) else pillow_image_of(picture)
    path = Path(os.fsdecode(getattr(image, "filename", ""))).absolute()
    with suppress(OSError, ValueError), Image.open(path) as stored:  # the picture may have been changed since
        if (stored.mode, stored.size, stored.tobytes()) == (image.mode, image.size, image.tobytes()):
            return str(path)
    try:
        ImageOps.exif_transpose(image).save(spare, compression="raw")
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot use the image at position {int(spare.stem)}: {error}") from None
    return spare.name


def _as_cell(label: Any) -> str:
    """Tables and tensors have their own types of number, and their own values for a missing label."""
    value = label.item() if getattr(label, "ndim", None) == 0 else label
    if isinstance(value, float):
        return "" if np.isnan(value) else str(int(value) if value.is_integer() else value)
    return "" if value is None or repr(value) == "<NA>" else str(value)
