"""Agree on each query's k best scores without sending any of them.

A cosine becomes a 24-bit key, and the k-th key is found six bits at a time: the ranks add up a
histogram of the next digit. That is 64 counts per query and round, whatever N, k and the number of ranks.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from dist_la.runtime.world import World

_DIGIT_BITS, _DIGITS = 6, 4
_BINS = 1 << _DIGIT_BITS
_SCALE = 1 << (_DIGIT_BITS * _DIGITS - 2)  # keys span the cosines -2 to 2, in steps of 2.4e-7


@dataclass(frozen=True)
class Neighbours:
    """Pairs of a query and one of this rank's rows, sorted by query."""

    query: Tensor  # [P]
    row: Tensor  # [P] local row numbers
    cosine: Tensor  # [P] float32
    num_queries: int

    def where(self, mask: Tensor) -> "Neighbours":
        return self.take(true_places(mask))

    def take(self, places: Tensor) -> "Neighbours":
        query, row, cosine = (column.index_select(0, places) for column in (self.query, self.row, self.cosine))
        return Neighbours(query, row, cosine, self.num_queries)

    def starts(self) -> Tensor:
        """[B + 1] where each query's pairs begin, and where the last one's end."""
        return torch.searchsorted(self.query, torch.arange(self.num_queries + 1, device=self.query.device))

    def sum(self, values: Tensor) -> Tensor:
        """[P] -> [B]"""
        return torch.segment_reduce(values, "sum", offsets=self.starts(), unsafe=True)


def true_places(mask: Tensor) -> Tensor:
    """Flat positions of the true values. On the CPU, NumPy finds them three times as fast as torch."""
    mask = mask.reshape(-1)
    return torch.from_numpy(mask.numpy().nonzero()[0]) if mask.is_cpu else mask.nonzero()[:, 0]


def keep_best(found: Neighbours, k: int, world: World) -> Neighbours:
    """Keep exactly k pairs of each query over all ranks, or all where it has fewer. Every rank calls this."""
    keys = _keys(found.cosine)
    kth, wanted, tied = _narrow(found, keys, k, world, _DIGITS)
    keep = keys > kth.index_select(0, found.query)
    # The places that are left go to the pairs that equal the k-th, in the order of ranks and rows.
    tied_query = found.query[tied]
    counts = torch.bincount(tied_query, minlength=found.num_queries)
    ahead = world.stack(counts.int())[: world.rank].sum(dim=0) - (counts.cumsum(0) - counts)
    keep[tied] = torch.arange(len(tied), device=tied.device) + ahead[tied_query] < wanted[tied_query]
    return found.where(keep)


def kth_floor(found: Neighbours, k: int, world: World) -> Tensor:
    """[B] a cosine at most 0.001 below each query's k-th best over all ranks. Every rank calls this."""
    kth, _, _ = _narrow(found, _keys(found.cosine), k, world, digits=2)
    return kth / _SCALE - 2


def _keys(cosine: Tensor) -> Tensor:
    return (cosine + 2).mul_(_SCALE).int()


def _narrow(found: Neighbours, keys: Tensor, k: int, world: World, digits: int) -> tuple[Tensor, Tensor, Tensor]:
    """The first digits of each k-th key [B], how many pairs with those digits are among the best [B], and all such."""
    size, query = found.num_queries, found.query
    kth = keys.new_zeros(size)
    wanted = torch.full_like(kth, k)
    running = torch.arange(len(keys), device=keys.device)
    for done in range(1, digits + 1):
        shift = _DIGIT_BITS * (_DIGITS - done)
        digit = (keys >> shift) & (_BINS - 1)
        counts = world.reduce(torch.bincount(query * _BINS + digit, minlength=size * _BINS).int()).view(size, _BINS)
        above = counts.sum(dim=1, keepdim=True) - counts.cumsum(dim=1)
        chosen = ((above + counts >= wanted[:, None]).sum(dim=1) - 1).clamp(min=0)
        wanted = wanted - above.gather(1, chosen[:, None])[:, 0]
        kth |= chosen.int() << shift
        still = true_places(digit == chosen.int().index_select(0, query))
        keys, query, running = keys[still], query[still], running[still]
    return kth, wanted, running
