"""How good predictions are: accuracies in percent with their 95% intervals, and the confusions."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dist_la.disk.results import accuracy_interval, effective_size

MAX_CONFUSIONS = 100
NO_FORECAST = (
    "No accuracy is given, because the images that `suggest` chose for learning are easier or harder than others. "
    "Draw a random test set with `suggest purpose=test`."
)
_HIDDEN_GROUPS = (
    "No accuracy is given, because the images fall into groups of near relatives, such as views of one patient or "
    "overlapping patches, which make each other too easy. Name the groups with `data.group_column` or "
    "`data.group_pattern`, or test on new groups with `classifier eval`."
)
_TOO_FEW_GROUPS = (
    "No accuracy is given, because most images of a class look alike or share one group, so they cannot test each "
    'other. If they are separate shots from a fixed camera, data.group_pattern="(.*)" makes each a group of its own. '
    "Otherwise draw a random test set with `suggest purpose=test`."
)
_SHOWN_CLASSES, _SHOWN_CONFUSIONS = 30, 8


def score(
    labels: np.ndarray, predicted: np.ndarray, tested: np.ndarray | None = None, groups: np.ndarray | None = None
) -> dict[str, Any]:
    """Compare the `predicted` [N] with the true `labels` [N], in the rows that the mask `tested` [N] marks.

    The intervals allow for examples with equal `groups` [N] being right or wrong together.

    Returns:
        top1, interval, tested: the accuracy, its interval and the number of examples, as `accuracy_of` gives them.
        mean_per_class, balanced_interval: the balanced accuracy, which is the mean of the classes' recalls.
        classes: a row for each class in sorted order, with its `label` and `count` of examples, its recall as `top1`,
            `interval` and `tested`, and its `precision` and `precision_interval`.
        confusions: up to 100 kinds of mistake, the commonest first, each with `label`, `predicted` and `count`.
    """
    classes, counts = np.unique(labels, return_counts=True)
    groups = np.arange(len(labels)) if groups is None else groups
    if tested is not None:
        labels, predicted, groups = labels[tested], predicted[tested], groups[tested]
    is_right, having, given = predicted == labels, _positions(labels), _positions(predicted)
    rows, sizes = [], []
    for label, count in zip(classes.tolist(), counts.tolist(), strict=True):
        own, claimed = having.get(label, []), given.get(label, [])
        precision = accuracy_of(is_right[claimed], groups[claimed])
        rows.append({"label": label, "count": count, **accuracy_of(is_right[own], groups[own])})
        rows[-1] |= {"precision": precision["top1"], "precision_interval": precision["interval"]}
        sizes += [effective_size(is_right[own], groups[own])] if own else []
    mistakes = Counter(sorted(zip(labels[~is_right].tolist(), predicted[~is_right].tolist(), strict=True)))
    return {
        **accuracy_of(is_right, groups),
        **_balanced([row for row in rows if row["tested"]], sizes),
        "classes": rows,
        "confusions": [
            {"label": label, "predicted": other, "count": count}
            for (label, other), count in mistakes.most_common(MAX_CONFUSIONS)
        ],
    }


def _positions(values: np.ndarray) -> dict[Any, list[int]]:
    found: dict[Any, list[int]] = {}
    for position, value in enumerate(values.tolist()):
        found.setdefault(value, []).append(position)
    return found


def _balanced(rows: list[dict[str, Any]], sizes: list[int]) -> dict[str, Any]:
    """The balanced accuracy of the classes' `rows`, whose effective sample `sizes` are given, and its interval.

    The classes' intervals are added in quadrature. That is too narrow where each class has an image or two, so the
    result is widened to the interval of a single accuracy that rests on as much information.
    """
    if not rows:
        return {"mean_per_class": None, "balanced_interval": None}
    mean = float(np.mean([row["top1"] for row in rows]))
    below, above = (math.hypot(*(row["interval"][end] - row["top1"] for row in rows)) / len(rows) for end in (0, 1))
    low, high = accuracy_interval(mean, round(len(rows) ** 2 / sum(1 / size for size in sizes)))
    return {"mean_per_class": mean, "balanced_interval": [max(0, min(low, mean - below)), max(high, mean + above)]}


def accuracy_of(is_right: np.ndarray, groups: np.ndarray | None = None) -> dict[str, Any]:
    """The accuracy `top1` of the answers `is_right` [n], its 95% `interval`, and how many were `tested`.

    With `groups` [n], the interval counts a group as one example as far as its answers agree. The first two figures
    are None if nothing was tested.
    """
    if not len(is_right):
        return {"top1": None, "interval": None, "tested": 0}
    top1 = 100 * int(is_right.sum()) / len(is_right)
    size = len(is_right) if groups is None else effective_size(is_right, groups)
    return {"top1": top1, "interval": [*accuracy_interval(top1, size)], "tested": len(is_right)}


def no_forecast(scores: Mapping[str, Any]) -> str:
    """A message on why these `scores` do not forecast the accuracy on new images, or "" if they do."""
    if scores.get("hidden_groups"):
        return _HIDDEN_GROUPS
    if scores.get("suggested"):
        return NO_FORECAST
    return _TOO_FEW_GROUPS if scores.get("too_few_groups") else ""


def as_table(scores: Mapping[str, Any], title: str, more: Mapping[str, Callable[[Any], str]] | None = None) -> str:
    """Format the result of `score` as a text table. `more` maps further headings to functions of a class's row.

    Of many classes, only the least accurate are listed. If `no_forecast` objects, no accuracy is shown.
    """
    rows = scores["classes"]
    total = {**scores, "label": "all", "count": sum(row["count"] for row in rows)}
    notes = []
    if len(rows) > _SHOWN_CLASSES:
        notes.append(f"These are the {_SHOWN_CLASSES} least accurate of {len(rows)} classes.")
        rows = sorted(rows, key=lambda row: (not row["tested"], row["top1"] or 0))[:_SHOWN_CLASSES]
    columns = {"class": lambda row: str(row["label"]), "images": lambda row: f"{row['count']:6}"}
    if not no_forecast(scores):
        columns |= {f"{title} (95% interval)": accuracy_in_words, **(more or {})}
    cells = [[heading, *map(cell, [*rows, total])] for heading, cell in columns.items()]
    padded = [[text.ljust(max(map(len, column))) for text in column] for column in cells]
    lines = ["  ".join(line).rstrip() for line in zip(*padded, strict=True)]
    if mistakes := scores["confusions"][:_SHOWN_CONFUSIONS]:
        notes += ["Commonest mistakes:", *("  {count:5}  {label} taken for {predicted}".format(**m) for m in mistakes)]
    return "\n".join([*lines, *notes])


def accuracy_in_words(figures: Mapping[str, Any]) -> str:
    if figures["top1"] is None:
        return "too few to test"
    return "{:.1f}% ({:.1f} to {:.1f})".format(figures["top1"], *figures["interval"])
