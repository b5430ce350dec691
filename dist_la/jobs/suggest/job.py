"""`dist-la suggest`: choose the images that are most worth labelling, and write a page to label them on."""

import logging
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from dist_la.classifiers.preparation import PreparedRows
from dist_la.config import flatten
from dist_la.config.data import ReadingSettings
from dist_la.config.explore import SuggestSettings
from dist_la.config.locations import LIST_ROOT, redact
from dist_la.data.digests import NO_DIGEST
from dist_la.data.labels.class_names import UNLABELLED, number_classes
from dist_la.data.labels.lists import ABSENT, read_list
from dist_la.data.sources.resolve import list_and_images
from dist_la.encoders.loading import absolute_name
from dist_la.errors import UsageError
from dist_la.features.of_images import Features
from dist_la.jobs.suggest.picking import Doubts, Reason, pick
from dist_la.measures.copies import Evidence, chains
from dist_la.pages import label_page
from dist_la.pages.label_page import LABELS, PAGE
from dist_la.runtime.context import Context
from dist_la.runtime.randomness import sample
from dist_la.runtime.watchdog import enter_phase
from dist_la.storage import outputs
from dist_la.stored.classifier import PreparationSteps, StoredClassifier
from dist_la.stored.feature_folder import StoredFeatures
from dist_la.stored.feature_space import FeatureSpace
from dist_la.stored.given_data import Data, open_data
from dist_la.stored.pictures import evidence_about, pictures_of

log = logging.getLogger(__name__)

_MOST_COVERING, _JUDGED_AT_ONCE = 20_000, 4096
_UNLISTABLE = re.compile(r"^\s|\s$|[\\\r\n\ud800-\udfff]")  # what would not come back from a list as it went in


class Suggestions(list[dict[str, Any]]):
    """For each image its `key`, the `reason`, and any classifier's `guess` with its `probability`."""

    def __init__(self, rows: list[dict[str, Any]], folder: Path, command: str) -> None:
        super().__init__(rows)
        self.labels, self.page, self._command = folder / LABELS, folder / PAGE, command

    def describe(self) -> str:
        return (
            f"Suggested {len(self):,} images. Label them in a browser, on {self.page}\n"
            f"Put the file that it saves in the place of {self.labels}, and then run:\n  {self._command}"
        )


@dataclass
class _Seen:
    """What the user has dealt with already."""

    keys: set[str] = field(default_factory=set)
    classes: list[str] = field(default_factory=list)


def check(settings: SuggestSettings, context: Context) -> tuple[FeatureSpace, Data, _Seen]:
    try:
        outputs.require_free(settings.out, [LABELS, PAGE], "suggest")
    except UsageError as error:
        raise UsageError(f"{error}. Each round has a folder of its own, so that no typed label is lost") from None
    data = open_data(settings.data.source, context.world, settings.data)
    if settings.pictures and not isinstance(data, StoredFeatures):
        raise UsageError("`pictures` is for a `data` that is the folder of `embed`. Leave it out")
    return FeatureSpace.open(settings, settings.data, [data], context.world), data, _seen(settings, data)


def run(settings: SuggestSettings, context: Context) -> Suggestions:
    space, data, seen = check(settings, context)
    features, classifier = space.features(data), space.classifier
    pictures = pictures_of(space.extractor, data, settings.pictures)
    if pictures.index is None:
        log.warning("the page will have no pictures. Say where the images lie: pictures=FOLDER")
    enter_phase("choosing images", unbounded=True)
    is_seen = np.array([key in seen.keys for key in features.keys])

    def evidence(rows: np.ndarray) -> Evidence:
        return evidence_about(data, pictures, features.ids[rows])

    picks = _choose(features, evidence, is_seen, space, settings)
    rows = np.array([row for row, _ in picks])
    found: list[dict[str, Any]] = [
        {"key": features.key(row), "reason": why, "guess": None, "probability": None} for row, why in picks
    ]
    if classifier:
        for each, probabilities in zip(found, classifier.judge(features.vectors[rows]).probabilities, strict=True):
            each["guess"] = classifier.classes[probabilities.argmax()]
            each["probability"] = round(float(probabilities.max()), 3)
    _, classes = number_classes([*seen.classes, *(classifier.classes if classifier else ())])
    command = _next_command(settings, space)
    label_page.write(settings.out, found, rows, features, pictures.take(features.ids), classes, command)
    return Suggestions(found, settings.out, command)


