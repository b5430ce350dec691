"""Print Markdown tables of the class-mean classifiers beside scikit-learn's linear ones.

    python tools/compare_classifiers.py TRAIN_DIR TEST_DIR

Each folder is an output of `dist-la embed` for labelled images.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import euclidean_distances
from sklearn.neighbors import NearestCentroid
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dist_la.classifiers import LMNN, NCM, NCMC, NCMML
from dist_la.classifiers.learned import hold_out
from dist_la.classifiers.protocols import new_class_protocol
from dist_la.data.labels import require_labels
from dist_la.encoders.stored_features import StoredFeatures

Data = tuple[np.ndarray, np.ndarray]

VARIANTS = [
    NCMML(max_steps=0),
    NCMML(128),
    NCMML(objective="small-batch"),
    NCMC(metric="reused"),
    LMNN(targets="fixed"),
    LMNN(targets="class"),
]


def read_folder(folder: Path) -> Data:
    stored = StoredFeatures.open(str(folder))
    require_labels(stored)
    return stored.vectors, stored.class_names()


def tuned_logistic_regression(x: np.ndarray, y: np.ndarray) -> Any:
    """Unfitted, on standardised features, with C raised until the accuracy on held-out training data falls."""
    held = hold_out(np.unique(y, return_inverse=True)[1], 0.2, np.random.default_rng(0))
    if not held.any():
        raise SystemExit("There are too few training examples to choose logistic regression's C.")
    model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000, warm_start=True))
    best_c, best = 0.0, -1.0
    for c in (1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1, 3, 10, 30, 100):
        score = model.set_params(logisticregression__C=c).fit(x[~held], y[~held]).score(x[held], y[held])
        if score < best:
            break
        best_c, best = c, score
    return clone(model).set_params(logisticregression__C=best_c)


def print_row(name: str, model: Any, train: Data, test: Data) -> None:
    """Fit `model` in place and print its line of the table."""
    started = time.process_time()
    model.fit(*train)
    seconds = time.process_time() - started
    x, y = test
    if isinstance(model, NearestCentroid):  # its probabilities use another metric than its predictions
        scores, confidence = -euclidean_distances(x, model.centroids_), "–"
    else:
        scores = model.predict_proba(x)
        confidence = f"{100 * scores.max(1).mean():.1f}"
    hits = model.classes_[np.argsort(-scores, axis=1)[:, :5]] == y[:, None]
    top1, top5 = 100 * hits[:, 0].mean(), 100 * hits.any(1).mean()
    print(f"| {name} | {top1:.1f} | {top5:.1f} | {confidence} | {seconds:.1f} |", flush=True)


def print_new_classes(models: list[Any], train: Data, test: Data) -> None:
    print("\n| Method | Images per new class | Old classes | New classes | All | Time to add (ms) |")
    print("|---|---|--:|--:|--:|--:|")
    for model in models:
        result = new_class_protocol(model, *train, *test, seen=model)
        for row in [*result["added"], result["seen"] | {"shots": "all, seen in the fit"}]:
            milliseconds = f"{1000 * row['add_seconds']:.0f}" if "add_seconds" in row else "–"
            scores = " | ".join(f"{row[group]:.1f}" for group in ("old", "new", "all"))
            print(f"| `{model}` | {row['shots']} | {scores} | {milliseconds} |", flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--variants", action="store_true", help="add our methods' other settings")
    args = parser.parse_args(argv)
    try:
        train, test = read_folder(args.train), read_folder(args.test)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if train[0].shape[1:] != test[0].shape[1:]:
        parser.error(f"The features differ in width: {train[0].shape} and {test[0].shape}.")

    print("| Method | Top-1 | Top-5 | Mean top probability | Fit (CPU s) |\n|---|--:|--:|--:|--:|")
    ncm, ncmml = NCM(), NCMML()
    for model in [ncm, ncmml, NCMC(), LMNN(), *(VARIANTS if args.variants else [])]:
        print_row(f"`{model}`", model, train, test)
    print_row("scikit-learn `NearestCentroid`", NearestCentroid(), train, test)
    print_row("scikit-learn shrinkage LDA", LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto"), train, test)
    logistic = tuned_logistic_regression(*train)
    print_row(f"scikit-learn logistic regression, C = {logistic[-1].C:g}", logistic, train, test)
    print_new_classes([ncm, ncmml], train, test)


if __name__ == "__main__":
    main()
