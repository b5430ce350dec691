"""What a caller may hand the learner, as the pixels and labels that it works with."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dist_la.config.images import ImageSettings
from dist_la.data.images.decode import as_rgb
from dist_la.data.images.views import CentreCrop
from dist_la.errors import UsageError

Label = str | int


def as_pixels(images: Any, settings: ImageSettings) -> Tensor:
    """uint8 [B, size, size, 3]: the centre crops of a batch of Pillow images, arrays or tensors."""
    if isinstance(images, Image.Image) or getattr(images, "ndim", 4) != 4:
        raise UsageError("expected several images: a list, or an array [B, H, W, 3] or [B, 3, H, W]")
    crops = [CentreCrop(settings)(_as_picture(image, settings), [])[0] for image in images]
    return torch.from_numpy(np.array(crops, np.uint8).reshape(-1, settings.size, settings.size, 3))


def _as_picture(image: Any, settings: ImageSettings) -> Image.Image:
    if isinstance(image, Image.Image):
        return as_rgb(image, settings)
    if isinstance(image, Tensor):
        image = (image.float() if image.is_floating_point() else image).numpy(force=True)
    if not isinstance(image, np.ndarray) or image.ndim != 3 or not {1, 3} & {image.shape[0], image.shape[2]}:
        found = list(image.shape) if isinstance(image, np.ndarray) else type(image).__name__
        raise UsageError(f"an image must be a Pillow image, or an array [H, W, 3] or [3, H, W], not {found}")
    if image.shape[2] not in (1, 3):
        image = image.transpose(1, 2, 0)
    scaled = image * 255 if image.dtype.kind == "f" else image
    if not (image.size and -0.5 < scaled.min() <= scaled.max() < 255.5):
        raise UsageError("pixels must be integers from 0 to 255, or floats from 0 to 1. Do not normalise them")
    return Image.fromarray(np.broadcast_to(scaled.round().astype(np.uint8), (*image.shape[:2], 3)))


def as_labels(labels: Any, count: int, known: Sequence[Label]) -> list[Label]:
    if isinstance(labels, str) or not np.iterable(labels) or len(labels := list(labels)) != count:
        raise UsageError(f"expected a list of {count} labels, one for each image")
    plain = [label.item() if getattr(label, "ndim", None) == 0 else label for label in labels]
    if {type(label) for label in (*plain, *known[:1])} not in ({str}, {int}, {bool}, set()):
        raise UsageError("labels must be all text or all integers, like those that came before")
    return plain
