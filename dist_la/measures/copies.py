"""Keep copies of an image from inflating an accuracy.

Each image gets a `content`, a number that it shares with its copies alone. Whatever measures an accuracy compares
those, and never names, positions or sources.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dist_la.data.digests import NO_DIGEST, content_digests
from dist_la.data.index import Index
from dist_la.errors import UsageError
from dist_la.runtime.randomness import uniform
from dist_la.runtime.world import World

NUM_FOLDS = 5
_SKETCH_WIDTH = 16
# Features count as equal within this share of their spread over the set, or of their length if that is more.
_SHARE_OF_SPREAD, _SHARE_OF_LENGTH = 3e-4, 1e-5


def contents_of(index: Index, world: World | None = None, ids: np.ndarray | None = None) -> np.ndarray:
    """int64 [N], or [len(ids)]: equal for files with the same bytes. With a `world`, every rank calls this."""
    return from_digests(content_digests(index, world, ids), index.fingerprint, ids)


def from_digests(digests: np.ndarray, fingerprint: str, ids: np.ndarray | None = None) -> np.ndarray:
    """The contents of the images `ids` of the set with this fingerprint. A missing file is a copy of no other."""
    ids = np.arange(len(digests)) if ids is None else np.asarray(ids)
    stand_ins = np.uint64(int(fingerprint, 16)) + ids.astype(np.uint64)
    return np.where(digests == NO_DIGEST, stand_ins, digests).view(np.int64)


def sketch(vectors: np.ndarray) -> np.ndarray:
    """[N, 16 or fewer] a fixed random projection of `vectors` [N, D], in which `same_features` finds the same."""
    if vectors.shape[1] <= _SKETCH_WIDTH:
        return np.asarray(vectors, np.float32)
    directions = uniform((0,), np.arange(vectors.shape[1]), _SKETCH_WIDTH) - 0.5
    return vectors @ directions.astype(np.float32)


def same_features(vectors: np.ndarray) -> np.ndarray:
    """int64 [N]: equal for the `vectors` [N, D] that differ by rounding alone. For images whose files are not known."""
    from scipy.sparse import coo_array, csgraph
    from scipy.spatial import KDTree

    points, point_of = np.unique(sketch(vectors), axis=0, return_inverse=True)
    spread, length = (np.sqrt(np.square(each).sum(axis=1).mean()) for each in (points - points.mean(axis=0), points))
    reach = max(_SHARE_OF_SPREAD * spread, _SHARE_OF_LENGTH * length)
    # A few links from each point suffice to join a group, and bound the work however many points coincide.
    distances, neighbours = KDTree(points).query(points, k=8, distance_upper_bound=reach)
    point, place = np.isfinite(distances).nonzero()
    links = coo_array((np.ones(len(point), bool), (point, neighbours[point, place])), shape=(len(points),) * 2)
    return csgraph.connected_components(links, directed=False)[1][point_of.ravel()].astype(np.int64)


@dataclass(frozen=True)
class ImageSet:
    contents: np.ndarray  # [N]
    labels: np.ndarray  # [N] negative where there is none

    @cached_property
    def ids(self) -> np.ndarray:
        """The labelled images, in rising order, without those that repeat an earlier one and its label."""
        order = np.lexsort((self.contents, self.labels))
        contents, labels = self.contents[order], self.labels[order]
        first = np.append(True, (contents[1:] != contents[:-1]) | (labels[1:] != labels[:-1]))
        return np.sort(order[first & (labels >= 0)])

    @property
    def num_repeats(self) -> int:
        return int((self.labels >= 0).sum()) - len(self.ids)

    def among(self, contents: np.ndarray) -> np.ndarray:
        """A mask over `ids`: the images that have one of these contents."""
        return np.isin(self.contents[self.ids], contents)


class Fold(NamedTuple):
    """The ids to learn from, and those to test on. No image of one has a copy in the other."""

    train: np.ndarray
    val: np.ndarray


@dataclass(frozen=True)
class Copies:
    """The copies within and between a set to learn from and a set to test on, which may be the same."""

    train: ImageSet
    val: ImageSet

    @cached_property
    def shared(self) -> np.ndarray:
        """The contents that both sets have."""
        return np.intersect1d(self.train.contents[self.train.ids], self.val.contents[self.val.ids])

    @cached_property
    def counts(self) -> dict[str, int]:
        """As results.json has them under `copies`."""
        return {
            "within_train": self.train.num_repeats,
            "within_val": self.val.num_repeats,
            "val_in_train": int(self.val.among(self.shared).sum()),
        }

    @property
    def exist(self) -> bool:
        return any(self.counts.values())

    def folds(self, seed: int = 0) -> list[Fold]:
        """Splits in which no test image has a copy among the training images. Each image is tested at most once.

        The shared images leave the training set, if every class keeps half of its images; or else the test set, if
        that keeps half. Otherwise the sets are much the same, and the shared images are cross-validated.
        """
        train, val = self.train, self.val
        shared_train, shared_val = train.among(self.shared), val.among(self.shared)
        labels = train.labels[train.ids]
        if (2 * np.bincount(labels, shared_train) <= np.bincount(labels)).all():
            return [Fold(train.ids[~shared_train], val.ids)]
        if 2 * shared_val.sum() <= len(val.ids):
            return [Fold(train.ids, val.ids[~shared_val])]
        if len(np.unique(train.contents[train.ids])) < 2:
            raise UsageError("all the labelled images are copies of one, so none is left to learn from")
        # Dealing class after class round the folds gives each fold its share of every class.
        contents, first = np.unique(val.contents[val.ids[shared_val]], return_index=True)
        dealt = contents[np.lexsort((uniform((seed,), contents)[:, 0], val.labels[val.ids[shared_val]][first]))]
        parts = [dealt[fold::NUM_FOLDS] for fold in range(min(NUM_FOLDS, len(dealt)))]
        return [
            Fold(train.ids[~train.among(part)], val.ids[val.among(part) | (~shared_val & (number == 0))])
            for number, part in enumerate(parts)
        ]


def describe_copies(counts: dict[str, int]) -> str:
    """`Copies.counts` in words. The text is empty if there are no copies."""
    words = {
        "val_in_train": "{:,} test images are also training images, and none is judged by its own copy",
        "within_train": "{:,} training images repeat another, and count once",
        "within_val": "{:,} test images repeat another, and count once",
    }
    return "; ".join(text.format(counts[name]) for name, text in words.items() if counts.get(name))
