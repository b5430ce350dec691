"""Split labelled images so that no image is tested by what was learned from its own group."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dist_la.errors import UsageError
from dist_la.runtime.randomness import deal_folds

NUM_FOLDS = 5
ONE_GROUP = (
    "Most labelled images look alike or form one group, so they cannot be split for a test. If they are "
    "separate shots from a fixed camera, name their groups with data.group_column or data.group_pattern. Give "
    'data.group_pattern="(.*)" to make each image a group of its own'
)


@dataclass(frozen=True)
class ImageSet:
    """The groups and labels of a source's images."""

    groups: np.ndarray  # [N] as `groups_of` gives them
    labels: np.ndarray  # [N] negative where there is none

    @cached_property
    def ids(self) -> np.ndarray:
        """The labelled images, in rising order."""
        return np.flatnonzero(self.labels >= 0)

    @property
    def num_repeats(self) -> int:
        """How many labelled images are not the first of their group."""
        return int((np.diff(np.sort(self.groups[self.ids])) == 0).sum())

    def among(self, groups: np.ndarray) -> np.ndarray:
        """A mask over `ids`: the images that are in one of these groups."""
        return np.isin(self.groups[self.ids], groups)


class Fold(NamedTuple):
    """The ids to learn from, and those to test on. No group has images on both sides."""

    train: np.ndarray
    val: np.ndarray


@dataclass(frozen=True)
class Overlap:
    """The groups that a set to learn from shares with a set to test on. The two sets may be the same."""

    train: ImageSet
    val: ImageSet

    @cached_property
    def shared(self) -> np.ndarray:
        """The groups that both sets have."""
        tested = np.unique(self.val.groups[self.val.ids])
        return np.unique(self.train.groups[self.train.ids[self.train.among(tested)]])

    @cached_property
    def counts(self) -> dict[str, int]:
        """The counts that results.json has under `copies`."""
        return {
            "within_train": self.train.num_repeats,
            "within_val": self.val.num_repeats,
            "val_in_train": int(self.val.among(self.shared).sum()),
        }

    def require_two_groups(self) -> None:
        """Refuse sets in which the test images share their group with every training image."""
        if len(self.shared) == 1 and self.train.among(self.shared).all() and self.val.among(self.shared).all():
            raise UsageError(ONE_GROUP)

    def folds(self, seed: int = 0) -> list[Fold]:
        """Splits in which no test image shares a group with a training image. Each image is tested at most once.

        The shared groups are removed from the training set, if every class keeps half of its images. Failing that, they
        are removed from the test set, if half of it remains. Otherwise the two sets are nearly the same, and the shared
        groups are cross-validated.
        """
        train, val = self.train, self.val
        shared_train, shared_val = train.among(self.shared), val.among(self.shared)
        labels = train.labels[train.ids]
        if (2 * np.bincount(labels, shared_train) <= np.bincount(labels)).all():
            return [Fold(train.ids[~shared_train], val.ids)]
        if 2 * shared_val.sum() <= len(val.ids):
            return [Fold(train.ids, val.ids[~shared_val])]
        if len(np.unique(train.groups[train.ids])) < 2:
            raise UsageError(ONE_GROUP)
        groups = val.groups[val.ids[shared_val]]
        numbers = deal_folds(groups, val.labels[val.ids[shared_val]], NUM_FOLDS, seed)
        parts = [groups[numbers == number] for number in np.unique(numbers)]
        return [
            Fold(train.ids[~train.among(part)], val.ids[val.among(part) | (~shared_val & (number == 0))])
            for number, part in enumerate(parts)
        ]


def describe_overlap(counts: dict[str, int]) -> str:
    """`Overlap.counts` in words. The text is empty if every test image is a group of its own."""
    words = {
        "val_in_train": "test images that share a training image's group, and were classified without that group: {:,}",
        "within_val": "test images that share a group with an earlier one (the intervals account for this): {:,}",
    }
    return "\n".join(text.format(counts[name]) for name, text in words.items() if counts.get(name))
