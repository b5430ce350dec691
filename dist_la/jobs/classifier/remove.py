"""`dist-la classifier remove`: make a classifier forget classes and their examples."""

import unicodedata
from dataclasses import replace

import numpy as np
from pydantic import Field

from dist_la.config import Location, Settings
from dist_la.data.class_names import some
from dist_la.encoders.stored_classifier import StoredClassifier
from dist_la.errors import UsageError
from dist_la.jobs.classifier.learning import Outcome, changing, holdings, updated
from dist_la.runtime.context import Context
from dist_la.runtime.watchdog import enter_phase


class RemoveSettings(Settings):
    folder: Location
    """The folder that `classifier fit` wrote."""
    classes: str | tuple[str, ...] = Field(min_length=1)
    """The name of the class to forget, or several with commas between."""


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
