"""`dist-la classifier predict`"""

import logging
from itertools import chain

from pydantic import PositiveInt

from dist_la.config import Location
from dist_la.data.index import open_index
from dist_la.data.locations import LIST_ROOT
from dist_la.errors import UsageError
from dist_la.jobs.classifier.folder import Saved, UseSettings, read_layer
from dist_la.runtime.context import Context
from dist_la.storage.tables import write_table

log = logging.getLogger(__name__)


class PredictSettings(UseSettings):
    out: Location
    """The CSV file to write."""
    top: PositiveInt = 3
    """How many classes to list per image."""


def check(settings: PredictSettings, context: Context) -> None:
    read_layer(settings.folder)


def run(settings: PredictSettings, context: Context) -> None:
    """One row per image, in the order of the source. An unreadable image's has only its key."""
    if str(settings.out) in settings.data.source.split(LIST_ROOT):
        raise UsageError(f"out={settings.out} would overwrite the list of images")
    saved, index = Saved.open(settings, context.world), open_index(settings.data.source, reading=settings.data)
    estimator, rows = saved.estimator, {}
    top = min(settings.top, len(estimator.classes_))
    for ids, vectors in saved.extractor.batches(index, [saved.layer]):
        if len(x := vectors[saved.layer].cpu().numpy()):
            columns = zip(*estimator.predict_top(x, top), estimator.nearest_mean_distance(x), strict=True)
            for id, (names, chances, distance) in zip(ids.tolist(), columns, strict=True):
                pairs = zip(names.tolist(), (round(chance, 4) for chance in chances.tolist()), strict=True)
                rows[id] = [*chain.from_iterable(pairs), round(float(distance), 3)]
    header = ["key", *(f"{column}_{place}" for place in range(1, top + 1) for column in ("class", "probability"))]
    blank = [""] * len(header)
    write_table(
        settings.out, [*header, "distance"], ([index.key(id), *rows.get(id, blank)] for id in range(len(index)))
    )
    log.info("wrote %d predictions to %s", len(rows), settings.out)
