"""The ways of summarising a feature map [B, C, H, W] as a vector, by the end of its name in `model.adapter_maps`."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor


def _grid(x: Tensor) -> Tensor:
    """[B, 4 · C] the averages of the four quarters, which tell where things are. Halves share an odd middle line."""
    rows, columns = ((slice((side + 1) // 2), slice(side // 2, None)) for side in x.shape[2:])
    return torch.cat([x[:, :, down, across].mean(dim=(2, 3)) for down in rows for across in columns], dim=1)


STATISTICS: dict[str, Callable[[Tensor], Tensor]] = {
    "": partial(torch.mean, dim=(2, 3)),
    "max": partial(torch.amax, dim=(2, 3)),
    "std": partial(torch.std, dim=(2, 3), correction=0),
    "grid": _grid,
}
