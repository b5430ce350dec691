"""Which of a run's sets is its gallery: the labelled images that vote in kNN and that the probes learn from.

Training's monitor, the evaluations, `submit` and the report all follow this rule.
"""

from typing import TypeVar

from dist_la.data.labels.matching import Labelled, share_classes

L = TypeVar("L", bound=Labelled)


def choose_gallery(train: L | None, val: L | None, gallery: L | None) -> L | None:
    """`gallery` if there is one, else `train` if it has the classes of `val`, else `val` itself."""
    return gallery or (train if train and share_classes(train, val or train) else val)
