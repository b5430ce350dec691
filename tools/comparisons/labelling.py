"""Play the labeller, and compare the accuracy with that of random images and logistic regression.

    python -m tools.comparisons.labelling runs/a eurosat/train eurosat/test --save eurosat.json
    python -m tools.comparisons.labelling --plot docs/labelling.png EuroSAT=eurosat.json CIFAR-100=cifar100.json

The labeller answers `suggest` with each image's true class: first two images for each class, and then further rounds
from the classifier, through `classifier fit` and `classifier add`. It does so with the run, and with the network that
the run started from. The peer is that starting network, frozen, with random images and logistic regression.

Each draw hides a random fifth of the training images from both sides. The peer tunes its scaling and its penalty on
the labels of the first draw's fifth, for every number of labels, and those labels are not counted against it.
"""

import argparse
import json
import logging
import tempfile
import warnings
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer, StandardScaler

import dist_la
from dist_la.storage.tables import write_table

OURS_PER_CLASS, PEER_PER_CLASS = (2, 3, 5, 10), (2, 3, 5, 8, 12, 20, 30, 50, 100, 200, 400)
ADAPTED, FROZEN, PEER = "adapt, then suggest", "suggest alone", "random images, logistic regression"
SCALINGS = {
    "unit": lambda: [Normalizer()],
    "standard": lambda: [StandardScaler(), Normalizer()],
}
PENALTIES = (1, 10, 100, 1000)  # scikit-learn's C, on unit vectors


def play(encoder, image, train, test, pool, seed, folder):
    """The test accuracy after each round."""
    truth, accuracies = dict(zip(train.keys, train.class_names(), strict=True)), {}
    write_table(listed := folder / "pool.csv", ["key", "label"], [[train.key(row), ""] for row in pool])
    asked, sorter, done = encoder, None, 0
    for total in (each * len(train.classes) for each in OURS_PER_CLASS):
        out = folder / f"round-{total}"
        found = dist_la.suggest(asked, data=f"{listed}::{train.source}", count=total - done, out=out, seed=seed)
        write_table(found.labels, ["key", "label"], [[row["key"], truth[row["key"]]] for row in found])
        data = f"{found.labels}::{train.source}"
        if sorter:
            sorter.add(data=data, folds=0)
        else:
            asked = sorter = dist_la.Classifier.fit(encoder, data=data, image=image, out=folder / "sorter", folds=0)
        accuracies[done := total] = accuracy(sorter.predict(data=test), test)
    return accuracies


def accuracy(predicted, features):
    return 100 * float(np.mean(np.asarray(predicted) == features.class_names()))


def regression(train, rows, scaling, penalty):
    model = make_pipeline(*SCALINGS[scaling](), LogisticRegression(C=penalty, max_iter=200, class_weight="balanced"))
    return model.fit(train.vectors[rows], train.class_names()[rows])


def tune(train, rows, held_out):
    """The scaling and the penalty with which a regression on `rows` does best on the rows `held_out`."""
    x, y = train.vectors[held_out], train.class_names()[held_out]
    options = [(scaling, penalty) for scaling in SCALINGS for penalty in PENALTIES]
    return max(options, key=lambda option: regression(train, rows, *option).score(x, y))


