"""Split labelled images so that no image is tested by what was learned from a copy of it."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dist_la.errors import UsageError
from dist_la.runtime.randomness import deal_folds

NUM_FOLDS = 5


@dataclass(frozen=True)
class ImageSet:
    contents: np.ndarray  # [N] equal for copies, as `copies.chains` gives them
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
        contents = val.contents[val.ids[shared_val]]
        numbers = deal_folds(contents, val.labels[val.ids[shared_val]], NUM_FOLDS, seed)
        parts = [contents[numbers == number] for number in np.unique(numbers)]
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
