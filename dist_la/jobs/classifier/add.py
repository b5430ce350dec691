"""`dist-la classifier add`"""

import logging

from dist_la.data.index import open_index
from dist_la.data.labels import require_labels, some
from dist_la.jobs.classifier.folder import Saved, UseSettings, features_of, read_layer, save
from dist_la.runtime.context import Context
from dist_la.storage.locks import locked

log = logging.getLogger(__name__)


class AddSettings(UseSettings):
    label: str | None = None
    """The class of all these images; by default each has its own label."""


def check(settings: AddSettings, context: Context) -> None:
    read_layer(settings.folder)


def run(settings: AddSettings, context: Context) -> None:
    """Only the estimator's file changes, by one rename at the end."""
    check(settings, context)
    with locked(settings.folder):
        saved, index = Saved.open(settings, context.world), open_index(settings.data.source, reading=settings.data)
        if settings.label is None:
            require_labels(index)
        before = set(saved.estimator.classes_.tolist())
        with features_of(saved.extractor, index, saved.layer, settings.folder, settings.label) as (x, y):
            saved.estimator.partial_fit(x, y)
        save(saved.estimator, settings.folder)
    new = sorted(set(y.tolist()) - before)
    log.info("added %d images; new classes: %s; %d classes in all", len(y), some(new) or "none", len(before) + len(new))