def _seen(settings: SuggestSettings, data: Data) -> _Seen:
    """The images that `data` labels or `exclude` names, and the classes that they have."""
    seen, labelled = _Seen(), data.labels != UNLABELLED
    keys = data.keys if isinstance(data, StoredFeatures) else data.keys()
    is_list = bool(list_and_images(settings.data.source)[0])
    if is_list and data.label_problem and not settings.ignore_labels:
        raise UsageError(f"the labels of {data.source} cannot be used: {data.label_problem}")
    if settings.ignore_labels is None and labelled.all() and not is_list:
        log.info("every image of %s has a label or a folder, so those are ignored", data.source)
    elif labelled.any() and not settings.ignore_labels:
        log.info("%d images of %s have a label, and are left out", labelled.sum(), data.source)
        seen = _Seen(set(compress(keys, labelled)), list(data.classes))
    for path in settings.exclude:
        file = path / LABELS if path.is_dir() else path  # our own lists need no choice of columns
        list_file = read_list(str(file), ReadingSettings() if file.name == LABELS else settings.data)
        listed, ids = list_file.find_in(keys, data.source)
        seen.keys.update(keys[id] for id in ids[ids != ABSENT].tolist())
        seen.classes += filter(None, listed.labels.values())
    return seen


def _choose(
    features: Features,
    evidence: Callable[[np.ndarray], Evidence],
    is_seen: np.ndarray,
    space: FeatureSpace,
    settings: SuggestSettings,
) -> list[tuple[int, Reason]]:
    classifier, doubts = space.classifier, None
    candidates = _candidates(features, is_seen, classifier)
    known = [evidence(sample(np.flatnonzero(is_seen), _MOST_COVERING))]
    if classifier:
        classifier.warn_of_unlisted()
        preparation = classifier.preparation
    else:  # as the classifier will that is fitted to these labels
        steps = PreparationSteps.chosen_for(space.encoder, space.layer, features.vectors, bool(settings.layer))
        preparation = steps.module(space.encoder)
    prepared = PreparedRows(features.vectors, preparation, space.extractor.world.device)
    covering = [prepared[sample(np.flatnonzero(is_seen), _MOST_COVERING)]]
    if classifier:
        if len(examples := classifier.examples):
            covering.append(examples.x[sample(np.arange(len(examples)), _MOST_COVERING)].read())
            known.append(examples.evidence())
        if len(candidates):
            parts = np.array_split(candidates, 1 + len(candidates) // _JUDGED_AT_ONCE)
            columns = zip(*(_doubts(classifier, features.vectors[rows]) for rows in parts), strict=True)
            doubts = Doubts(*map(np.concatenate, columns))
    while len(candidates):  # only the picks are examined for near copies, which spares reading every image
        picks = pick(prepared.__getitem__, candidates, np.concatenate(covering), settings.count, doubts, settings.seed)
        rows = np.array([row for row, _ in picks])
        *of_known, own = chains(*known, evidence(rows))
        first = np.unique(own, return_index=True)[1]
        if not len(repeats := np.delete(rows, first[~np.isin(own[first], np.concatenate(of_known))])):
            if len(picks) < settings.count:
                log.warning("only %d images of %s are left to label", len(picks), features.source)
            return picks
        left = ~np.isin(candidates, repeats)
        candidates, doubts = candidates[left], doubts and Doubts(doubts.margins[left], doubts.distances[left])
    raise UsageError(f"every image of {features.source} is labelled or excluded already")


def _candidates(features: Features, is_seen: np.ndarray, classifier: StoredClassifier | None) -> np.ndarray:
    """The rows that may be suggested: one of each file's copies, and no copy of an image that has been seen."""
    contents, allowed = features.digests, np.array([not _UNLISTABLE.search(key) for key in features.keys])
    if not allowed.all():
        name = features.key(int(allowed.argmin()))
        log.warning("leaving out %d images whose names a list cannot hold, such as %a", (~allowed).sum(), name)
    if (contents == NO_DIGEST).any():  # stored features of format 1, whose images are known only by their keys
        contents, known = np.arange(len(features)), set(classifier.examples.keys if classifier else ())
        is_seen = is_seen | np.array([key in known for key in features.keys])
    elif classifier:
        is_seen = is_seen | np.isin(contents, classifier.examples.digests)
    rows = np.flatnonzero(allowed & ~np.isin(contents, contents[is_seen]))
    return np.sort(rows[np.unique(contents[rows], return_index=True)[1]])


def _doubts(classifier: StoredClassifier, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    judgement = classifier.judge(vectors)
    second, first = np.partition(np.pad(judgement.probabilities, ((0, 0), (1, 0))), -2)[:, -2:].T
    return first - second, judgement.distance


def _next_command(settings: SuggestSettings, space: FeatureSpace) -> str:
    """The command that takes this round's labels, with the settings under which it finds the same features."""
    images = redact(list_and_images(settings.data.source)[1])
    given = {"data": settings.data.model_dump(exclude_defaults=True, exclude={"source", "key_column", "label_column"})}
    if space.classifier:
        words, rest = ["add", str(space.classifier.folder)], flatten(given)
    else:
        given["image"] = settings.image.model_dump() | {"value_range": space.encoder.image.value_range}
        words = ["fit", absolute_name(settings.encoder)]
        rest = flatten(given) | {"layer": settings.layer, "out": "sorter"}
    words.append(f"data={settings.out / LABELS}{LIST_ROOT}{images}")
    for name, value in rest.items():
        if value not in (None, {}):
            words.append(f"{name}={','.join(map(str, value)) if isinstance(value, tuple) else value}")
    return shlex.join(["dist-la", "classifier", *words])
