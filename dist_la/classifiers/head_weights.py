"""Let the labels decide how much the heads of an adapter count beside the other features.

The heads draw similar images together, which lets a few labels reach whole clusters. That does harm where the classes
cut across the clusters, as small defects do, and it adds nothing once the labels are many.
"""

import math
from collections.abc import Sequence

import numpy as np

from dist_la.errors import UsageError

_OFF = 0.01  # not 0, since the whitening must stay invertible
# `suggest` picks about one image from each cluster. With fewer labels than this, leaving one out leaves its cluster
# without any, so cross-validation would underrate the heads.
_FEWEST_PER_CLASS = 8
_MANY, _MANY_PER_CLASS = 1000, 40  # from so many labels on, the heads are left out
_NEAR_CHANCE = 0.9  # of the loss of guessing


def weightings(heads: Sequence[int], width: int, counts: np.ndarray) -> list[np.ndarray | None]:
    """The weights [width] to cross-validate, for features that begin with `heads` of these widths, the finest first.

    They are all heads, the finest alone, and none. `counts` [C] are the classes' numbers of examples.
    """
    if sum(heads) >= width:
        raise UsageError(f"The heads have {sum(heads)} values in all, which leaves none of the {width} features.")
    if not heads:
        return [None]
    count, others = len(heads), np.ones(width - sum(heads))
    by_head = [*dict.fromkeys([(1.0,) * count, (count**0.5, *[_OFF] * (count - 1)), (_OFF,) * count])]
    if counts.sum() >= _MANY and counts.mean() >= _MANY_PER_CLASS:
        by_head = by_head[-1:]
    return [np.concatenate([np.repeat(weights, heads), others]) for weights in by_head]


def contenders(losses: Sequence[float], counts: np.ndarray) -> slice:
    """Which of the `weightings` may win, given their cross-validated `losses`.

    If all heads together do little better than guessing, the classes cut across the clusters, and no head counts.
    """
    if losses[0] > _NEAR_CHANCE * math.log(len(counts)):
        return slice(-1, None)
    return slice(1 if counts.mean() < _FEWEST_PER_CLASS else None)


def effective_size(num_tested: int, counts: np.ndarray) -> float:
    """How many examples of equal classes would tell as much as `num_tested` examples of classes with these `counts`.

    The loss of a rare class against the rest comes from its few examples, however many the others are.
    """
    return float(num_tested / (counts.mean() * (1 / counts).mean()))
