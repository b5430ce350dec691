"""How good predictions are: accuracies in percent with their 95% intervals, and the confusions."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from dist_la.storage.results import accuracy_interval

MAX_CONFUSIONS = 100
_SHOWN_CLASSES, _SHOWN_CONFUSIONS = 30, 8


def score(labels: np.ndarray, predicted: np.ndarray, tested: np.ndarray | None = None) -> dict[str, Any]:
    """Compare the `predicted` [N] with the true `labels` [N], in the rows of the mask `tested` [N]. Returns:

    top1, interval, tested: over all tested examples. An accuracy and its interval are None where none was tested.
    mean_per_class: the mean of the classes' accuracies.
    classes: for each class in sorted order its `label`, its `count` of examples, and the first three figures.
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
    wrong = tested & ~right
    mistakes = Counter(sorted(zip(labels[wrong].tolist(), predicted[wrong].tolist(), strict=True)))
    return {
        **accuracy_figures(int(right.sum()), int(tested.sum())),
        "mean_per_class": float(np.mean([row["top1"] for row in rows if row["tested"]])) if tested.any() else None,
        "classes": rows,
        "confusions": [
            {"label": label, "predicted": other, "count": count}
            for (label, other), count in mistakes.most_common(MAX_CONFUSIONS)
        ],
    }


def accuracy_figures(hits: int, trials: int) -> dict[str, Any]:
    """The accuracy `top1` with its `interval`, and how many were `tested`."""
    if not trials:
        return {"top1": None, "interval": None, "tested": 0}
    top1 = 100 * hits / trials
    return {"top1": top1, "interval": [*accuracy_interval(top1, trials)], "tested": trials}


def as_table(scores: Mapping[str, Any], title: str) -> str:
    """What `score` returned, in words. Of many classes, only the least accurate are listed."""
    rows = scores["classes"]
    total = {**scores, "label": "all", "count": sum(row["count"] for row in rows)}
    notes = []
    if len(rows) > _SHOWN_CLASSES:
        notes.append(f"These are the {_SHOWN_CLASSES} least accurate of {len(rows)} classes.")
        rows = sorted(rows, key=lambda row: (not row["tested"], row["top1"] or 0))[:_SHOWN_CLASSES]
    width = max(5, *(len(str(row["label"])) for row in rows))
    lines = [f"{'class':{width}}  images  {title} (95% interval)"]
    lines += [f"{row['label']!s:{width}}  {row['count']:6}  {accuracy_in_words(row)}" for row in [*rows, total]]
    if mistakes := scores["confusions"][:_SHOWN_CONFUSIONS]:
        notes += ["Commonest mistakes:", *("  {count:5}  {label} taken for {predicted}".format(**m) for m in mistakes)]
    return "\n".join([*lines, *notes])


def accuracy_in_words(figures: Mapping[str, Any]) -> str:
    if figures["top1"] is None:
        return "needs two images"
    return "{:.1f}% ({:.1f} to {:.1f})".format(figures["top1"], *figures["interval"])
