"""Bring a classifier's estimator up to date with its examples, and store the result."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import clone

from dist_la.classifiers import load_estimator
from dist_la.classifiers.estimators import MeanClassifier
from dist_la.classifiers.protocols import cross_validate_per_class
from dist_la.classifiers.rows import LazyRows
from dist_la.classifiers.scores import as_table
from dist_la.errors import UsageError
from dist_la.measures.copies import same_features, sketch
from dist_la.storage import files
from dist_la.storage.locks import locked
from dist_la.stored.classifier import FORMAT_1_ESTIMATOR, STATE, StoredClassifier
from dist_la.stored.examples import KnownExamples, remove_other_parts

# A whole fit is made when it takes only seconds, or when this share of the examples has changed since the last one.
MAX_ALWAYS_REFITTED, MAX_SHARE_CHANGED = 5000, 0.1
MAX_PARTS = 100  # files of features, each of which is held open


@dataclass(frozen=True)
class Outcome:
    """What `fit`, `add` or `remove` did."""

    folder: Path
    summary: str
    cross_validation: dict[str, Any] | None = None

    def describe(self) -> str:
        if not (checked := self.cross_validation):
            return self.summary
        title = "cross-validated accuracy" + ("" if checked["whole"] else " of the changed examples")
        notes = [f"{checked['copies']:,} images look exactly like another, and were tested with it in one fold."]
        return "\n".join([as_table(checked, title), *notes[: bool(checked["copies"])], self.summary])


@contextmanager
def changing(folder: Path) -> Iterator[None]:
    """Be the folder's only writer. However the block ends, no features stay that the stored classifier lacks."""
    with locked(folder):
        files.remove_partial_files(folder)
        try:
            yield
        finally:
            with suppress(UsageError, KeyError):  # a damaged classifier keeps all that it has
                parts = files.read_tensors(folder / STATE)[1]["parts"] if (folder / STATE).exists() else []
                remove_other_parts(folder, parts)


def refitted(
    classifier: StoredClassifier, examples: KnownExamples, folds: int = 0, seed: int = 0
) -> tuple[StoredClassifier, dict[str, Any] | None]:
    """The classifier as a fit of these `examples` makes it, and the cross-validation of that."""
    examples, start = examples.tidied() if len(examples) else KnownExamples.none(examples.folder), None
    if classifier.inherited:  # their examples are unknown, so the stored estimator stands for them
        start = load_estimator(classifier.folder / FORMAT_1_ESTIMATOR, classifier.device)
        start.remove_classes(set(start.classes_.tolist()) - set(classifier.inherited))
    estimator, checked = _learn(classifier.estimator, start, examples, folds, seed)
    return replace(classifier, estimator=estimator, examples=examples, changes=0), checked


def updated(
    classifier: StoredClassifier, examples: KnownExamples, refit: bool | None, folds: int = 0, seed: int = 0
) -> tuple[StoredClassifier, dict[str, Any] | None]:
    """The classifier with these `examples` in place of its own, and the cross-validation of what has changed.

    Unless `refit` says otherwise, the metric is learned again only where that is quick or overdue.
    """
    old, examples = classifier.examples, examples.tidied() if len(examples.parts) > MAX_PARTS else examples
    arrived, left = ~_among(examples, old), ~_among(old, examples)
    changes = classifier.changes + int(max(arrived.sum(), left.sum()))
    if refit is None:
        due = len(examples) <= MAX_ALWAYS_REFITTED or changes > MAX_SHARE_CHANGED * len(examples)
        refit = due and not getattr(classifier.estimator, "freeze_metric", False)
    # An estimator cannot forget one example, so a class that has lost one is taken out whole and added again.
    emptied = np.unique(old.labels[left])
    if refit or classifier.preparing is None or len(emptied) == len(classifier.classes):
        return refitted(classifier, examples, folds, seed)
    start = copy.copy(classifier.estimator)
    if len(emptied):
        start.remove_classes(emptied)
    estimator, checked = _learn(start, start, examples.select(arrived | np.isin(examples.labels, emptied)), folds, seed)
    return replace(classifier, estimator=estimator, examples=examples, changes=changes), checked


def look_alikes(*sets: LazyRows) -> np.ndarray:
    """A number for each row of these features, equal for the same picture in files that differ."""
    return same_features(np.concatenate([sketch(values) for x in sets for _, values in x.chunks()]))


def _among(these: KnownExamples, those: KnownExamples) -> np.ndarray:
    """A mask of `these` examples: whether `those` have the same image with the same label."""
    positions = those.find(these.digests)
    known = positions >= 0
    known[known] = those.labels[positions[known]] == these.labels[known]
    return known


def _learn(
    kind: MeanClassifier, start: MeanClassifier | None, examples: KnownExamples, folds: int, seed: int
) -> tuple[MeanClassifier, dict[str, Any] | None]:
    """Add the `examples` to the fitted `start`, or else fit an estimator like `kind` to them."""
    base = clone(kind) if start is None else start
    if not len(examples):
        return base, None
    estimator = copy.copy(base).partial_fit(examples.x, examples.labels)
    if not folds:
        return estimator, None
    groups, extend = look_alikes(examples.x), start is not None
    checked = cross_validate_per_class(
        base, examples.x, examples.labels, folds=folds, seed=seed, groups=groups, extend=extend
    )
    return estimator, checked | {"whole": not extend}


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")


def holdings(classifier: StoredClassifier) -> str:
    """A sentence on what the classifier knows."""
    images = counted(int(classifier.estimator.counts_.sum()), "image")
    return f"{classifier.folder} knows {counted(len(classifier.classes), 'class')} from {images}."
