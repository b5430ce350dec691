"""`dist-la classifier eval`: how good a classifier is on labelled images that it has not learned from."""

import logging
from typing import Any

import numpy as np

from dist_la.classifiers.scores import accuracy_figures, accuracy_in_words, as_table, score
from dist_la.config.classifier import TestSettings
from dist_la.data.labels.class_names import some
from dist_la.data.labels.matching import require_classes, require_same_naming
from dist_la.errors import UsageError
from dist_la.jobs.classifier.inputs import DistinctImages, extractor_for
from dist_la.jobs.classifier.learning import counted
from dist_la.jobs.classifier.predict import Predictions
from dist_la.runtime.context import Context
from dist_la.storage import files, outputs
from dist_la.stored.classifier import EVALUATION, StoredClassifier
from dist_la.stored.given_data import Data, open_data

log = logging.getLogger(__name__)

_COMMAND = "classifier eval"


class Evaluation(dict[str, Any]):
    """What evaluation.json holds: the figures of `classifiers.scores.score`, and these.

    mean_probability: of the likeliest class, in percent. It is near `top1` if the probabilities are honest.
    undoubted: `top1`, `interval` and `tested` of the images that `predict` would not mark.
    unknown_classes: those of the images that the classifier lacks. Their images count as mistakes.
    left_out: how many images were `examples` of the classifier, `copies` of another, `contradicted` or `unreadable`.
    """

    def describe(self) -> str:
        lines = [as_table(self, "accuracy"), f"The likeliest class has {self['mean_probability']:.1f}% on average."]
        if (undoubted := self["undoubted"])["tested"]:
            part, rest = 1 - undoubted["tested"] / self["tested"], accuracy_in_words(undoubted)
            lines.append(f"`predict` doubts {part:.0%} of the images. On the rest it scores {rest}.")
        if self["unknown_classes"]:
            lines.append(f"The classifier lacks {some(self['unknown_classes'])}, whose images count as mistakes.")
        reasons = {
            "examples": "that the classifier has learned from",
            "copies": "that repeat another",
            "contradicted": "whose copies have other labels",
            "unreadable": "that cannot be read",
        }
        lines += [f"Left out {counted(n, 'image')} {reasons[why]}." for why, n in self["left_out"].items() if n]
        return "\n".join(lines)


def check(settings: TestSettings, context: Context) -> Data:
    StoredClassifier.require(settings.folder)
    outputs.check(settings.folder / EVALUATION, _COMMAND)
    data = open_data(settings.data.source, context.world, settings.data)
    require_classes(data)
    return data


def run(settings: TestSettings, context: Context) -> Evaluation:
    data, folder = check(settings, context), settings.folder
    classifier = StoredClassifier.open(folder, context.world.device)
    if not settings.data.trust_labels:
        require_same_naming(data, classifier.classes, str(folder))
    if set(data.classes).isdisjoint(classifier.classes):
        raise UsageError(f"{data.source} has the classes {some(data.classes)}, and {folder} {some(classifier.classes)}")
    classifier.warn_of_unlisted()
    extractor = extractor_for(classifier, settings, context.world)
    found = classifier.features_of(extractor, data, labelled_only=True)
    given = DistinctImages.of(extractor, data, found, classifier)
    known, repeated = np.isin(given.images.groups, given.example_groups), np.ones(len(given.positions), bool)
    repeated[np.unique(given.images.groups, return_index=True)[1]] = False
    if known.all():
        raise UsageError(
            f"{folder} has learned from every labelled image of {data.source}, so they cannot test it. "
            "Use other images, or the cross-validated accuracy that `fit` and `add` print"
        )
    test = given.images.select(~known & ~repeated)
    vectors, ids = found.vectors[test.x.rows], np.arange(len(test.x))
    predictions = Predictions.of(classifier, test.keys.tolist(), vectors, ids, 1, settings.min_probability)
    predicted, undoubted = predictions.classes[:, 0].astype(str), predictions.doubt == ""
    result = Evaluation(
        score(test.labels, predicted),
        mean_probability=100 * float(predictions.probabilities.mean()),
        undoubted=accuracy_figures(int((predicted == test.labels)[undoubted].sum()), int(undoubted.sum())),
        unknown_classes=sorted(set(test.labels.tolist()) - set(classifier.classes)),
        left_out={
            "examples": int(known.sum()),
            "copies": given.copies + int((repeated & ~known).sum()),
            "contradicted": given.contradicted,
            "unreadable": len(found.unreadable),
        },
        source=found.source,
        classifier=classifier.fingerprint,
    )
    try:
        with outputs.writing(folder / EVALUATION, _COMMAND) as path:
            files.write_json(path, result)
    except UsageError as error:  # the folder may be a colleague's, and the figures are still worth having
        log.warning("the result is not stored: %s", error)
    return result
