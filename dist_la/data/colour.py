"""Colour augmentation of a whole batch on its device, with its own random values for each image."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from dist_la.data.views import AugmentSettings
from dist_la.runtime.hardware import send

NUM_DRAWS = 10
_CONTRAST, _SATURATION, _HUE = 1, 2, 3  # after brightness


def to_float(images: Tensor, device: torch.device) -> Tensor:
    """uint8 [B, H, W, 3] -> float32 [B, 3, H, W] in [0, 1]"""
    return images.to(device, non_blocking=True).permute(0, 3, 1, 2).contiguous().float().div_(255)


def recolour(images: Tensor, draws: np.ndarray, settings: AugmentSettings) -> Tensor:
    """torchvision's RandomGrayscale and ColorJitter, in place on `images` [B, 3, H, W] in [0, 1].

    `draws` [B, NUM_DRAWS] are uniform. All decisions are made on the host, so a GPU never waits for it.
    """
    greyed, jittered = draws[:, 0] < settings.grey, draws[:, 1] < settings.jitter
    _change_some(images, greyed, lambda some: some.copy_(_grey(some)))
    reach = np.array([settings.brightness, settings.contrast, settings.saturation, settings.hue])
    amounts = ((2 * draws[:, 2:6] - 1) * reach * jittered[:, None]).astype(np.float32)
    amounts[greyed, _SATURATION:] = 0  # they would change nothing
    for change in draws[:, 6:].argsort(axis=1).T:  # [B] the change that each image gets in this turn
        now = amounts * (change[:, None] == np.arange(4))
        if now[:, :_HUE].any():
            _blend(images, now)
        turns = now[:, _HUE]
        _change_some(images, turns != 0, partial(_turn_hue, turns=turns[turns != 0]))
    return images


def _change_some(images: Tensor, chosen: np.ndarray, change: Callable[[Tensor], Tensor]) -> None:
    """`change` works in place."""
    if chosen.all():
        change(images)
    elif chosen.any():
        places = send(np.flatnonzero(chosen), images.device)
        images.index_copy_(0, places, change(images.index_select(0, places)))


def _blend(images: Tensor, amounts: np.ndarray) -> None:
    """Brightness, contrast and saturation move away from black, from the mean grey and from the pixel's grey."""
    brightness, contrast, saturation = send(amounts[:, :_HUE].T.copy(), images.device)[..., None, None, None]
    gain = 1 + brightness + contrast + saturation
    if amounts[:, _CONTRAST:_HUE].any():
        grey = _grey(images)
        shift = -contrast * grey.mean(dim=(2, 3), keepdim=True)
        shift = grey.mul_(-saturation).add_(shift) if amounts[:, _SATURATION].any() else shift
        images.mul_(gain).add_(shift).clamp_(0, 1)
    else:
        images.mul_(gain).clamp_(0, 1)


def _grey(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    return (red * 0.299).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def _turn_hue(images: Tensor, turns: np.ndarray) -> Tensor:
    """HSV's hue shift, in place. It keeps each pixel's largest and smallest channel."""
    red, green, blue = images.split(1, dim=1)
    high, low = torch.maximum(red, green).clamp_(min=blue), torch.minimum(red, green).clamp_(max=blue)
    chroma = high - low
    # The distance from red along the hexagon, in sixths of a turn; then its direction. No branch is needed.
    distance = (chroma - red).add_(green).add_(blue).sub_(low)
    hue = distance.div_(chroma.clamp(min=1e-12)).copysign_(green - blue)
    # The distance from each channel's own hue, in turns. 2.5 keeps the sum positive, and centres its fraction.
    offsets = (turns[:, None] + np.array([0, -1 / 3, 1 / 3]) + 2.5).astype(np.float32)
    torch.add(send(offsets, images.device)[..., None, None], hue, alpha=1 / 6, out=images)
    away = images.frac_().sub_(0.5).abs_().clamp_(1 / 6, 1 / 3)
    return torch.addcmul(high.add_(chroma), away, chroma, value=-6, out=images)
