"""A first, cheap look at every row: which pairs of a row and a query might reach that query's floor.

A screen keeps its own copy of the rows in fewer bits, and lowers the floors by more than that can cost.
"""

import math
from collections.abc import Iterator
from functools import cache
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from dist_la.bank.selection import true_places

# Scores per tile: what stays in a CPU's cache, and what keeps a GPU busy between synchronisations.
TILE = {"cpu": 1 << 20, "cuda": 1 << 27}


class Screen(Protocol):
    def update(self, local: Tensor, rows: Tensor) -> None:
        """Take in the new `rows` [m, D] with the numbers `local` [m]."""

    def passing(self, queries: Tensor, floor: Tensor) -> Iterator[Tensor]:
        """Tile by tile, `row · B + query` of at least the pairs that reach `floor` [B], in rising order."""


def screen_for(rows: Tensor) -> Screen:
    """The quickest on this hardware."""
    if rows.is_cuda:
        return FloatScreen(rows, torch.float16)  # cosines need no range, and fp16 has three more bits than bf16
    if torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512") and torch.backends.mkldnn.is_available():
        return ByteScreen(rows)
    return FloatScreen(rows, torch.float32)


def tile_height(rows: Tensor, num_queries: int) -> int:
    return max(256, TILE[rows.device.type] // num_queries)


class FloatScreen:
    def __init__(self, rows: Tensor, dtype: torch.dtype) -> None:
        self._rows = rows.to(dtype)

    def update(self, local: Tensor, rows: Tensor) -> None:
        self._rows[local] = rows.to(self._rows.dtype)

    def passing(self, queries: Tensor, floor: Tensor) -> Iterator[Tensor]:
        dtype, height = self._rows.dtype, tile_height(self._rows, len(queries))
        # Rounding both factors, their product and this floor moves a cosine by at most half an eps each.
        floor, columns = (floor - 2 * torch.finfo(dtype).eps - 1e-6).to(dtype), queries.T.to(dtype)
        for start in range(0, len(self._rows), height):
            yield true_places(self._rows[start : start + height] @ columns >= floor) + start * len(queries)


class ByteScreen:
    """8-bit products by oneDNN, which also subtracts the floor and clamps at zero, so that no score is ever stored.

    Rows and queries are first turned by one random rotation. Whatever the data, every coordinate is then
    about normal with variance 1 / D, so one scale fits all rows, and the rounding errors are independent noise.
    """

    _REACH = 6  # deviations of a coordinate that a byte covers
    _MARGIN = 6  # deviations of the noise, which one pair in a billion exceeds
    _QUERY_LEVELS = 63  # without VNNI, sums of two products must fit 16 bits

    def __init__(self, rows: Tensor) -> None:
        self._rotation = _random_rotation(rows.shape[1])
        self._step = min(1, self._REACH / math.sqrt(rows.shape[1])) / 127
        self._rows = torch.empty(rows.shape, dtype=torch.uint8)
        for part, target in zip(rows.split(4096), self._rows.split(4096), strict=True):
            target.copy_(self._quantise(part))

    def update(self, local: Tensor, rows: Tensor) -> None:
        self._rows[local] = self._quantise(rows)

    def _quantise(self, rows: Tensor) -> Tensor:
        # In float64, so that a row gets the same bytes when updated and when restored from a checkpoint.
        return (rows.double() @ self._rotation).div_(self._step).round_().add_(128).clamp_(0, 255).byte()

    def passing(self, queries: Tensor, floor: Tensor) -> Iterator[Tensor]:
        turned, height = (queries.double() @ self._rotation).float(), tile_height(self._rows, len(queries))
        steps = turned.abs().amax(dim=1).clamp(min=1e-6) / self._QUERY_LEVELS
        noise = ((steps.square() + self._step**2) / 12).sqrt()
        weights = torch.ops.onednn.qlinear_prepack((turned / steps[:, None]).round().char(), None)
        # With an output step of 4, a cosine under the lowered floor rounds to 0, and one above it to 1.
        bias, zeros = 2 - (floor - self._MARGIN * noise), torch.zeros(len(queries), dtype=torch.long)
        for start in range(0, len(self._rows), height):
            passed = torch.ops.onednn.qlinear_pointwise(
                self._rows[start : start + height],
                self._step,
                128,
                weights,
                steps,
                zeros,
                bias,
                4.0,
                0,
                None,
                "none",
                [],
                "",
            )
            yield _rare_places(passed.view(-1)).add_(start * len(queries))


def _rare_places(passed: Tensor) -> Tensor:
    """`true_places` of bytes that are nearly all 0, eight at a time."""
    if len(passed) % 8:
        return true_places(passed.view(torch.bool))
    words = passed.numpy().view(np.uint64)
    hit = (words != 0).nonzero()[0]
    within = words[hit].view(bool).nonzero()[0]
    return torch.from_numpy(hit[within >> 3] * 8 + (within & 7))


@cache
def _random_rotation(dim: int) -> Tensor:
    return torch.linalg.qr(torch.randn(dim, dim, dtype=torch.float64, generator=torch.Generator().manual_seed(1903))).Q
