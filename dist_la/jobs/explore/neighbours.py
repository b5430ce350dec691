"""`dist-la neighbours`"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from dist_la.config import Location
from dist_la.data.images import Unreadable, decode
from dist_la.encoders.encoder import EMBEDDING
from dist_la.encoders.extractor import Extractor
from dist_la.encoders.stored_run import StoredRun
from dist_la.errors import UsageError
from dist_la.jobs.explore.settings import RunSettings
from dist_la.runtime.context import Context
from dist_la.storage.tables import write_table

_CANDIDATES = 100


class NeighbourSettings(RunSettings):
    image: tuple[Location, ...]
    """Image files."""
    top: int = Field(10, ge=1, le=10_000)
    """How many training images to list for each."""
    out: Location | None = None
    """A CSV file to write the list to as well."""


class Matches(list[dict[str, Any]]):
    def describe(self) -> str:
        lines = []
        for row in self:
            lines += [_printable(row["image"])] * (row["rank"] == 1) + [
                f"  {row['cosine']:6.3f}  {_printable(row['key'])}"
            ]
        return "\n".join(lines)


def check(settings: NeighbourSettings, context: Context) -> StoredRun:
    return StoredRun(settings.run, settings.data, context.world)


def run(settings: NeighbourSettings, context: Context) -> Matches:
    """The bank finds candidates. Its rows are averages of old views, so the candidates are embedded again to rank."""
    run = check(settings, context)
    queries = torch.cat([_embed_file(run, path) for path in settings.image])
    _, candidates = run.nearest(queries, max(_CANDIDATES, 3 * settings.top))
    ids, vectors = Extractor(run.encoder, context.world).extract(run.train, [EMBEDDING], np.unique(candidates))
    header, rows = ["image", "rank", "cosine", "key", "label"], []
    for path, query in zip(settings.image, queries, strict=True):
        cosines, places = (vectors[EMBEDDING] @ query).topk(min(settings.top, len(ids)))
        for rank, (cosine, id) in enumerate(zip(cosines.tolist(), ids[places].tolist(), strict=True), 1):
            rows.append([str(path), rank, round(cosine, 4), run.train.key(id), run.train.class_name(id)])
    if settings.out:
        write_table(settings.out, header, rows, "neighbours")
    return Matches(dict(zip(header, row, strict=True)) for row in rows)


@torch.no_grad()
def _embed_file(run: StoredRun, path: Path) -> Tensor:
    try:
        image = decode(path.read_bytes())
    except (OSError, Unreadable) as error:
        raise UsageError(f"cannot read {path}: {error}") from None
    return run.encoder.embed(run.encoder.transform(image)[None].to(run.world.device))


def _printable(name: str) -> str:
    return name if name.isprintable() else ascii(name)
