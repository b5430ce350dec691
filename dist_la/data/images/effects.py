"""Turn, mirror, blur and solarise a whole batch on its device, with its own random values for each image."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dist_la.config.images import AugmentSettings
from dist_la.runtime.hardware import send

EFFECT_DRAWS = 5


def with_effects(images: Tensor, draws: np.ndarray, settings: AugmentSettings) -> Tensor:
    """Change square `images` [B, 3, S, S] in [0, 1], as the uniform `draws` [B, EFFECT_DRAWS] decide.

    An effect that is in use is computed for all images, so no shape depends on the draws and no GPU is waited for.
    """
    of_turn, of_flip, of_blur, of_strength, of_solarising = draws.T

    def where(chosen: np.ndarray, changed: Tensor) -> Tensor:
        return torch.where(send(chosen, images.device)[:, None, None, None], changed, images)

    if settings.quarter_turns:
        quarters = (4 * of_turn).astype(np.int64)
        images = where(quarters % 2 == 1, images.rot90(1, (2, 3)))
        images = where(quarters >= 2, images.flip(2, 3))
    if settings.vertical_flip:
        images = where(of_flip < settings.vertical_flip, images.flip(2))
    if settings.blur:
        deviations = (0.1 + 1.9 * of_strength) * images.shape[3] / 224
        images = where(of_blur < settings.blur, _blurred(images, deviations))
    if settings.solarise:
        images = where(of_solarising < settings.solarise, torch.minimum(images, 1 - images))
    return images


def _blurred(images: Tensor, deviations: np.ndarray) -> Tensor:
    """A Gaussian for each image, as two matrix products. The kernel spans a tenth of the side, and edges reflect."""
    side, radius = images.shape[3], max(1, images.shape[3] // 20)
    kernels = np.exp(-0.5 * (np.arange(-radius, radius + 1) / deviations[:, None]) ** 2)
    kernels = send((kernels / kernels.sum(axis=1, keepdims=True)).astype(np.float32), images.device)
    padded = F.pad(torch.eye(side, device=images.device), (radius, radius), mode="reflect")
    weights = (padded.unfold(1, 2 * radius + 1, 1) @ kernels.T).permute(2, 0, 1)[:, None]  # [B, 1, old, new]
    return weights.mT @ images @ weights
