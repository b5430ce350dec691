"""Decide by their pixels whether two files hold the same picture.

They are compared at the size of the smaller one, spot by spot, so that one changed word on a page counts. Resizing
and compression change a spot by a share of its own contrast, and other content changes it by more.
"""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from dist_la.config.images import ImageSettings
from dist_la.data.digests import digest_of
from dist_la.data.images.bands import FIRST_PAGE_ONLY, read_bands
from dist_la.data.images.decode import BOX, REMARKS, Unreadable, decode, open_image

_MOST_PIXELS = 1024**2  # larger pictures are compared at this size, where ten-point type on A4 is still legible
_FLOOR, _SHARE_OF_CONTRAST = 10, 0.12  # by how many grey levels a spot may differ
_COLOUR_CELL = 8  # pixels, since JPEG keeps colour only coarsely
_MOST_SHIFT = 0.3  # pixels


class Decoded(NamedTuple):
    picture: Image.Image  # as luminance and two colour channels
    alpha: Image.Image  # how opaque it is
    unseen: int  # a digest of the file's further pages, bands or bits, or 0 if the picture shows all

    @classmethod
    def of(cls, content: bytes, settings: ImageSettings) -> "Decoded":
        picture, alpha = decode(content, 1024, settings), Image.new("L", (1, 1), 255)
        with suppress(Unreadable):  # Pillow cannot open files of many bands
            if (opened := open_image(content)).has_transparency_data:
                alpha = opened.convert("RGBA").getchannel("A")
        if FIRST_PAGE_ONLY in picture.info.get(REMARKS, ()):
            unseen = digest_of(content)
        else:
            bands = read_bands(content, pages_are_bands=bool(settings.bands))
            unseen = digest_of(bands.values.tobytes()) if bands else 0
        return cls(picture.convert("YCbCr"), alpha, unseen)


def same_picture(kept: Decoded, other: Decoded, strict: bool) -> bool:
    """For two files whose sketches agree.

    With `strict`, `other` must hold nothing that `kept` lacks. Without it, the next frame of a slow pan is a copy too.
    """
    size = np.minimum(kept.picture.size, other.picture.size)
    size = np.ceil(size * min(1, (_MOST_PIXELS / size.prod()) ** 0.5)).astype(int).tolist()
    first, second = (_resized(each.picture, size) for each in (kept, other))
    planes = [(first[:, :1], second[:, :1], 3), (first[:, 1:], second[:, 1:], _COLOUR_CELL)]
    is_moved = _shift(first[0, 0], second[0, 0]) > _MOST_SHIFT
    if is_moved and not strict:
        return True
    if strict:
        if other.unseen not in (0, kept.unseen) or (is_moved and kept.picture.size == other.picture.size):
            return False
        if max(*kept.alpha.size, *other.alpha.size) > 1:
            planes.append((_resized(kept.alpha, size), _resized(other.alpha, size), 3))
    return all(
        agree_everywhere(one, two, _FLOOR, _SHARE_OF_CONTRAST * (1 if strict else 1.5), spot)
        for one, two, spot in planes
    )


def agree_everywhere(
    first: Tensor, second: Tensor, floor: Tensor | float, share: Tensor | float, spot: int = 1
) -> Tensor:
    """[P] for pictures [P, C, H, W]: whether no mean of `spot`² pixels differs by over floor + share × its contrast."""
    cell = 2 * spot
    change = F.avg_pool2d(F.pad(first - second, [spot // 2, (spot - 1) // 2] * 2), spot, max(1, spot // 4)).abs()
    worst = F.max_pool2d(change, cell // max(1, spot // 4), ceil_mode=True)
    high, low = (F.max_pool2d(each, cell, ceil_mode=True) for each in (first.maximum(second), -first.minimum(second)))
    contrast = F.max_pool2d(high, 3, 1, 1) + F.max_pool2d(low, 3, 1, 1)
    return (worst <= floor + share * contrast).flatten(1).all(dim=1)


def _resized(picture: Image.Image, size: list[int]) -> Tensor:
    """[1, C, H, W]"""
    values = np.asarray(picture.resize((size[0], size[1]), Image.Resampling.BICUBIC, picture.info.get(BOX)), np.float32)
    return torch.from_numpy(np.atleast_3d(values)).permute(2, 0, 1)[None]


def _shift(first: Tensor, second: Tensor) -> float:
    """By about how many pixels one picture [H, W] is moved against the other, along the axis where that is more."""
    mean, change = (first + second) / 2, (first - second)[1:-1, 1:-1]
    slopes = (mean[2:, 1:-1] - mean[:-2, 1:-1]) / 2, (mean[1:-1, 2:] - mean[1:-1, :-2]) / 2
    return max(
        float((change * slope).sum().abs() / (slope.square().sum() + 0.01 * slope.numel() + 1)) for slope in slopes
    )
