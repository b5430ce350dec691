"""`dist-la classifier fit`"""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field

from dist_la.classifiers.protocols import cross_validate_per_class
from dist_la.classifiers.settings import EstimatorSettings, Method
from dist_la.config import Location
from dist_la.data.index import Index, open_index
from dist_la.data.labels import require_labels
from dist_la.encoders.extractor import EncoderJobSettings, Extractor, SourceSettings
from dist_la.encoders.loading import load_shared
from dist_la.errors import UsageError
from dist_la.jobs.classifier.folder import ABOUT, ENCODER, features_of, save
from dist_la.runtime.context import Context
from dist_la.storage import files
from dist_la.storage.locks import locked

log = logging.getLogger(__name__)


class FitSettings(EncoderJobSettings):
    out: Location
    """The classifier's folder, which gets its own copy of the encoder."""
    method: Method = "ncmml"
    """ncm, ncmml, ncmc or lmnn."""
    layer: str = "pooled"
    """pooled, embedding, or a feature map (conv1, ...), which is averaged."""
    folds: int = Field(5, ge=0)
    """Of the cross-validation. 0 skips it."""
    data: SourceSettings
    estimator: EstimatorSettings


@dataclass(frozen=True)
class Fitted:
    folder: Path
    cross_validation: dict[str, Any] | None

    def describe(self) -> str:
        if not (checked := self.cross_validation):
            return ""
        count = sum(row["count"] for row in checked["classes"])
        rows = [*checked["classes"], {"label": "all", "count": count, "top1": checked["top1"]}]
        width = max(5, *(len(row["label"]) for row in rows))
        lines = [f"{'class':{width}}  images  cross-validated accuracy"]
        for row in rows:
            score = "needs two images" if row["top1"] is None else f"{row['top1']:.1f}%"
            lines.append(f"{row['label']:{width}}  {row['count']:6}  {score}")
        return "\n".join(lines)


def check(settings: FitSettings, context: Context) -> tuple[Extractor, Index]:
    if (settings.out / ABOUT).exists():
        raise UsageError(f"{settings.out} already holds a classifier. Use `classifier add`, or choose another `out`")
    index = open_index(settings.data.source, reading=settings.data)
    require_labels(index)
    encoder, _ = load_shared(settings.encoder, settings.image.model_dump(exclude_none=True), context.world)
    encoder.check_layers([settings.layer])
    return Extractor(encoder, context.world, settings.data, settings.precision, settings.batch_size), index


def run(settings: FitSettings, context: Context) -> Fitted:
    with locked(out := settings.out):
        extractor, index = check(settings, context)
        estimator = settings.estimator.build(settings.method, context.world.device, settings.seed)
        with features_of(extractor, index, settings.layer, out) as (x, y):
            estimator.fit(x, y)
            checked = cross_validate_per_class(estimator, x, y, folds=settings.folds) if settings.folds else None
        extractor.encoder.save(out / ENCODER)
        save(estimator, out)
        files.write_json(out / ABOUT, {"layer": settings.layer, "cross_validation": checked})
    log.info("%s knows %d classes", out, len(estimator.classes_))
    return Fitted(out, checked)
