"""Follow a route: the bytes of each image, in the order that the plan hands them on."""

from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import chain

import numpy as np

from dist_la.data.images.decode import Unreadable
from dist_la.data.index import Index
from dist_la.data.labels.lists import ABSENT
from dist_la.data.sources.shard import Content
from dist_la.data.stream.plan import Route

Item = tuple[int, Content]
_FILES_AT_ONCE = 64
_AHEAD_BYTES, _AHEAD_READS = 128 << 20, 16  # how far remote reads run ahead of their use


def read(index: Index, route: Route) -> Generator[Item, None, None]:
    """Yield ids and contents. A missing file is one unreadable image; a shard that fails ends the job."""
    ids, blocks = route.ids, route.blocks
    if index.block == 1:  # any order of reading is as good as another, so nothing need wait in memory
        ids, blocks = ids[route.yield_order], np.arange(len(ids)) // _FILES_AT_ONCE
        route = Route(ids, blocks, np.arange(len(ids)))
    waiting: dict[int, Content] = {}
    with closing(_read_blocks(index, ids, blocks)) as arriving:
        for position in _each(route.yield_order):
            while position not in waiting:
                waiting.update([next(arriving)])
            yield int(ids[position]), waiting.pop(position)


def _read_blocks(index: Index, ids: np.ndarray, blocks: np.ndarray) -> Generator[Item, None, None]:
    """Positions in `ids`, with their contents. Each block advances by one image whenever its turn comes."""
    if not len(ids):
        return
    reads = _Reads(index, ids, blocks)
    opened: dict[int, Iterator[Item]] = {}
    left = np.diff(reads.bounds).tolist()
    try:
        for number in _each(reads.of_position):
            if number not in opened:
                opened[number] = reads.open(number)
            item = next(opened[number])
            left[number] -= 1
            if not left[number]:
                del opened[number]
                reads.finish(number)
            yield item
    finally:
        reads.close()


class _Reads:
    """Groups the ids that share a block and a shard into one read, so that one request fetches them.

    The reads are numbered in the order in which they are first needed.
    """

    def __init__(self, index: Index, ids: np.ndarray, blocks: np.ndarray) -> None:
        self._index, self._ids = index, ids
        names = blocks * (len(index.shards) + 1) + index.places["shard"][ids] + 1
        _, first, inverse = np.unique(names, return_index=True, return_inverse=True)
        self.of_position = np.argsort(np.argsort(first))[inverse]
        self._positions = np.lexsort((index.places["offset"][ids], self.of_position))
        self.bounds = np.concatenate([[0], np.cumsum(np.bincount(self.of_position))])
        self._bytes_before = np.concatenate([[0], np.cumsum(np.bincount(self.of_position, index.places["size"][ids]))])
        self._running: dict[int, Generator[Item, None, None]] = {}
        self._first_items: dict[int, Future[Item]] = {}
        self._started = 0
        runs_ahead = index.shards[0].file.is_remote and not index.is_stream
        self._most_ahead = 2 if index.block == 1 else _AHEAD_READS  # a folder has threads of its own
        self._pool = ThreadPoolExecutor(self._most_ahead) if runs_ahead else None

    def open(self, number: int) -> Iterator[Item]:
        if not self._pool:
            return self._running.setdefault(number, self._items(number))
        # Asking for a read's first image makes it fetch its bytes, which other threads do for the coming reads.
        within_budget = np.searchsorted(self._bytes_before, self._bytes_before[number + 1] + _AHEAD_BYTES, "right") - 1
        stop = min(max(number + 2, within_budget), number + 1 + self._most_ahead, len(self.bounds) - 1)
        for coming in range(self._started, stop):
            self._running[coming] = self._items(coming)
            self._first_items[coming] = self._pool.submit(next, self._running[coming])
            self._started += 1
        first = self._first_items[number].result()
        del self._first_items[number]
        return chain([first], self._running[number])

    def finish(self, number: int) -> None:
        self._running.pop(number).close()

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(wait=False, cancel_futures=True)
        for number in self._running.keys() - self._first_items.keys():  # another thread may be inside the others
            self.finish(number)

    def _items(self, number: int) -> Generator[Item, None, None]:
        positions = self._positions[self.bounds[number] : self.bounds[number + 1]]
        ids = self._ids[positions]
        places = self._index.places[ids]
        if (shard := places["shard"][0]) == ABSENT:
            yield from ((position, Unreadable("it is missing, or has changed")) for position in positions.tolist())
        else:
            contents = self._index.shards[shard].read(places, map(self._index.key, ids.tolist()))
            yield from zip(positions.tolist(), contents, strict=False)


def _each(array: np.ndarray) -> Iterator[int]:
    """The values as Python's integers, without a list of them all."""
    return chain.from_iterable(array[start : start + 4096].tolist() for start in range(0, len(array), 4096))
