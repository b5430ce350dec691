"""`dist-la classifier add`: give a classifier more examples or classes, or correct the labels of its examples."""

import logging
import unicodedata
from dataclasses import replace

import numpy as np

from dist_la.config.classifier import AddSettings
from dist_la.data.labels.class_names import some
from dist_la.data.labels.matching import require_labels, require_same_naming
from dist_la.jobs.classifier.inputs import Distinct, embed, require_all_classes
from dist_la.jobs.classifier.learning import Outcome, changing, counted, holdings, updated
from dist_la.runtime.context import Context
from dist_la.stored.classifier import ENCODER, StoredClassifier
from dist_la.stored.given_data import Data, open_data

log = logging.getLogger(__name__)


def check(settings: AddSettings, context: Context) -> Data:
    StoredClassifier.require(settings.folder)
    data = open_data(settings.data.source, context.world, settings.data)
    if settings.label is None and not data.classes:
        require_labels(data)
    return data


def run(settings: AddSettings, context: Context) -> Outcome:
    data, folder = check(settings, context), settings.folder
    label = unicodedata.normalize("NFC", settings.label.strip()) if settings.label else None
    with changing(folder):
        old = StoredClassifier.open(folder, context.world.device)
        # A number that the user has typed is meant as a name.
        if not (settings.data.trust_labels or (label or "").isdecimal()):
            require_same_naming(replace(data, classes=[label]) if label else data, old.classes, str(folder))
        if old.inherited:
            log.warning(
                "%s was made by an earlier version, so its metric stays as it is and its first examples cannot be "
                "recognised. `classifier fit` on all the images gives a better one",
                folder,
            )
        image = old.encoder.image
        given = Distinct.of(embed(old, data, settings, context.world, labelled_only=not label), old, label)
        batch = given.batch
        if not label:
            require_all_classes(data, batch)

        positions = old.examples.find(batch.digests)
        known = np.flatnonzero(positions >= 0)
        corrected = known[old.examples.labels[positions[known]] != batch.labels[known]]
        counts = len(positions) - len(known), len(corrected), len(known) - len(corrected)
        new, checked = old, None
        if any(counts[:2]) or settings.refit:
            examples = old.examples.relabelled(positions[corrected], batch.labels[corrected])
            examples = examples.extended(batch.select(positions < 0))
            new, checked = updated(old, examples, settings.refit, settings.folds, settings.seed)
            if new.encoder.image != image:  # these are its first files of over 8 bits, and have set their range
                new.encoder.save(folder / ENCODER)
            new.save(checked)
    return Outcome(folder, " ".join([*_remarks(old, new, *counts), *given.remarks(), holdings(new)]), checked)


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
