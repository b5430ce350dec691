"""`dist-la classifier eval`: how good a classifier is on labelled images that it has not learned from."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from dist_la.classifiers.scores import accuracy_in_words, accuracy_of, as_table, no_forecast, score
from dist_la.config.classifier import ClassifierEvalSettings
from dist_la.config.locations import split_list
from dist_la.data.labels.class_names import counted, some
from dist_la.disk import files, outputs
from dist_la.disk.tables import check_table, write_table
from dist_la.errors import UsageError
from dist_la.jobs.classifier.held_out import HeldOut, is_drawn, left_out_in_words, open_labelled
from dist_la.jobs.classifier.inputs import extractor_for
from dist_la.jobs.classifier.outcomes import Outcomes, promise_in_words
from dist_la.measures.groups import is_fixed_camera
from dist_la.pages.page import inline
from dist_la.runtime.context import Context
from dist_la.runtime.watchdog import enter_phase
from dist_la.stored.classifier import EVALUATION, MISTAKES, StoredClassifier
from dist_la.stored.examples import LabelledImages
from dist_la.stored.given_data import Data
from dist_la.stored.image_groups import pictures_of

log = logging.getLogger(__name__)

_COMMAND = "classifier eval"
_COLUMNS = ("key", "label", "predicted", "probability", "doubt")
_MOST_SHOWN, _SIDE = 60, 320


class Evaluation(dict[str, Any]):
    """The result of `classifier eval`: the figures of `classifiers.scores.score`, and the following.

    mean_probability: the mean probability of the predicted class, in percent. It is near `top1` if it is calibrated.
    undoubted: `top1`, `interval` and `tested` of the images that `predict` would not mark as doubtful.
    related: None, unless some images share a group with an example. Then it has their `count`, and the accuracy
        `with` and `without` them. All other figures belong to the lower of the two, unless that lacks a class under
        a fixed camera.
    workload: for up to 30 classes, pairs of a share of the images to look at and the recall that it gives, in percent.
    promises: the guaranteed recalls, each with the share of the images to be `looked_at` and the recall `kept`.
    mistakes: the 60 most confident mistakes. The CSV file `mistakes_file` lists all `num_mistakes` of them.
    unknown_classes: the classes of the images that the classifier lacks. Their images count as mistakes.
    untested: the classifier's classes that have no image here.
    left_out: how many images were left out for each reason: `examples`, `tuned`, `unreadable` and `suggested`.
    suggested: how many of the tested images were chosen for learning. If any were, the figures do not hold.
    warnings: sentences on what limits the figures.
    """

    def describe(self) -> str:
        columns = {"precision": _precision_in_words, "to find 90%, look at": self._workload_in_words}
        lines = [as_table(self, "recall", columns)]
        if not self["suggested"]:
            balanced = accuracy_in_words({"top1": self["mean_per_class"], "interval": self["balanced_interval"]})
            lines.append(f"Accuracy is {accuracy_in_words(self)}, and balanced accuracy is {balanced}.")
            lines.append(f"The predicted class has a probability of {self['mean_probability']:.1f}% on average.")
            if (undoubted := self["undoubted"])["tested"]:
                part, rest = 1 - undoubted["tested"] / self["tested"], accuracy_in_words(undoubted)
                lines.append(f"`predict` doubts {part:.0%} of the images. On the rest it scores {rest}.")
            lines += map(promise_in_words, self["promises"])
        if self["mistakes_file"]:
            lines.append(f"{self['mistakes_file']} lists its {counted(self['num_mistakes'], 'mistake')}.")
        return "\n".join([*lines, *left_out_in_words(self["left_out"]), *self["warnings"]])

    def _workload_in_words(self, row: dict[str, Any]) -> str:
        curve = self["workload"].get(row["label"], [])
        return next((f"{looked_at:.1f}% of all" for looked_at, recall in curve if recall >= 90), "")


def check(settings: ClassifierEvalSettings, context: Context) -> Data:
    StoredClassifier.require(settings.folder)
    outputs.check(settings.folder / EVALUATION, _COMMAND)
    check_table(_mistakes_file(settings), _COMMAND, filter(None, split_list(settings.data.source)))
    return open_labelled(settings, context.world)


def run(settings: ClassifierEvalSettings, context: Context) -> Evaluation:
    data, folder = check(settings, context), settings.folder
    classifier = StoredClassifier.open(folder, context.world.device)
    extractor = extractor_for(classifier, settings, context.world, data, bool(classifier.promises))
    test = HeldOut.of(classifier, extractor, data, settings)
    enter_phase("classifying", unbounded=True)
    images, found, related = lower_outcomes(classifier, test, settings.min_probability)
    wrong = np.flatnonzero(~found.is_right)
    wrong = wrong[np.argsort(-found.probability[wrong], kind="stable")]
    columns = images.keys, found.labels, found.predicted, found.probability.round(4), found.doubt
    mistakes = [*zip(*(column[wrong].tolist() for column in columns), strict=True)]
    result = _figures(classifier, test, found, related)
    result["mistakes"] = [dict(zip(_COLUMNS, row, strict=True)) for row in mistakes[:_MOST_SHOWN]]
    result |= {"num_mistakes": len(wrong), "mistakes_file": None}
    ids = test.found.ids[images.rows[wrong[:_MOST_SHOWN]]].tolist()
    pictures = inline(pictures_of(extractor, data), ids, _SIDE) if ids else {}
    try:
        write_table(_mistakes_file(settings), _COLUMNS, mistakes, _COMMAND)
        result["mistakes_file"] = str(_mistakes_file(settings))
        with outputs.writing(folder / EVALUATION, _COMMAND) as path:
            files.write_json(path, result | {"pictures": [*map(pictures.get, ids)]})
    except UsageError as error:  # the folder may be a colleague's, and the figures are still worth having
        log.warning("the result is not stored: %s", error)
    return result


def lower_outcomes(
    classifier: StoredClassifier, test: HeldOut, min_probability: float
) -> tuple[LabelledImages, Outcomes, dict[str, Any] | None]:
    """The images to report on, their outcomes, and the `related` field of an `Evaluation`.

    Images that share a group with an example may be leakage, and so too easy. But they may also be typical of future
    images, as with a fixed camera. There is no way to tell, so they are counted only if they lower the accuracy, or if
    they are a fixed camera's shots of a whole class. The rest are then the odd shots, which say nothing of that class.
    """
    images, groups, is_related = test.images, test.groups, test.is_related
    found = Outcomes.of(classifier, images, groups, min_probability)
    if not is_related.any():
        return images, found, None
    with_them = accuracy_of(found.is_right, groups)
    without = accuracy_of(found.is_right[~is_related], groups[~is_related])
    loses_class = not np.isin(images.labels, images.labels[~is_related]).all()
    are_needed = loses_class and is_fixed_camera(groups, images.digests, images.groups)
    if without["tested"] and without["top1"] <= with_them["top1"] and not are_needed:
        images = images.select(~is_related)
        found = Outcomes.of(classifier, images, groups[~is_related], min_probability)
    return images, found, {"count": int(is_related.sum()), "with": with_them, "without": without}


def _related_in_words(related: dict[str, Any], num_tested: int) -> str:
    which = "an image that the classifier has learned from, or share a group with one"
    if not related["without"]["tested"]:
        return (
            f"All the images look like {which}, so the figures may not hold for images that differ more. If they are "
            'separate shots from a fixed camera, data.group_pattern="(.*)" lets the intervals count each of them.'
        )
    return (
        f"{related['count']:,} of the images look like {which}. Accuracy is {accuracy_in_words(related['with'])} with "
        f"them and {accuracy_in_words(related['without'])} without them. The other figures "
        + ("include them." if num_tested == related["with"]["tested"] else "leave them out.")
    )


def _figures(
    classifier: StoredClassifier, test: HeldOut, found: Outcomes, related: dict[str, Any] | None
) -> Evaluation:
    present, known, is_sure = set(found.labels.tolist()), set(classifier.classes), found.doubt == ""
    unknown, untested = sorted(present - known), sorted(known - present)
    promises = [found.of_promise(promise) for promise in classifier.promises]
    warnings = [
        *test.warnings,
        *([no_forecast({"suggested": True})] if test.suggested else found.false_probabilities()),
    ]
    if related and not test.suggested:
        warnings.insert(0, _related_in_words(related, len(found.labels)))
    if (classifier.cross_validation or {}).get("hidden_groups") and not related and not is_drawn(test.images):
        warnings.append(
            "The classifier's examples fall into groups that nobody has named, such as views of one patient. "
            "These figures hold for new groups only if no test image comes from one of those."
        )
    if unknown:
        warnings.append(f"The classifier lacks {some(unknown)}, whose images count as mistakes.")
    if untested:
        warnings.append(f"No image tests {some(untested)}.")
    for each in () if test.suggested else promises:
        if each["kept"]["tested"] and each["kept"]["interval"][1] < 100 * each["recall"]:
            warnings.append(f"The guaranteed recall of {each['label']} is not met. Calibrate on images like these.")
    return Evaluation(
        score(found.labels, found.predicted, groups=found.groups),
        mean_probability=100 * float(found.probability.mean()),
        undoubted=accuracy_of(found.is_right[is_sure], found.groups[is_sure]),
        related=related,
        workload=found.workloads(),
        promises=promises,
        unknown_classes=unknown,
        untested=untested,
        left_out=test.left_out,
        suggested=test.suggested,
        warnings=warnings,
        source=test.found.source,
        classifier=classifier.fingerprint,
    )


def _mistakes_file(settings: ClassifierEvalSettings) -> Path:
    return settings.out or settings.folder / MISTAKES


def _precision_in_words(row: dict[str, Any]) -> str:
    figures = {"top1": row.get("precision"), "interval": row.get("precision_interval")}
    return "" if figures["top1"] is None else accuracy_in_words(figures)
