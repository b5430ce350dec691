"""Finish a loader's batch for training: on the device, with its colours changed."""

import torch
from torch import Tensor

from dist_la.data import colour
from dist_la.data.loader import COLOUR_STREAM, Batch
from dist_la.data.randomness import uniform
from dist_la.data.views import AugmentSettings


def augmented(batch: Batch, settings: AugmentSettings, key: tuple[int, ...], device: torch.device) -> Tensor:
    """[views · b, 3, size, size] in [0, 1], view by view. The result depends only on `key` and the images' ids."""
    views, size = batch.images.shape[:2]
    draws = uniform((*key, COLOUR_STREAM), batch.ids.numpy(), views * colour.NUM_DRAWS).reshape(size, views, -1)
    images = colour.to_float(batch.images.flatten(0, 1), device)
    return colour.recolour(images, draws.swapaxes(0, 1).reshape(views * size, -1), settings)
