"""Recognise an image by its content."""

import numpy as np
import xxhash

from dist_la.data.index import Index
from dist_la.data.plan import Route
from dist_la.data.reader import read
from dist_la.runtime.world import World

NO_DIGEST = 0  # of a file that is missing


def digest_of(content: bytes) -> int:
    return xxhash.xxh3_64_intdigest(content)


def content_digests(index: Index, world: World | None = None, ids: np.ndarray | None = None) -> np.ndarray:
    """uint64 [N], or [len(ids)]: equal for copies of a file. With a `world`, every rank calls this."""
    ids = np.arange(len(index)) if ids is None else np.asarray(ids, np.int64)
    found = dict(read(index, Route.straight(index, np.unique(ids))))
    return np.array(
        [digest_of(c) if isinstance(c := found[id], bytes) else NO_DIGEST for id in ids.tolist()], np.uint64
    )
