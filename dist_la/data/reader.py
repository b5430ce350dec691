"""Follow a route: the bytes of each image, in the order that the plan hands them on."""

import tarfile
from collections.abc import Generator, Iterator
from contextlib import closing

import numpy as np

from dist_la.data.images import Unreadable
from dist_la.data.index import Index
from dist_la.data.plan import Route
from dist_la.data.transport import ShardStream
from dist_la.errors import UsageError

Content = bytes | Unreadable
_SIZE_FIELD = slice(124, 136)  # of a tar header


def read(index: Index, route: Route) -> Generator[tuple[int, Content], None, None]:
    """Yield ids and contents. A missing file is one unreadable image; a shard that fails ends the job."""
    if index.root:
        for id in route.ids[route.handed].tolist():
            try:
                yield id, (index.root / index.key(id)).read_bytes()
            except OSError as error:
                yield id, Unreadable(error.strerror)
        return
    waiting: dict[int, bytes] = {}
    with closing(_read_shards(index, route)) as contents:
        arriving: Iterator[tuple[int, bytes]] = enumerate(contents)
        for position in route.handed.tolist():
            while position not in waiting:
                waiting.update([next(arriving)])
            yield int(route.ids[position]), waiting.pop(position)


def _read_shards(index: Index, route: Route) -> Generator[bytes, None, None]:
    columns = (route.blocks, index.shard_of(route.ids), index.offsets[route.ids], index.sizes[route.ids])
    _, block_of = np.unique(route.blocks, return_inverse=True)
    last = np.zeros(len(route.ids), np.int64)  # by block, the position of its last image
    np.maximum.at(last, block_of, np.arange(len(route.ids)))
    streams: dict[int, ShardStream] = {}
    try:
        for position, (block, number, offset, size) in enumerate(zip(*(map(int, c) for c in columns), strict=True)):
            end = last[block_of[position]]
            if block not in streams:
                stop = int(columns[2][end] + columns[3][end])
                streams[block] = ShardStream(index.shards[number], stop, buffer=1 << 16)
            streams[block].seek(offset - tarfile.BLOCKSIZE)
            header, content = streams[block].read(tarfile.BLOCKSIZE), streams[block].read(size)
            if len(content) < size or header[_SIZE_FIELD].strip(b" \0").lstrip(b"0") != (b"%o" % size).lstrip(b"0"):
                raise UsageError(
                    f"{index.shards[number].name} is cut short or has changed since it was indexed. "
                    f"If you replaced it, delete {index.cache}"
                )
            if position == end:
                streams.pop(block).close()
            yield content
    finally:
        for stream in streams.values():
            stream.close()
