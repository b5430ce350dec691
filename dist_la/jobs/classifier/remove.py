"""`dist-la classifier remove`: make a classifier forget classes and their examples."""

import unicodedata
from dataclasses import replace

import numpy as np

from dist_la.config.classifier import RemoveSettings
from dist_la.data.labels.class_names import some
from dist_la.errors import UsageError
from dist_la.jobs.classifier.learning import Outcome, changing, holdings, updated
from dist_la.runtime.context import Context
from dist_la.runtime.watchdog import enter_phase
from dist_la.stored.classifier import StoredClassifier


def check(settings: RemoveSettings, context: Context) -> None:
    StoredClassifier.require(settings.folder)


def run(settings: RemoveSettings, context: Context) -> Outcome:
    check(settings, context)
    with changing(settings.folder):
        old = StoredClassifier.open(settings.folder)
        names = _names(settings.classes, old)
        enter_phase("fitting the classifier", unbounded=True)
        old = replace(old, inherited=tuple(name for name in old.inherited if name not in names))
        new, _ = updated(old, old.examples.select(~np.isin(old.examples.labels, names)), refit=None)
        new.save(cross_validation=None)
    return Outcome(settings.folder, f"Removed {some(names)}. {holdings(new)}")


def _names(given: str | tuple[str, ...], classifier: StoredClassifier) -> list[str]:
    known = set(classifier.classes)
    names = [unicodedata.normalize("NFC", name) for name in ([given] if isinstance(given, str) else given)]
    if isinstance(given, str) and names[0] not in known:  # a class's own name may have a comma in it
        names = [name.strip() for name in names[0].split(",")]
    if unknown := [repr(name) for name in names if name not in known]:
        raise UsageError(f"{classifier.folder} has no class {some(unknown)}. It has {some(classifier.classes)}")
    if known <= set(names):
        raise UsageError("cannot remove every class: at least one must remain")
    return names
