"""Play the labeller, and check what a classifier says of itself: intervals, promises, probabilities and suspects.

    pip install -e '.[comparison]'
    python -m tools.comparisons.trust runs/a eurosat/train eurosat/test --frozen dinov2.npz

Three sets are made of the source: all its classes; every fifth class, as one, against the rest; and the fourth class,
thinned to 1%, against the rest. That small class is the one to be recalled.

A classifier learns from three rounds of `suggest`, 100 labels in all, and from three examples of the small class if the
first round has fewer. The test images, weighted to the set's shares, then stand for all images to come. Each fair
sample is drawn from them with replacement, so the truth is known exactly.

cleanlab ranks the labels by out-of-fold logistic regression on the frozen features. It gets the best of its scalings,
penalties and rankings, judged by the planted labels themselves.
"""

import argparse
import logging
import tempfile
import warnings
from collections import defaultdict
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline

import dist_la
from dist_la.classifiers.recall import images_needed
from dist_la.classifiers.scores import score
from dist_la.disk.tables import write_table
from dist_la.jobs.classifier.recalibrate import calibrated
from dist_la.stored.calibration import Promise
from dist_la.stored.classifier import StoredClassifier
from dist_la.stored.examples import LabelledImages, NewPart
from tools.comparisons.labelling import SCALINGS, keys_in, peer_features

ROUNDS, SAMPLE, RECALL, CONFIDENCE, CHECKED, PLANTED, SOUGHT = (30, 35, 35), 200, 0.9, 0.95, 2000, 100, 30


@dataclass
class Set:
    name: str
    names: dict[str, str]  # for each class of the source
    small: str
    share: float | None = None  # of the small class, if it is thinned

    def labels(self, features):
        return np.array([self.names[name] for name in features.class_names()])

    def rows(self, features, random):
        """A random order of the images that the set has."""
        order = random.permutation(len(features))
        if self.share is None:
            return order
        is_small = self.labels(features)[order] == self.small
        is_kept = ~is_small | (is_small.cumsum() <= (~is_small).sum() * self.share / (1 - self.share))
        return random.permutation(order[is_kept])  # or the small class would lie at the front

    def weights(self, features):
        is_small = self.labels(features) == self.small
        share = self.share or is_small.mean()
        return np.where(is_small, share / is_small.sum(), (1 - share) / (~is_small).sum())


def against_rest(name, classes, small, share=None):
    return Set(name, {each: "small" if each in small else "rest" for each in classes}, "small", share)


