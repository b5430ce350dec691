"""What a caller may hand the learner, as the pixels and labels that it works with."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dist_la.config.images import ImageSettings
from dist_la.data.images.views import CentreCrop
from dist_la.encoders.encoder import Transform
from dist_la.errors import UsageError

Label = str | int


def as_pixels(images: Any, settings: ImageSettings) -> Tensor:
    """uint8 [B, size, size, 3]: the centre crops of a batch of Pillow images, paths, arrays or tensors."""
    if isinstance(images, Image.Image | str | os.PathLike) or getattr(images, "ndim", 4) != 4:
        raise UsageError("expected several images: a list, or an array [B, H, W, 3] or [B, 3, H, W]")
    crops = [*map(Transform(CentreCrop(settings)).pixels, images)]
    return torch.from_numpy(np.array(crops, np.uint8).reshape(-1, settings.size, settings.size, 3))


def as_labels(labels: Any, count: int, known: Sequence[Label]) -> list[Label]:
    if isinstance(labels, str) or not np.iterable(labels) or len(labels := list(labels)) != count:
        raise UsageError(f"expected a list of {count} labels, one for each image")
    plain = [label.item() if getattr(label, "ndim", None) == 0 else label for label in labels]
    if {type(label) for label in (*plain, *known[:1])} not in ({str}, {int}, {bool}, set()):
        raise UsageError("labels must be all text or all integers, like those that came before")
    return plain
