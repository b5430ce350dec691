"""The samples that the report measures and draws, so that its cost does not grow with a run's size."""

from collections.abc import Sequence
from contextlib import closing, suppress
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from dist_la.bank.memory import MemoryBank
from dist_la.data.images import Unreadable
from dist_la.data.index import Index
from dist_la.data.plan import Route
from dist_la.data.randomness import uniform
from dist_la.data.reader import read
from dist_la.data.views import CentreCrop, ImageSettings
from dist_la.encoders.copies import ImageSet, from_digests
from dist_la.encoders.encoder import Encoder
from dist_la.encoders.extractor import Extractor
from dist_la.encoders.features import features_of
from dist_la.encoders.knn import Points
from dist_la.encoders.stored_run import StoredRun
from dist_la.jobs.report.drawing import THUMBNAIL
from dist_la.runtime.world import World

MOST_ROWS = 200_000


class BankSample:
    """A run's whole bank, or `MOST_ROWS` of its rows, one from each stretch of ids. They are read on first use."""

    def __init__(self, run: StoredRun) -> None:
        self.run = run

    @cached_property
    def ids(self) -> np.ndarray:
        count = min(MOST_ROWS, self.run.size)
        starts = np.arange(count + 1) * self.run.size // count
        return starts[:-1] + (uniform((0,), starts[:-1])[:, 0] * np.diff(starts)).astype(np.int64)

    @cached_property
    def bank(self) -> MemoryBank:
        return MemoryBank(self.run.rows(self.ids), len(self.ids), self.run.world)

    @property
    def share(self) -> float:
        return len(self.ids) / self.run.size

    def nearest(self, vectors: Tensor, k: int) -> tuple[Tensor, np.ndarray]:
        """Cosines and ids [B, k or fewer] of the rows that are nearest to unit `vectors` [B, D], the nearest first."""
        tables = [self.bank.nearest(queries, k) for queries in vectors.split(128)]
        cosines, order = torch.cat([table.cosine for table in tables]).sort(descending=True)
        return cosines.cpu(), self.ids[torch.cat([table.row for table in tables]).gather(1, order).cpu().numpy()]


def embed(encoder: Encoder, layer: str, index: Index, labels: np.ndarray, ids: np.ndarray, world: World) -> Points:
    """The readable images among the rising `ids`, without repeats. `labels` are those of all N images."""
    found = features_of(Extractor(encoder, world), index, layer, ids=ids)
    contents = from_digests(found.digests, index.fingerprint, found.ids)
    rows = ImageSet(contents, labels[found.ids]).ids
    columns = found.vectors, labels[found.ids].astype(np.int64), found.ids, contents
    return Points(*(torch.from_numpy(column[rows]).to(world.device) for column in columns))


def thumbnails(index: Index, ids: Sequence[int], like: ImageSettings) -> dict[int, np.ndarray]:
    """By id, with the bands and the range of values of `like`. An unreadable image is grey."""
    shape = {"size": THUMBNAIL, "crop_fraction": 1, "interpolation": "bicubic", "reduce_jpeg": True}
    crop, found = CentreCrop(like.model_copy(update=shape)), {}
    with closing(read(index, Route.straight(index, np.unique(np.array(ids, np.int64))))) as contents:
        for id, content in contents:
            found[id] = np.full((THUMBNAIL, THUMBNAIL, 3), 200, np.uint8)
            if isinstance(content, bytes):
                with suppress(Unreadable):
                    found[id] = crop.of_file(content)
    return found
