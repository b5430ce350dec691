"""How good predictions are: accuracies in percent with their 95% intervals, and the confusions."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dist_la.storage.results import accuracy_interval

MAX_CONFUSIONS = 100
NO_FORECAST = (
    "Images that `suggest` chose for learning are easier or harder than others, so they foretell no accuracy. "
    "Draw a fair test with `suggest purpose=test`."
)
_SHOWN_CLASSES, _SHOWN_CONFUSIONS = 30, 8


def score(labels: np.ndarray, predicted: np.ndarray, tested: np.ndarray | None = None) -> dict[str, Any]:
    """Compare the `predicted` [N] with the true `labels` [N], in the rows of the mask `tested` [N]. Returns:

    top1, interval, tested: over all tested examples. An accuracy and its interval are None where none was tested.
    mean_per_class: the mean of the classes' accuracies, or balanced accuracy, with its `balanced_interval`.
    classes: for each class in sorted order its `label`, its `count` of examples, and the first three figures, which
        are its recall. Its `precision` and `precision_interval` are the accuracy where it was predicted.
    confusions: up to 100 mistakes, the commonest first, each with `label`, `predicted` and `count`.
    """
    tested = np.ones(len(labels), bool) if tested is None else tested
    classes, codes = np.unique(labels, return_inverse=True)
    right = tested & (predicted == labels)
    counts, trials, hits = (np.bincount(codes[rows], minlength=len(classes)) for rows in (slice(None), tested, right))
    rows = [
        {"label": label, "count": int(count), **accuracy_figures(int(hit), int(trial))}
        for label, count, trial, hit in zip(classes.tolist(), counts, trials, hits, strict=True)
    ]
    times_predicted = Counter(predicted[tested].tolist())
    for row, hit in zip(rows, hits.tolist(), strict=True):
        precision = accuracy_figures(hit, times_predicted[row["label"]])
        row |= {"precision": precision["top1"], "precision_interval": precision["interval"]}
    wrong = tested & ~right
    mistakes = Counter(sorted(zip(labels[wrong].tolist(), predicted[wrong].tolist(), strict=True)))
    return {
        **accuracy_figures(int(right.sum()), int(tested.sum())),
        **_balanced([row for row in rows if row["tested"]]),
        "classes": rows,
        "confusions": [
            {"label": label, "predicted": other, "count": count}
            for (label, other), count in mistakes.most_common(MAX_CONFUSIONS)
        ],
    }


def _balanced(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """The interval adds the classes' own in squares, which is too narrow where each has an image or two.

    So it is widened to that of one accuracy with as much information.
    """
    if not rows:
        return {"mean_per_class": None, "balanced_interval": None}
    mean = float(np.mean([row["top1"] for row in rows]))
    below, above = (math.hypot(*(row["interval"][end] - row["top1"] for row in rows)) / len(rows) for end in (0, 1))
    low, high = accuracy_interval(mean, round(len(rows) ** 2 / sum(1 / row["tested"] for row in rows)))
    return {"mean_per_class": mean, "balanced_interval": [max(0, min(low, mean - below)), max(high, mean + above)]}


def accuracy_figures(hits: int, trials: int) -> dict[str, Any]:
    """The accuracy `top1` with its `interval`, and how many were `tested`."""
    if not trials:
        return {"top1": None, "interval": None, "tested": 0}
    top1 = 100 * hits / trials
    return {"top1": top1, "interval": [*accuracy_interval(top1, trials)], "tested": trials}


def as_table(scores: Mapping[str, Any], title: str, more: Mapping[str, Callable[[Any], str]] | None = None) -> str:
    """What `score` returned, in words, with `more` columns by their headings.

    Of many classes, only the least accurate are listed. Scores of `suggested` images show no figure.
    """
    rows = scores["classes"]
    total = {**scores, "label": "all", "count": sum(row["count"] for row in rows)}
    notes = []
    if len(rows) > _SHOWN_CLASSES:
        notes.append(f"These are the {_SHOWN_CLASSES} least accurate of {len(rows)} classes.")
        rows = sorted(rows, key=lambda row: (not row["tested"], row["top1"] or 0))[:_SHOWN_CLASSES]
    columns = {"class": lambda row: str(row["label"]), "images": lambda row: f"{row['count']:6}"}
    if not scores.get("suggested"):
        columns |= {f"{title} (95% interval)": accuracy_in_words, **(more or {})}
    cells = [[heading, *map(cell, [*rows, total])] for heading, cell in columns.items()]
    padded = [[text.ljust(max(map(len, column))) for text in column] for column in cells]
    lines = ["  ".join(line).rstrip() for line in zip(*padded, strict=True)]
    if mistakes := scores["confusions"][:_SHOWN_CONFUSIONS]:
        notes += ["Commonest mistakes:", *("  {count:5}  {label} taken for {predicted}".format(**m) for m in mistakes)]
    return "\n".join([*lines, *notes])


def accuracy_in_words(figures: Mapping[str, Any]) -> str:
    if figures["top1"] is None:
        return "needs two images"
    return "{:.1f}% ({:.1f} to {:.1f})".format(figures["top1"], *figures["interval"])
