"""The one rule for what a copy is: the same bytes, or the same picture, maybe resized or compressed again.

Sketches propose pairs, and pixels decide. Where a file is gone its sketch decides, and without that, its features.
`chains` serves accuracies and errs towards finding a copy. `originals` serves removal and errs the other way.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from scipy.sparse import coo_array, csgraph

from dist_la.config.images import ImageSettings
from dist_la.data.digests import NO_DIGEST
from dist_la.data.index import Index
from dist_la.data.labels.lists import ABSENT
from dist_la.data.pictures import Pictures
from dist_la.features.cache import digests_of
from dist_la.features.nearest import UnitRows, nearest_of_all
from dist_la.measures.pixels import Decoded, same_picture
from dist_la.measures.sketches import alike_pairs, fields_of, mismatch, sketch_all
from dist_la.runtime.progress import Progress
from dist_la.runtime.randomness import uniform
from dist_la.runtime.watchdog import enter_phase
from dist_la.runtime.world import World

_MOST_COMPARED = 3  # pairs for each image, which bounds the work on a set of forms or of shots from one camera
_BYTES_AT_ONCE = 1 << 28  # of the files whose pixels are being compared
_PROJECTED_WIDTH, _ROUNDING = 128, 1e-6  # features whose cosine is within this of 1 are equal
_MOST_COPIES, _STANDING_OUT = 4, 0.3  # by features, copies lie at most this share as far as the next image


@dataclass(frozen=True)
class Evidence:
    """What is known of each image of a set."""

    digests: np.ndarray  # [N] uint64 of the file, or NO_DIGEST
    sketches: np.ndarray  # [N, SKETCH_BYTES] uint8, all 0 where the picture is not known
    vectors: Any = None  # [N, D] features, which are read only if some sketch is not known
    pictures: Pictures | None = None
    is_compared: bool = False  # whether the copies within this set are known already, and need not be looked for

    @classmethod
    def of(cls, pictures: Pictures, world: World | None = None) -> "Evidence":
        """With a `world`, every rank calls this, and only the main rank gets the sketches."""
        world, present = world or World(), pictures.ids != ABSENT
        digests, stored = np.full((2, len(present)), NO_DIGEST, np.uint64)
        if pictures.index is not None:
            digests[present], stored[present] = digests_of(pictures.index, world, pictures.ids[present])
        return cls(digests, sketch_all(pictures, stored, world), None, pictures)


def chains(*sets: Evidence) -> list[np.ndarray]:
    """For each set int64 [N]: a number that an image shares with its copies in all sets, and with theirs in turn.

    It is the least digest among them, so it depends on no name or order.
    """
    pool = _Pool(sets)
    pairs = pool.confirmed(pool.proposed(), strict=False)
    chain = _components(np.concatenate([pairs, pool.by_features(strict=False)]), len(pool.files))[pool.first]
    least = np.full(len(chain), np.iinfo(np.int64).max)
    np.minimum.at(least, chain, pool.files)
    return np.split(least[chain], pool.starts[1:-1])


def chains_in_sources(
    sets: Sequence[tuple[Index, np.ndarray]], settings: ImageSettings, world: World | None = None
) -> list[np.ndarray]:
    """`chains` for pairs of an index and some of its ids, as arrays over the whole index. Every rank calls this."""
    world = world or World()
    evidence = [Evidence.of(Pictures(index, ids, settings), world) for index, ids in sets]
    return spread_chains(evidence, [(len(index), ids) for index, ids in sets], world)


def spread_chains(sets: Sequence[Evidence], places: Sequence[tuple[int, np.ndarray]], world: World) -> list[np.ndarray]:
    """The main rank's `chains`, on all ranks. Each set's go to the given ids of an array of the given length."""
    enter_phase("looking for copies", unbounded=True)
    found, contents = world.broadcast_object(chains(*sets) if world.is_main else None), []
    for numbers, (length, ids) in zip(found, places, strict=True):
        contents.append(np.zeros(length, np.int64))
        contents[-1][ids] = numbers
    return contents


def originals(*sets: Evidence, is_link: np.ndarray | None = None, must_stay: np.ndarray | None = None) -> np.ndarray:
    """For each image of the sets, laid end to end: the position of the copy that stays in its place, or else its own.

    Images of the last set alone can go. From the best down, each stays unless it matches one that has stayed, so
    likeness does not chain. `is_link` and `must_stay` are masks over all the images.
    """
    pool = _Pool(sets, is_link, must_stay)
    pairs = pool.proposed()
    # Among hundreds of copies, the best one is not near enough to each to be proposed.
    chain = _components(pairs, len(pool.files))
    best = pool.order[np.unique(chain[pool.order], return_index=True)[1]][chain]
    further = np.stack([best[members := np.unique(pairs)], members], axis=1)
    pairs = np.unique(np.concatenate([pairs, further[np.isfinite(mismatch(pool.records, further))]]), axis=0)
    can_go = np.arange(len(chain)) >= pool.starts[-2]
    pairs = pairs[(pairs[:, 0] != pairs[:, 1]) & can_go[pairs[:, 1]]]
    pairs = pairs[~can_go[pairs[:, 0]] | _no_smaller(*pool.sizes[pairs.T])]
    pairs = np.concatenate([pool.confirmed(pairs, strict=True), pool.by_features(strict=True)])
    can_go &= True if must_stay is None else ~must_stay
    kept = np.arange(len(chain))
    for better, worse in pairs[np.lexsort(pool.rank[pairs].T)].tolist():
        if can_go[worse] and kept[worse] == worse and kept[better] == better:
            kept[worse] = better
    return np.where(can_go, kept[pool.first], np.arange(len(kept)))


class _Pool:
    """Several sets laid end to end. Pairs [P, 2] have the better image first, and one image stands for equal files."""

    def __init__(
        self, sets: Sequence[Evidence], is_link: np.ndarray | None = None, must_stay: np.ndarray | None = None
    ) -> None:
        self._sets, self.starts = sets, np.cumsum([0, *(len(each.digests) for each in sets)])
        digests, positions = np.concatenate([each.digests for each in sets]), np.arange(self.starts[-1])
        self.files = np.where(digests == NO_DIGEST, -1 - positions, digests.view(np.int64))
        self._set_of = np.searchsorted(self.starts, positions, "right") - 1
        self.sizes, self._bytes = (
            np.concatenate([fields_of(each.sketches)[name] for each in sets], dtype=np.int64)
            for name in ("size", "file_bytes")
        )
        pixels = self.sizes.prod(axis=1)
        links, staying = (np.zeros(len(pixels), bool) if mask is None else mask for mask in (is_link, must_stay))
        self.order = np.lexsort((~staying, -self._bytes, -pixels, links, self._set_of))  # the best first
        self.rank = np.argsort(self.order)
        _, first, place = np.unique(self.files[self.order], return_index=True, return_inverse=True)
        self.first = self.order[first][place][self.rank]  # for each image, the best one with the same bytes
        self._distinct = self.order[np.sort(first)]
        self._is_query = ~np.array([each.is_compared for each in sets])[self._set_of]

    def records(self, rows: np.ndarray) -> np.ndarray:
        """The sketches of these rows. They stay in their sets, since a million of them take a gigabyte."""
        found = np.empty(rows.shape, fields_of(self._sets[0].sketches).dtype)
        for number, each in enumerate(self._sets):
            own = self._set_of[rows] == number
            found[own] = fields_of(each.sketches)[rows[own] - self.starts[number]]
        return found

    def proposed(self) -> np.ndarray:
        """Each image with the few better ones whose sketches are most like its own."""
        rows = self._distinct[self._bytes[self._distinct] > 0]
        if not self._is_query[rows].any():
            return np.zeros((0, 2), np.int64)
        pairs = self._better_first(alike_pairs(self.records, rows, self._is_query[rows]))
        pairs = pairs[np.argsort(pairs[:, 1], kind="stable")]
        return pairs[np.arange(len(pairs)) - np.searchsorted(pairs[:, 1], pairs[:, 1]) < _MOST_COMPARED]

    def confirmed(self, pairs: np.ndarray, strict: bool) -> np.ndarray:
        """The `pairs` whose pixels agree. If a file is gone the sketches decide, with less leeway if `strict`."""
        agree = np.isfinite(mismatch(self.records, pairs, leeway=0.5 if strict else 1))
        batch_of = self._bytes[pairs].sum(axis=1).cumsum() // _BYTES_AT_ONCE
        with Progress("comparing pixels", len(pairs), unit="pair") as progress:
            for places in np.split(np.arange(len(pairs)), np.flatnonzero(np.diff(batch_of)) + 1):
                files = self._read(np.unique(pairs[places]))
                decoded = lru_cache(16)(lambda row, files=files: Decoded.of(*files[row]))
                for place, (better, worse) in zip(places, pairs[places].tolist(), strict=True):
                    enter_phase("comparing pixels")
                    if better in files and worse in files:
                        agree[place] = same_picture(decoded(better), decoded(worse), strict)
                    progress.advance()
        return pairs[agree]

    def by_features(self, strict: bool) -> np.ndarray:
        """Pairs that lack a sketch, and whose features are equal or, unless `strict`, far closer than any others."""
        rows = np.sort(self._distinct)
        queries = np.flatnonzero(self._is_query[rows])
        if self._bytes[rows].all() or not len(queries) or any(each.vectors is None for each in self._sets):
            return np.zeros((0, 2), np.int64)
        sets = [each.vectors for each in self._sets if len(each.digests)]
        directions = (uniform((0,), np.arange(sets[0].shape[1]), _PROJECTED_WIDTH) - 0.5).astype(np.float32)
        parts = (each[part] for each in sets for part in np.array_split(np.arange(len(each)), 1 + len(each) // 4096))
        points = np.concatenate([np.asarray(part, np.float32) @ directions for part in parts])[rows]
        points -= points.mean(axis=0)
        # Each image finds itself, its copies, and one other.
        cosines, near = nearest_of_all(UnitRows(points[queries]), UnitRows(points), _MOST_COPIES + 2)
        distances = (1 - cosines).clip(min=0)
        is_copy = distances <= _ROUNDING
        if not strict and len(rows) > 4 * _MOST_COPIES:
            jumps = distances[:, :-1] <= _STANDING_OUT * distances[:, 1:]
            is_copy[:, :-1] |= np.logical_or.accumulate(jumps[:, ::-1], axis=1)[:, ::-1]
        pairs = rows[np.stack([queries[is_copy.nonzero()[0]], near[is_copy]], axis=1)]
        return self._better_first(pairs[(pairs[:, 0] != pairs[:, 1]) & ~self._bytes[pairs].all(axis=1)])

    def _better_first(self, pairs: np.ndarray) -> np.ndarray:
        return self.order[np.sort(self.rank[pairs], axis=1)]

    def _read(self, rows: np.ndarray) -> dict[int, tuple[bytes, ImageSettings]]:
        files: dict[int, tuple[bytes, ImageSettings]] = {}
        for number, (each, start) in enumerate(zip(self._sets, self.starts.tolist(), strict=False)):
            if pictures := each.pictures:
                found = pictures.convert((rows[self._set_of[rows] == number] - start).tolist(), bytes)
                files |= {start + row: (content, pictures.settings) for row, content in found.items()}
        return files


def _components(pairs: np.ndarray, count: int) -> np.ndarray:
    """[count] a number that is equal for all that `pairs` [P, 2] join."""
    links = coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), shape=(count, count))
    return csgraph.connected_components(links, directed=False)[1]


def _no_smaller(kept: np.ndarray, other: np.ndarray) -> np.ndarray:
    """[P] for widths and heights [P, 2]: whether `kept` is at least as large as `other`, and of the same shape."""
    skew = np.abs(kept[:, 0] * other[:, 1] - kept[:, 1] * other[:, 0])
    return (kept >= other).all(axis=1) & (skew <= kept.sum(axis=1))  # a side may be rounded by a pixel
