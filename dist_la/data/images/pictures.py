"""Images that a Python program hands over one by one, in place of a source."""

import os
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from dist_la.config.images import PixelSettings
from dist_la.data.images.decode import Unreadable, as_rgb, decode
from dist_la.errors import UsageError

Picture = Image.Image | str | os.PathLike[str] | np.ndarray | Tensor


def as_picture(picture: Picture, settings: PixelSettings, min_side: int | None = None) -> Image.Image:
    """The upright RGB picture of a Pillow image, an image file or an array. `min_side` is as for `decode`."""
    try:
        if isinstance(picture, str | os.PathLike):
            return decode(Path(picture).expanduser().read_bytes(), min_side, settings)
        return as_rgb(picture if isinstance(picture, Image.Image) else pillow_image_of(picture), settings)
    except (OSError, ValueError, Unreadable) as error:
        raise UsageError(f"cannot read the image {picture}: {error}") from None


def pillow_image_of(array: np.ndarray | Tensor) -> Image.Image:
    """From [H, W], [H, W, C] or [C, H, W] with 1, 3 or 4 channels, of whole numbers up to 255 or floats up to 1."""
    if isinstance(array, Tensor):
        array = (array.float() if array.is_floating_point() else array).numpy(force=True)
    shape = np.atleast_3d(array).shape if isinstance(array, np.ndarray) and array.ndim in (2, 3) else None
    if not shape or not {1, 3, 4} & {shape[0], shape[2]}:
        found = list(array.shape) if isinstance(array, np.ndarray) else type(array).__name__
        raise UsageError(f"an image must be a Pillow image, a path, or an array [H, W, 3] or [3, H, W], not {found}")
    values = array.reshape(shape) if shape[2] in (1, 3, 4) else array.transpose(1, 2, 0)
    scaled = values * 255.0 if values.dtype.kind in "fb" else values
    if not (values.size and -0.5 < scaled.min() <= scaled.max() < 255.5):
        raise UsageError("pixels must be integers from 0 to 255, or floats from 0 to 1. Do not normalise them")
    levels = scaled.round().astype(np.uint8)
    return Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)
