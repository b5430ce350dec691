"""Who reads which image when, decided on ids before anything is read.

The ids are cut into blocks of neighbours in a shard, and the blocks are shuffled. Each reader (one worker
of one rank) takes the next stretch of that order, exactly as long as its steps need. It reads several of
its blocks at a time, front to back, through a shuffle buffer.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dist_la.data.index import Index
from dist_la.data.randomness import sample, uniform

WHOLE_SHARDS = 0
_SEEKABLE_BLOCK = 32  # about 4 MB of ImageNet per seek or request
_OPEN_BLOCKS = 16
_BLOCKS, _INTERLEAVE, _BUFFER = range(1, 4)  # random streams


@dataclass(frozen=True)
class Leg:
    """A part of an epoch with one arrangement of readers. The legs so far are all that a checkpoint needs."""

    ranks: int
    workers: int  # per rank, at least 1
    block: int
    buffer: int
    steps: int = 0

    @classmethod
    def of(cls, index: Index, ranks: int, workers: int, buffer: int) -> "Leg":
        """A new leg, with the blocks that suit the source."""
        return cls(ranks, workers, block_size(index), buffer)


def block_size(index: Index) -> int:
    if index.root:
        return 1
    return _SEEKABLE_BLOCK if all(shard.seekable for shard in index.shards) else WHOLE_SHARDS


def cheap_sample(index: Index, most: int) -> np.ndarray:
    """Sorted ids of a fixed sample. Where reading cannot seek, they are the first images of some of the shards."""
    if block_size(index) != WHOLE_SHARDS:
        return sample(np.arange(len(index)), most)
    shards = sample(np.arange(len(index.shards)), 64)
    starts, stops = index.shard_bounds[shards], index.shard_bounds[shards + 1]
    each = -(-most // len(shards))
    return sample(np.concatenate([np.arange(a, min(b, a + each)) for a, b in zip(starts, stops, strict=True)]), most)


def continued(legs: Sequence[Leg], new: Leg) -> list[Leg]:
    """Carry on with the last leg if nothing has changed, so that the order is that of an unbroken run."""
    return list(legs) if legs and replace(legs[-1], steps=0) == new else [*legs, new]


@dataclass(frozen=True)
class Route:
    """A reader's images in the order of reading, and the order in which it hands them on."""

    ids: np.ndarray
    blocks: np.ndarray  # within a block the ids rise, so one open stream serves it
    handed: np.ndarray  # positions in `ids`

    @classmethod
    def straight(cls, index: Index, ids: np.ndarray) -> "Route":
        """Read in the order of storage. Whatever arrives ahead of its turn waits in memory."""
        order = np.argsort(ids, kind="stable")
        return cls(ids[order], index.shard_of(ids[order]), np.argsort(order))

    def after(self, count: int) -> "Route":
        """What is left once `count` images are handed on."""
        left = np.sort(self.handed[count:])
        return Route(self.ids[left], self.blocks[left], np.searchsorted(left, self.handed[count:]))


class Plan:
    """One leg's steps over `ids`, which are sorted. Without a `key`, nothing is shuffled.

    Worker w of each rank makes steps w, w + workers, ... A step has `batch_size` images over all ranks.
    """

    def __init__(
        self, index: Index, ids: np.ndarray | None, batch_size: int, leg: Leg, key: tuple[int, ...] | None
    ) -> None:
        ids = np.arange(len(index)) if ids is None else ids
        self.index, self.leg, self.key = index, leg, key
        self.num_steps = -(-len(ids) // batch_size)
        self.slots = _deal(batch_size, leg.ranks)  # [ranks] the size of each rank's batch
        self._last = _deal(len(ids) - (self.num_steps - 1) * batch_size, leg.ranks)
        self.order = ids if key is None else ids[np.argsort(self._draw(_BLOCKS, self._blocks(ids)), kind="stable")]
        lengths = [self._made(r, w, self.num_steps) for r in range(leg.ranks) for w in range(leg.workers)]
        self._bounds = np.cumsum([0, *lengths])

    @classmethod
    def of_epoch(
        cls, index: Index, ids: np.ndarray | None, batch_size: int, legs: Sequence[Leg], key: tuple[int, ...]
    ) -> "Plan":
        """The plan of the last leg, over what the legs before it left unseen."""
        plan = cls(index, ids, batch_size, legs[0], key)
        for leg in legs[1:]:
            plan = cls(index, plan._unseen(), batch_size, leg, key)
        return plan

    def num_real(self, rank: int, step: int) -> int:
        return int((self._last if step == self.num_steps - 1 else self.slots)[rank])

    def route(self, rank: int, worker: int) -> Route:
        """What the reader has still to read, after the leg's steps so far."""
        reader = rank * self.leg.workers + worker
        route = self.mix(self.order[self._bounds[reader] : self._bounds[reader + 1]])
        return route.after(self._made(rank, worker, self.leg.steps))

    def padding(self, rank: int, count: int) -> np.ndarray:
        """Ids to fill a rank's last batch with."""
        start = self._bounds[rank * self.leg.workers]
        return self.order[(start + np.arange(count)) % len(self.order)]

    def mix(self, ids: np.ndarray) -> Route:
        """The route through a stretch of `order`."""
        if self.key is None:
            return Route.straight(self.index, ids)
        _, first, block, length = np.unique(
            self._blocks(ids), return_index=True, return_inverse=True, return_counts=True
        )
        # Blocks are opened in groups, and each advances in proportion to its length.
        group = np.argsort(np.argsort(first))[block] // _OPEN_BLOCKS
        along = (np.arange(len(ids)) - first[block] + self._draw(_INTERLEAVE, ids)) / length[block]
        read = np.lexsort((along, group))
        ids = ids[read]
        # No image is handed on more than `buffer` places after it was read, which bounds the memory.
        handed = np.argsort(np.arange(len(ids)) + self.leg.buffer * self._draw(_BUFFER, ids), kind="stable")
        return Route(ids, block[read], handed)

    def _made(self, rank: int, worker: int, steps: int) -> int:
        """How many real images a reader supplies in the first `steps` steps."""
        own = range(worker, steps, self.leg.workers)
        return (len(own) - 1) * int(self.slots[rank]) + self.num_real(rank, own[-1]) if own else 0

    def _unseen(self) -> np.ndarray:
        readers = np.ndindex(self.leg.ranks, self.leg.workers)
        return np.sort(np.concatenate([self.route(rank, worker).ids for rank, worker in readers]))

    def _blocks(self, ids: np.ndarray) -> np.ndarray:
        """Each id's block, named by the block's first id."""
        first = self.index.shard_bounds[self.index.shard_of(ids)]
        return first if self.leg.block == WHOLE_SHARDS else ids - (ids - first) % self.leg.block

    def _draw(self, stream: int, ids: np.ndarray) -> np.ndarray:
        return uniform((*(self.key or ()), stream), ids)[:, 0]


def _deal(count: int, ranks: int) -> np.ndarray:
    return count // ranks + (np.arange(ranks) < count % ranks)
