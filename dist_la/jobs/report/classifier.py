"""A classifier's folder: how accurate it is, on which classes it fails, and what it takes them for."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from dist_la.jobs.report.drawing import COLOURS, draw_confusions, panels, shortened
from dist_la.pages.page import Block, Chart, Headline, Table
from dist_la.storage.results import with_interval
from dist_la.stored.classifier import StoredClassifier

Scores = Mapping[str, Any]  # as `classifiers.scores.score` gives them.
_DRAWN_CLASSES, _LISTED_MISTAKES = 30, 12


def verdict(name: str, classifier: StoredClassifier) -> Iterator[Block]:
    tested, crossed = classifier.evaluation, classifier.cross_validation
    subject = f"{name}, a classifier of {len(classifier.classes):,} classes,"
    if tested:
        top1, count = tested["top1"], tested["tested"]
        yield Headline(f"{subject} is right on {top1:.1f}% of {count:,} images that are new to it.")
    elif crossed and crossed["top1"] is not None:
        yield Headline(f"{subject} is right on {crossed['top1']:.1f}% of its own examples, each unseen when tested.")
    else:
        yield Headline(f"{subject} has not been tested.")
    rows = [_summary(f"Tested on {tested['source']}", tested)] if tested else []
    if tested and tested["undoubted"]["tested"]:
        rows.append(_summary("Those of them that predict would not mark as doubtful", tested["undoubted"]))
    if crossed and crossed["top1"] is not None:
        rows.append(_summary("Cross-validated on its examples", crossed))
    if rows:
        yield Table([name, "Accuracy (%)", "Mean over the classes (%)", "Images"], rows)
    notes = ["The ranges are 95% intervals."] if rows else []
    if not tested:
        notes.append("The command dist-la classifier eval tests it on other labelled images.")
    elif num_copies := tested["left_out"]["examples"] + tested["left_out"]["copies"]:
        notes.append(f"The test leaves out {num_copies:,} images that are among its examples or repeat another.")
    yield " ".join(notes)


def details(classifier: StoredClassifier, prefix: str) -> Iterator[Block]:
    """Accuracy by class and confusions, from the latest `classifier eval` or else from the cross-validation."""
    if not (scores := classifier.evaluation or classifier.cross_validation):
        return
    where = f"on {scores['source']}" if "source" in scores else "by cross-validation"
    rows = sorted(scores["classes"], key=lambda row: (row["top1"] is None, row["top1"] or 0))
    if len(tested := [row for row in rows if row["top1"] is not None]) > 1:
        which = (
            f"the {_DRAWN_CLASSES} least accurate of {len(tested):,} classes"
            if len(tested) > _DRAWN_CLASSES
            else "each class"
        )
        caption = f"Accuracy of {which}, {where}. In brackets is the number of images; a line is a 95% interval."
        yield Chart(f"{prefix}classes", _by_class(tested[:_DRAWN_CLASSES]), caption)
    cells = [[row["label"], f"{row['count']:,}", _accuracy(row)] for row in rows]
    yield Table(["Class", "Images", "Accuracy (%)"], cells, folded=f"All {len(rows):,} classes, as a table")
    if mistakes := scores["confusions"]:
        yield from _confusions(scores, classifier.classes, prefix, where)
        cells = [[each["label"], each["predicted"], f"{each['count']:,}"] for each in mistakes[:_LISTED_MISTAKES]]
        yield Table(["Commonest mistakes: images of", "were taken for", "Times"], cells)


def _by_class(rows: list[Scores]) -> Any:
    figure, (axes,) = panels(1, height=0.4 + 0.26 * len(rows))
    for place, row in enumerate(rows):
        axes.hlines(place, *row["interval"], color=COLOURS[0], linewidth=2)
    axes.plot([row["top1"] for row in rows], range(len(rows)), "o", color=COLOURS[0], clip_on=False)
    axes.set_yticks(range(len(rows)), [f"{shortened(row['label'], 28)} ({row['count']:,})" for row in rows])
    axes.set(xlabel="accuracy (%)", xlim=(0, 100), ylim=(len(rows) - 0.5, -0.5))
    axes.grid(axis="x", color="#e4e4e4")
    return figure


def _confusions(scores: Scores, classes: list[str], prefix: str, where: str) -> Iterator[Block]:
    """The matrix, if it is small enough to read. Of very many kinds of mistake, only the commonest are stored."""
    names = sorted({*classes, *(row["label"] for row in scores["classes"])})
    if len(names) > _DRAWN_CLASSES:
        return
    shares, tested = np.zeros((len(names), len(names))), {row["label"]: row["tested"] for row in scores["classes"]}
    for row in scores["classes"]:
        shares[(names.index(row["label"]),) * 2] = row["top1"] or 0
    for each in scores["confusions"]:
        shares[names.index(each["label"]), names.index(each["predicted"])] = 100 * each["count"] / tested[each["label"]]
    figure, (axes,) = panels(1, height=3.2 + 0.22 * len(names))
    figure.colorbar(draw_confusions(axes, shares, len(names), names), label="share of the true class (%)", shrink=0.8)
    axes.set(xlabel="predicted class", ylabel="true class")
    listed = sum(each["count"] for each in scores["confusions"])
    caption = f"What the images of each class were taken for, {where}."
    if listed < round(scores["tested"] * (1 - scores["top1"] / 100)):
        caption += " The rarest mistakes are left out."
    yield Chart(f"{prefix}confusion", figure, caption)


def _summary(title: str, scores: Scores) -> list[str]:
    mean = scores.get("mean_per_class")
    return [title, _accuracy(scores), "" if mean is None else f"{mean:.1f}", f"{scores['tested']:,}"]


def _accuracy(scores: Scores) -> str:
    return "needs two images" if scores["top1"] is None else with_interval(scores["top1"], scores["interval"])
