"""Colour augmentation of a whole batch on its device, with its own random values for each image."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from dist_la.data.views import AugmentSettings
from dist_la.runtime import hardware

NUM_DRAWS = 10
_HUE = 3  # after brightness, contrast and saturation


def to_float(images: Tensor, device: torch.device) -> Tensor:
    """uint8 [B, H, W, 3] -> float32 [B, 3, H, W] in [0, 1]"""
    return images.to(device, non_blocking=True).permute(0, 3, 1, 2).contiguous().float().div_(255)


def recolour(images: Tensor, draws: np.ndarray, settings: AugmentSettings) -> Tensor:
    """torchvision's RandomGrayscale and ColorJitter, in place on `images` [B, 3, H, W] in [0, 1].

    `draws` [B, NUM_DRAWS] are uniform. All decisions are made on the host, so a GPU never waits for it.
    """
    send = partial(hardware.send, device=images.device)
    if len(greyed := np.flatnonzero(draws[:, 0] < settings.grey)):
        chosen = send(greyed)
        images.index_copy_(0, chosen, _grey(images.index_select(0, chosen)).expand(-1, 3, -1, -1))
    jittered = draws[:, 1] < settings.jitter
    reach = np.array([settings.brightness, settings.contrast, settings.saturation, settings.hue])
    amounts = ((2 * draws[:, 2:6] - 1) * reach * jittered[:, None]).astype(np.float32)
    if not amounts.any():
        return images
    for change in draws[:, 6:].argsort(axis=1).T:  # [B] the change that each image gets in this turn
        now = amounts * (change[:, None] == np.arange(4))
        # Brightness, contrast and saturation move away from black, the mean grey and the pixel's grey.
        brightness, contrast, saturation = send(now[:, :_HUE].T.copy())[..., None, None, None]
        grey = _grey(images)
        mean = grey.mean(dim=(2, 3), keepdim=True)
        shift = grey.mul_(-saturation).sub_(contrast * mean)
        images.mul_(1 + brightness + contrast + saturation).add_(shift).clamp_(0, 1)
        if len(turned := np.flatnonzero(now[:, _HUE])):
            chosen = send(turned)
            images.index_copy_(0, chosen, _turn_hue(images.index_select(0, chosen), send(now[turned, _HUE])))
    return images


def _grey(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    return (red * 0.299).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def _turn_hue(images: Tensor, turns: Tensor) -> Tensor:
    """HSV's hue shift, which keeps each pixel's largest and smallest channel."""
    red, green, blue = images.split(1, dim=1)
    high = torch.maximum(torch.maximum(red, green), blue)
    low = torch.minimum(torch.minimum(red, green), blue)
    chroma = high - low
    # The distance from red along the hexagon, in sixths of a turn; then its direction. No branch is needed.
    distance = (high - red).add_(green - low).add_(blue - low)
    hue = distance.div_(chroma.clamp(min=1e-12)).copysign_(green - blue).add_(6 * turns[:, None, None, None])
    away = torch.cat([hue, hue - 2, hue + 2], dim=1).div_(6)  # from each channel's own hue, in turns
    away = away.sub_(away.round()).abs_().mul_(6)
    return torch.addcmul(high, away.sub_(1).clamp_(0, 1), chroma, value=-1)
