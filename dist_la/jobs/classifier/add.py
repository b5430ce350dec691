"""`dist-la classifier add`: give a classifier more examples or classes, or correct the labels of its examples."""

import unicodedata
from dataclasses import replace

import numpy as np

from dist_la.config.classifier import AddSettings
from dist_la.data.labels.class_names import some
from dist_la.data.labels.matching import require_classes, require_same_naming
from dist_la.jobs.classifier.inputs import DistinctImages, extractor_for, sample_unlabelled
from dist_la.jobs.classifier.learning import Change, counted, with_examples_replaced
from dist_la.runtime.context import Context
from dist_la.stored.classifier import StoredClassifier, changing
from dist_la.stored.given_data import Data, open_data
from dist_la.stored.rounds import Rounds


def check(settings: AddSettings, context: Context) -> Data:
    StoredClassifier.require(settings.folder)
    data = open_data(settings.data.source, context.world, settings.data)
    if settings.label is None:
        require_classes(data)
    return data


def run(settings: AddSettings, context: Context) -> Change:
    data, folder = check(settings, context), settings.folder
    label = unicodedata.normalize("NFC", settings.label.strip()) if settings.label else None
    with changing(folder):
        old = StoredClassifier.open(folder, context.world.device)
        # A number that the user has typed is meant as a name.
        if not (settings.data.trust_labels or (label or "").isdecimal()):
            require_same_naming(replace(data, classes=[label]) if label else data, old.classes, str(folder))
        old.warn_of_unlisted()
        extractor, image = extractor_for(old, settings, context.world), old.encoder.image
        given = DistinctImages.of(extractor, data, old.features_of(extractor, data, not label), old, label)
        if not label:
            given.require_all_classes(data)

        labels, positions = given.images.labels, given.positions
        known = np.flatnonzero(positions >= 0)
        corrected = known[old.examples.labels[positions[known]] != labels[known]]
        counts = len(positions) - len(known), len(corrected), len(known) - len(corrected)
        new = replace(old, cross_validation=None, only_fitted=False)
        if any(counts[:2]) or settings.refit:
            examples = replace(old.examples, groups=given.example_groups)
            examples = examples.relabelled(positions[corrected], labels[corrected])
            examples = examples.extended(given.images.select(positions < 0))
            unlabelled = sample_unlabelled(extractor, settings.data, old, examples.digests)
            folds, rounds = settings.folds, Rounds.around([folder], settings.data.source)
            new = with_examples_replaced(new, examples, settings.refit, folds, settings.seed, unlabelled, rounds)
            new.save(with_encoder=new.encoder.image != image)  # its first files of over 8 bits set their range
    return Change.to(new, [*_remarks(old, new, *counts), *given.remarks()])


def _remarks(old: StoredClassifier, new: StoredClassifier, added: int, corrected: int, repeated: int) -> list[str]:
    gained, lost = (sorted(set(one.classes) - set(other.classes)) for one, other in ((new, old), (old, new)))
    sentences = [
        (True, f"Added {counted(added, 'image')}."),
        (corrected, f"Corrected {counted(corrected, 'label')}."),
        (repeated, f"Passed over {counted(repeated, 'image')} that it had already."),
        (gained, f"New classes: {some(gained)}."),
        (lost, f"Classes with no image left: {some(lost)}."),
    ]
    return [sentence for applies, sentence in sentences if applies]