class Labeller:
    def __init__(self, encoder, source, scratch, **embedding):
        self.encoder, self.source, self.embedding = encoder, source, embedding
        self.folders = (scratch / str(number) / "out" for number in count())  # apart, so no round sees another
        self.train = self.embed(source)

    def embed(self, data):
        return dist_la.embed(self.encoder, data=data, out=next(self.folders), **self.embedding)

    def listed(self, rows, labels, images=None):
        path = next(self.folders).with_suffix(".csv")
        write_table(path, ["key", "label"], [*zip(map(self.train.key, rows), labels, strict=True)])
        return f"{path}::{images or self.train}"

    def suggested(self, asked, data, **settings):
        found = dist_la.suggest(asked, data=data, out=next(self.folders), **settings)
        return np.array([self.train.keys.index(row["key"]) for row in found])

    def fit(self, rows, labels, images=None):
        data = self.listed(rows, labels, images)
        return dist_la.Classifier.fit(self.encoder, data=data, out=next(self.folders), folds=0)

    def play(self, chosen, seed):
        """A classifier from suggested labels, and one from as many random ones. Each hides a fifth of the images."""
        labels, rows = chosen.labels(self.train), chosen.rows(self.train, np.random.default_rng(seed))
        rows = rows[: len(rows) * 4 // 5]
        pool = self.embed(self.listed(rows, [""] * len(rows), self.source))

        def fit(first):
            lacking = max(0, 3 - (labels[first] == chosen.small).sum())
            first = np.append(first, np.setdiff1d(rows[labels[rows] == chosen.small], first)[:lacking])
            return self.fit(first, labels[first], pool)

        sorter = fit(self.suggested(self.encoder, pool, count=ROUNDS[0], seed=seed))
        for size in ROUNDS[1:]:
            picks = self.suggested(sorter, pool, count=size, seed=seed)
            sorter.add(data=self.listed(picks, labels[picks], pool), folds=0)
        return sorter, fit(rows[: sum(ROUNDS)])


def check_claims(chosen, sorter, test, num_draws):
    """Draw fair samples, and hold what is said of each against the truth."""
    classifier, labels, weights = StoredClassifier.open(sorter.folder), chosen.labels(test), chosen.weights(test)
    classes, x, is_small = np.array(classifier.classes), classifier.prepared(test.vectors), labels == chosen.small
    columns = test.digests, test.digests, np.array(test.keys, object), labels, test.origins, test.groups
    population, x = LabelledImages(*columns, np.ones_like(test.ids), test.ids, (NewPart(x, test.sketches),)), x.read()

    def gap(judge):
        probabilities = judge.probabilities(x)
        return 100 * weights @ (probabilities.max(1) - (classes[probabilities.argmax(1)] == labels))

    predicted = classes[classifier.probabilities(x).argmax(1)]
    recalls = {name: 100 * (predicted[labels == name] == name).mean() for name in np.unique(labels)}
    accuracy, found = 100 * weights @ (predicted == labels), defaultdict(list)
    size_to_promise = round(1.5 * images_needed(RECALL, CONFIDENCE) / weights[is_small].sum())
    for draw in range(num_draws):
        rows = np.random.default_rng(draw).choice(len(labels), max(SAMPLE, size_to_promise), p=weights)
        scores = score(labels[rows[:SAMPLE]], predicted[rows[:SAMPLE]])
        balanced = np.mean([recalls[row["label"]] for row in scores["classes"]])
        intervals = {"accuracy": (scores["interval"], accuracy), "balanced": (scores["balanced_interval"], balanced)}
        for row in scores["classes"]:
            intervals |= {"recall": (row["interval"], recalls[chosen.small])} if row["label"] == chosen.small else {}
        for name, ((low, high), truth) in intervals.items():
            found[name].append(low <= truth <= high)
        known = np.isin(labels[rows], classes)
        found["gap"].append(abs(gap(calibrated(classifier, population.select(rows[known][:SAMPLE]), []))))
        if is_small[rows].sum() >= images_needed(RECALL, CONFIDENCE):  # or else `calibrate` refuses
            promised = calibrated(
                classifier, population.select(rows[known]), [Promise(chosen.small, RECALL, CONFIDENCE)]
            )
            probabilities, _, doubt = promised.judge_prepared(x)
            is_shown = (classes[probabilities.argmax(1)] == chosen.small) | (doubt == f"may be {chosen.small}")
            found["kept"].append(is_shown[is_small].mean() >= RECALL)
            found["workload"].append(100 * weights @ is_shown)
    times = {name: f"{sum(found[name])} of {len(found[name])}" for name in ("accuracy", "balanced", "recall", "kept")}
    print(f"  accuracy {accuracy:.1f}%. From {SAMPLE} images, the interval held", end=" ")
    print("that in {accuracy} draws, the balanced accuracy in {balanced}, the recall in {recall}".format(**times))
    print(f"  probability less accuracy: {gap(classifier):+.1f} points; calibrated on {SAMPLE} images, off by", end=" ")
    print(f"{np.mean(found['gap']):.1f} on average, and by under 3 in {(np.array(found['gap']) < 3).sum()} draws")
    print(f"  a recall of {RECALL:.0%}, promised from {size_to_promise} images, was kept in {times['kept']}", end=", ")
    print(f"with {np.mean(found['workload']):.1f}% of the images to look at")


def check_rounds(chosen, pairs, test):
    labels, weights = chosen.labels(test), chosen.weights(test)
    for name, sorters in zip(("suggested", "random"), zip(*pairs, strict=True), strict=True):
        found = [sorter.predict_details(data=test) for sorter in sorters]
        right = np.array([each.classes[:, 0] == labels for each in found])
        is_marked = np.array([each.doubt == f"may be {chosen.small}" for each in found])
        recalls, shown = (100 * each[:, labels == chosen.small].mean(1) for each in (right, right | is_marked))
        print(f"  {name} labels: small class's recall {recalls.mean():.1f} ± {recalls.std():.1f},", end=" ")
        print(f"or {shown.mean():.1f} with the images marked `may be`; accuracy {100 * right.mean(0) @ weights:.1f}")


def cleanlab_rankings(vectors, labels, options):
    from cleanlab.filter import find_label_issues
    from cleanlab.rank import get_label_quality_scores

    codes = np.unique(labels, return_inverse=True)[1]
    for scaling, penalty in options:
        model = make_pipeline(*SCALINGS[scaling](), LogisticRegression(C=penalty, max_iter=200))
        probabilities = cross_val_predict(model, vectors, codes, method="predict_proba")
        is_issue = find_label_issues(codes, probabilities, n_jobs=1)
        for method in ("self_confidence", "normalized_margin"):
            quality = get_label_quality_scores(codes, probabilities, method=method)
            yield (scaling, penalty), np.argsort(quality)
            yield (scaling, penalty), np.lexsort((quality, ~is_issue))


def check_mistakes(chosen, labeller, frozen, repeats):
    options, ours, theirs = [(scaling, penalty) for scaling in SCALINGS for penalty in (1, 10, 100)], [], []
    for random in map(np.random.default_rng, range(repeats)):
        rows = chosen.rows(labeller.train, random)[:CHECKED]
        classes, codes = np.unique(chosen.labels(labeller.train)[rows], return_inverse=True)
        planted = random.choice(len(rows), PLANTED, replace=False)
        codes[planted] += random.integers(1, len(classes), PLANTED)
        labels = classes[codes % len(classes)]
        sorter, data = labeller.fit(rows, labels), labeller.listed(rows, labels)
        ours.append(np.isin(labeller.suggested(sorter, data, purpose="mistakes", count=PLANTED), rows[planted]).sum())
        rankings = cleanlab_rankings(frozen[rows], labels, options)
        hits, best = max((np.isin(order[:PLANTED], planted).sum(), option) for option, order in rankings)
        theirs, options = [*theirs, hits], [best]  # which the further plantings keep
    print(f"  of {PLANTED} wrong labels among {len(rows)}, the first {PLANTED} held", *ours, "; cleanlab's", *theirs)


def check_finding(labeller):
    """Each class in turn is thinned to 1%, and sought from three other examples of it."""
    train, gains = labeller.train, {}
    for seed, name in enumerate(train.classes[:10]):
        chosen, random = against_rest("", train.classes, [name], 0.01), np.random.default_rng(seed)
        rows, is_small = chosen.rows(train, random), train.class_names() == name
        sorter = labeller.fit(random.choice(np.setdiff1d(np.flatnonzero(is_small), rows), 3, replace=False), [name] * 3)
        data = labeller.listed(rows, [""] * len(rows))
        found = labeller.suggested(sorter, data, purpose="find", label=name, count=SOUGHT)
        gains[name] = is_small[found].mean() / is_small[rows].mean()
    print(f"find: among {SOUGHT} images, {np.mean([*gains.values()]):.0f} times as many as among random ones")
    print("  " + ", ".join(f"{name} {gain:.0f}" for name, gain in gains.items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("encoder", "train", "test"):
        parser.add_argument(name)
    parser.add_argument(
        "--frozen", type=Path, help="cleanlab gets DINOv2's features, kept in this file, and not ENCODER's"
    )
    parser.add_argument("--draws", type=int, default=100, help="of fair samples")
    parser.add_argument("--repeats", type=int, default=3, help="of the labelling, and of the planting")
    parser.add_argument("--size", type=int, help="of the images, if not the encoder's own")
    parser.add_argument("--precision", default="auto")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        image = {"framing": "whole", "size": args.size}
        labeller = Labeller(args.encoder, args.train, Path(scratch), image=image, precision=args.precision)
        test, classes, frozen = labeller.embed(args.test), labeller.train.classes, labeller.train.vectors
        if args.frozen:
            row_of = {key: row for row, key in enumerate(keys_in(Path(args.train)))}
            frozen = peer_features(Path(args.train), args.frozen, bf16=True)[
                [row_of[key] for key in labeller.train.keys]
            ]
        for chosen in (
            Set("balanced", dict(zip(classes, classes, strict=True)), classes[3]),
            against_rest("unequal", classes, classes[3::5]),
            against_rest("1%", classes, classes[3:4], 0.01),
        ):
            print(chosen.name, flush=True)
            pairs = [labeller.play(chosen, seed) for seed in range(args.repeats)]
            check_rounds(chosen, pairs, test)
            check_claims(chosen, pairs[0][0], test, args.draws)
            check_mistakes(chosen, labeller, frozen, args.repeats)
        check_finding(labeller)


if __name__ == "__main__":
    main()
