"""The labelled images that test or calibrate a classifier: new to it, each picture once, and not chosen by it."""

from dataclasses import dataclass

import numpy as np

from dist_la.config.classifier import UseSettings
from dist_la.data.labels.class_names import UNLABELLED, some
from dist_la.data.labels.matching import require_classes, require_same_naming
from dist_la.encoders.extractor import Extractor
from dist_la.errors import UsageError
from dist_la.features.of_images import Features
from dist_la.jobs.classifier.inputs import DistinctImages
from dist_la.jobs.classifier.learning import counted
from dist_la.measures.copies import Evidence
from dist_la.measures.tuned import among_tuned
from dist_la.runtime.world import World
from dist_la.stored.classifier import StoredClassifier
from dist_la.stored.examples import LabelledImages
from dist_la.stored.given_data import Data, open_data
from dist_la.stored.rounds import Rounds, fair_part

_REASONS = {
    "examples": "that the classifier has learned from",
    "tuned": "that the encoder was tuned on",
    "copies": "that repeat another",
    "contradicted": "whose copies have other labels",
    "unreadable": "that cannot be read",
    "suggested": "that `suggest` chose for learning",
}


def open_labelled(settings: UseSettings, world: World) -> Data:
    StoredClassifier.require(settings.folder)
    data = open_data(settings.data.source, world, settings.data)
    require_classes(data)
    return data


@dataclass(frozen=True)
class HeldOut:
    images: LabelledImages  # `images.x.rows` are their rows in `found`
    found: Features
    left_out: dict[str, int]  # by reason
    suggested: int  # how many of the `images` were chosen for learning. With any, they are no fair sample.
    warnings: list[str]

    @classmethod
    def of(cls, classifier: StoredClassifier, extractor: Extractor, data: Data, settings: UseSettings) -> "HeldOut":
        folder, classes = classifier.folder, classifier.classes
        if not settings.data.trust_labels:
            require_same_naming(data, classes, str(folder))
        if set(data.classes).isdisjoint(classes):
            raise UsageError(f"{data.source} has the classes {some(data.classes)}, and {folder} {some(classes)}")
        classifier.warn_of_unlisted()
        found = classifier.features_of(extractor, data, labelled_only=True)
        given = DistinctImages.of(extractor, data, found, classifier)
        known, repeated = np.isin(given.images.groups, given.example_groups), np.ones(len(given.positions), bool)
        repeated[np.unique(given.images.groups, return_index=True)[1]] = False
        evidence = Evidence(given.images.digests, given.images.sketches)
        num_examples, known = int(known.sum()), known | among_tuned(classifier.encoder.tuned_on, evidence)
        if known.all():
            raise UsageError(
                f"{folder} has learned from every labelled image of {data.source}, so they cannot test it. "
                "`suggest purpose=test` draws other images"
            )
        new, rounds = given.images.select(~known & ~repeated), Rounds.around([folder], settings.data.source)
        is_chosen = rounds.chose(new.digests) & ~rounds.drew(new.digests)
        fair = fair_part(new.labels, is_chosen)
        # A set whose labels were only checked keeps its suspects, since it would be too easy without them.
        images = new if fair is None else new.select(fair | ~rounds.asked_to_label(new.digests))
        copies = given.copies + int((repeated & ~known).sum())
        counts = [num_examples, int(known.sum()) - num_examples, copies, given.contradicted, len(found.unreadable)]
        counts.append(len(new.x) - len(images.x))
        warnings = []
        if rounds.drew(given.images.digests).all() and (gaps := (data.labels == UNLABELLED).sum() + known.sum()):
            warnings.append(
                f"Of the {len(data):,} images that were drawn for this test, {gaps:,} have no label or have become "
                "examples. If those were the hard ones, the figures are too good."
            )
        suggested = int(is_chosen.sum()) if fair is None else 0
        return cls(images, found, dict(zip(_REASONS, counts, strict=True)), suggested, warnings)


def left_out_in_words(left_out: dict[str, int]) -> list[str]:
    return [f"Left out {counted(count, 'image')} {_REASONS[why]}." for why, count in left_out.items() if count]
