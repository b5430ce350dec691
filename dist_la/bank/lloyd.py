"""k-means on rows that stay sharded: each rank assigns its own, and the ranks add up the clusters' sums."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dist_la.bank.memory import MemoryBank
from dist_la.runtime.hardware import has_bf16

TOLERANCE = 0.003  # the gain of an iteration, as a share of the objective, that counts as convergence
_TILE = {"cpu": 1 << 21, "cuda": 1 << 28}  # distances at a time


@dataclass(frozen=True)
class Means:
    centroids: Tensor  # [m, D] an empty cluster's is a random row
    objective: float  # the mean squared distance of a row from its centroid


def random_rows(bank: MemoryBank, count: int, seed: tuple[int, ...]) -> Tensor:
    """[count, D] different rows, the same on any number of ranks. Every rank calls this."""
    ids = np.random.default_rng(seed).choice(bank.size, count, replace=False)
    places, local = bank.owned(torch.from_numpy(ids).to(bank.rows.device))
    return bank.world.reduce(bank.rows.new_zeros(count, bank.rows.shape[1]).index_copy_(0, places, bank.rows[local]))


def means_of(bank: MemoryBank, labels: Tensor, num_clusters: int, seed: tuple[int, ...]) -> Means:
    """The clusters that this rank's `labels` [n] and the other ranks' make. Every rank calls this."""
    labels = labels.long()
    sums = bank.world.reduce(bank.rows.new_zeros(num_clusters, bank.rows.shape[1]).index_add_(0, labels, bank.rows))
    counts = bank.world.reduce(torch.bincount(labels, minlength=num_clusters))
    centroids = sums / counts.clamp(min=1)[:, None]
    objective = 1 - float((centroids.double().square().sum(dim=1) * counts).sum()) / bank.size  # rows have length 1
    if len(empty := (counts == 0).nonzero()[:, 0]):
        centroids[empty] = random_rows(bank, len(empty), seed)
    return Means(centroids, objective)


class Lloyd:
    """Holds a copy of this rank's rows in 16 bits, where the hardware multiplies those. Every rank makes each call.

    Four more columns carry the squared lengths, so that a product is a whole squared distance. The small ones,
    which decide, then keep their precision when the result is rounded to 16 bits.
    """

    def __init__(self, bank: MemoryBank) -> None:
        self._bank, rows = bank, bank.rows
        self._dtype = torch.float16 if rows.is_cuda else torch.bfloat16 if has_bf16(rows.device) else torch.float32
        self._centre = bank.world.reduce(rows.sum(dim=0)) / bank.size  # or a collapsed bank would round to one point
        self._points = torch.cat([self._extend(part, as_centroids=False) for part in rows.split(1 << 16)])

    def run(self, num_clusters: int, iterations: int, seed: int, start: Tensor | None = None) -> Tensor:
        """This rank's labels [n], from the clusters that `start` [n] labels, or else from random rows."""
        if start is None:
            means = Means(random_rows(self._bank, num_clusters, (seed,)), torch.inf)
        else:
            means = means_of(self._bank, start, num_clusters, (seed,))
        for iteration in range(iterations):
            labels, before = self.assign(means.centroids), means.objective
            means = means_of(self._bank, labels, num_clusters, (seed, iteration + 1))
            if before - means.objective <= TOLERANCE * means.objective:
                break
        return labels

    def assign(self, centroids: Tensor) -> Tensor:
        """[n] each row's nearest centroid. The distances exist one tile at a time."""
        columns, points = self._extend(centroids, as_centroids=True).T, self._points
        height = max(512, _TILE[points.device.type] // len(centroids))
        labels = points.new_empty(len(points), dtype=torch.int32)
        distances = points.new_empty(min(height, len(points)), len(centroids))
        for tile, found in zip(points.split(height), labels.split(height), strict=True):
            found.copy_(_least(torch.mm(tile, columns, out=distances[: len(tile)])))
        return labels

    def _extend(self, vectors: Tensor, as_centroids: bool) -> Tensor:
        """[x, |x|², 1] for rows and [-2c, 1, |c|²] for centroids, with each length in a high and a low part."""
        rounded = (vectors - self._centre).to(self._dtype)
        length = rounded.float().square().sum(dim=1, keepdim=True)
        high = length.to(self._dtype)
        parts, ones = torch.cat([high, (length - high).to(high)], dim=1), high.new_ones(len(high), 2)
        extended = torch.cat([-2 * rounded, ones, parts] if as_centroids else [rounded, parts, ones], dim=1)
        return F.pad(extended, (0, -extended.shape[1] % 8)) if extended.is_cuda else extended  # for tensor cores


def _least(distances: Tensor) -> Tensor:
    """Each line's arg-min. On a CPU, NumPy's of integers is many times as fast, and positive floats sort like them."""
    if distances.is_cuda:
        return distances.argmin(dim=1)
    return torch.from_numpy(distances.view(torch.int16 if distances.itemsize == 2 else torch.int32).numpy().argmin(1))
