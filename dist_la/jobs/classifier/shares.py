"""How common each class is. Class means give only likelihoods, and a probability needs the classes' shares too.

A share is kept as a number of images: a class's examples, and as many unlabelled ones as it is estimated to have.
A class without one, such as one that was added by itself or from a few examples, counts as an average class.
"""

import copy
from collections import Counter

import numpy as np

from dist_la.classifiers.estimators import MeanClassifier
from dist_la.data.labels.class_names import some
from dist_la.jobs.classifier.inputs import UnlabelledSample
from dist_la.stored.classifier import StoredClassifier

FEW_EXAMPLES = 10
EM_STEPS = 50
RARE = 1 / 20  # of the largest share. A class of few examples is then seldom predicted.
HALF_TRUSTED = 6  # with this many examples a class, the estimate and the labels count alike


def shares_from_labels(old: StoredClassifier, labels: np.ndarray) -> dict[str, float]:
    """The shares once the examples of the `old` classifier have been replaced by some with these `labels` [N]."""
    before, after = Counter(old.examples.labels.tolist()), Counter(labels.tolist())
    if not old.classes:
        return dict(after)
    known = old.estimator.shares or {}
    shares = {name: max(known[name] + (after[name] - before[name]), 1) for name in known if after[name]}
    grown = set(after - before)
    if len(grown) > 1 and grown.intersection(old.classes):  # a mixed sample, which shows how common its classes are
        images_per_example = sum(shares.values()) / sum(after[name] for name in shares) if shares else 1
        for name in sorted(grown - set(shares)):
            if after[name] > FEW_EXAMPLES:
                shares[name] = after[name] * images_per_example
    return shares


def remarks_on_rare_classes(estimator: MeanClassifier) -> list[str]:
    """Counts cannot tell a rare class from one with few labels, and a larger share would be false of a rare one."""
    shares, counts = estimator.shares or {}, dict(zip(estimator.classes_.tolist(), estimator.counts_, strict=True))
    least = RARE * max(shares.values(), default=0)
    rare = [name for name, share in shares.items() if share < least and counts[name] <= FEW_EXAMPLES]
    remark = (
        f"The classifier takes {some(rare)} for rare, and will seldom predict that. If only the labels are few, "
        "`remove` such a class and `add` it by itself. `classifier calibrate` sets all shares from a random sample."
    )
    return [remark] if rare else []


def shares_from_unlabelled(estimator: MeanClassifier, sample: UnlabelledSample) -> dict[str, float]:
    """The fitted `estimator`'s shares, estimated anew by expectation-maximisation (Saerens et al., 2002).

    Each step divides the unlabelled images among the classes by their probabilities under the shares so far.
    """
    classes, counts = estimator.classes_.tolist(), estimator.counts_
    likelihoods = copy.copy(estimator).set_params(shares=dict.fromkeys(classes, 1)).predict_proba(sample.x)
    likelihoods = likelihoods[estimator.nearest_mean_distance(sample.x) <= estimator.reach_]  # of no unknown class
    shares = counts.astype(float)
    for _ in range(EM_STEPS):
        shares = counts + sample.weight * shares * (likelihoods.T @ (1 / (likelihoods @ shares)))
    # Means of a few examples give poor probabilities, on which EM starves whole classes. So stay near the labels then.
    trust = counts.mean() ** 2 / (counts.mean() ** 2 + HALF_TRUSTED**2)
    blend = counts * (shares / counts) ** trust
    estimated = dict(zip(classes, (blend * shares.sum() / blend.sum()).tolist(), strict=True))
    return {name: estimated[name] for name in estimator.shares or {}}