def draw_pools(num_images, num_draws):
    """Each draw's images in a random order, and those that the first draw hides."""
    orders = [np.random.default_rng(draw).permutation(num_images) for draw in range(num_draws)]
    return [order[num_images // 5 :] for order in orders], orders[0][: num_images // 5]


def measure_ours(encoder, image, train, test, num_draws, folder):
    """Each draw's accuracy by number of labels, and the accuracy with all labels."""
    pools, _ = draw_pools(len(train), num_draws)
    draws = [play(encoder, image, train, test, np.sort(pool), n, folder / str(n)) for n, pool in enumerate(pools)]
    sorter = dist_la.Classifier.fit(encoder, data=train, image=image, out=folder / "all", folds=0)
    return {total: [each[total] for each in draws] for total in draws[0]}, accuracy(sorter.predict(data=test), test)


def measure_peer(train, test, num_draws):
    """As `measure_ours`."""
    (pools, held_out), curve = draw_pools(len(train), num_draws), {}
    for total in (each * len(train.classes) for each in PEER_PER_CLASS if each * len(train.classes) <= len(pools[0])):
        best = tune(train, pools[0][:total], held_out)
        curve[total] = [accuracy(regression(train, pool[:total], *best).predict(test.vectors), test) for pool in pools]
    model = regression(train, np.arange(len(train)), *tune(train, pools[0], held_out))
    return curve, accuracy(model.predict(test.vectors), test)


def measure(run, train_source, test_source, num_draws, precision, scratch):
    start, found = json.loads((Path(run) / "run.json").read_text())["start"], {}
    for name, encoder, image in ((ADAPTED, run, {}), (FROZEN, start["encoder"], start["image"])):
        train, test = (
            dist_la.embed(encoder, data=source, image=image, precision=precision, out=scratch / name / part)
            for part, source in (("train", train_source), ("test", test_source))
        )
        found[name] = measure_ours(encoder, image, train, test, num_draws, scratch / name)
    found[PEER] = measure_peer(train, test, num_draws)
    curves, all_labels = ({name: both[part] for name, both in found.items()} for part in (0, 1))
    return {"start": start, "train": len(train), "test": len(test), "curves": curves, "all_labels": all_labels}


def labels_to_match(peer, wanted):
    """How many labels the peer needs for this accuracy, between its measured points on a logarithmic scale."""
    means = np.maximum.accumulate([np.mean(values) for values in peer.values()])
    return float(np.exp(np.interp(wanted, means, np.log(list(map(int, peer))), left=np.nan, right=np.inf)))


def show(result):
    print(f"{result['start']['encoder']}, {result['train']} training and {result['test']} test images")
    for name, curve in result["curves"].items():
        print(f"{name}: {result['all_labels'][name]:.1f} with all labels")
        for total, values in curve.items():
            needed = labels_to_match(result["curves"][PEER], np.mean(values))
            match = f"  the peer needs {needed:.0f} labels, {needed / int(total):.1f} times as many"
            print(f"  {total:>6} labels  {np.mean(values):.1f} ± {np.std(values, ddof=1):.1f}" + match * (name != PEER))


def plot(results, path):
    figure = Figure((4.6 * len(results), 3.5), layout="constrained")
    styles = {ADAPTED: ("#0072b2", "o-"), FROZEN: ("#009e73", "s--"), PEER: ("#d55e00", "^:")}
    for axes, (title, result) in zip(figure.subplots(1, len(results), squeeze=False)[0], results.items(), strict=True):
        for name, curve in result["curves"].items():
            totals, values, (colour, line) = list(map(int, curve)), np.array(list(curve.values())), styles[name]
            axes.plot(totals, values.mean(axis=1), line, color=colour, markersize=4, label=name)
            axes.fill_between(totals, values.min(axis=1), values.max(axis=1), color=colour, alpha=0.15, linewidth=0)
        axes.set(title=title, xscale="log", xlabel="labelled images", ylabel="test accuracy (%)")
        ticks = [step * 10**power for power in range(1, 6) for step in (1, 2, 5)]
        ticks = [tick for tick in ticks if min(totals) <= tick <= max(totals)]
        axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
        axes.minorticks_off()
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("inputs", nargs="+", help="RUN TRAIN TEST, or with --plot TITLE=RESULT.json ...")
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--precision", default="fp32", help="of the networks: fp32 or bf16")
    parser.add_argument("--save", type=Path, help="a JSON file for the accuracies")
    parser.add_argument("--plot", type=Path, help="a picture to draw from saved accuracies")
    args = parser.parse_args()
    if args.plot:
        named = (each.split("=", 1) for each in args.inputs)
        plot({title: json.loads(Path(path).read_text()) for title, path in named}, args.plot)
        return
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore", ConvergenceWarning)
    with tempfile.TemporaryDirectory() as scratch:
        show(result := measure(*args.inputs, args.draws, args.precision, Path(scratch)))
    if args.save:
        args.save.write_text(json.dumps(result))


if __name__ == "__main__":
    main()
