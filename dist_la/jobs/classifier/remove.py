"""`dist-la classifier remove`"""

import logging
import unicodedata

from dist_la.classifiers import load_estimator
from dist_la.config import Location, Settings
from dist_la.jobs.classifier.folder import ESTIMATOR, read_layer, save
from dist_la.runtime.context import Context
from dist_la.storage.locks import locked

log = logging.getLogger(__name__)


class RemoveSettings(Settings):
    folder: Location
    """The classifier."""
    classes: str
    """A class name, or several with commas between."""


def check(settings: RemoveSettings, context: Context) -> None:
    read_layer(settings.folder)


def run(settings: RemoveSettings, context: Context) -> None:
    check(settings, context)
    with locked(settings.folder):
        estimator = load_estimator(settings.folder / ESTIMATOR)
        names = unicodedata.normalize("NFC", settings.classes)
        estimator.remove_classes(
            [names] if names in estimator.classes_ else [name.strip() for name in names.split(",")]
        )
        save(estimator, settings.folder)
    log.info("%d classes remain", len(estimator.classes_))
