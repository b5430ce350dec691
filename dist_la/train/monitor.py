"""kNN accuracy during training, on a sample that is small enough to measure every epoch."""

import logging

import numpy as np
import torch

from dist_la import knn
from dist_la.bank.memory import MemoryBank
from dist_la.data.index import Index, open_index
from dist_la.data.labels import labels_like
from dist_la.data.randomness import sample
from dist_la.encoder import EMBEDDING
from dist_la.errors import UsageError
from dist_la.features import Extractor
from dist_la.runtime.world import World
from dist_la.train.settings import DataSettings

log = logging.getLogger(__name__)


class Monitor:
    """The gallery is the first labelled one of `gallery`, the bank and `val`. Queries are `val`, else the gallery's.

    An image never votes for itself. Every rank makes each call.
    """

    def __init__(self, data: DataSettings, train: Index, most_images: int, world: World) -> None:
        val, gallery = (open_index(source, world) if source else None for source in (data.val, data.gallery))
        for index in (val, gallery):
            if index and not index.classes:
                raise UsageError(f"{index.source} has no labels, which data.val and data.gallery need")
        self._train, self._most_images = train, most_images
        # Folders such as 2019/ and 2020/ make classes that are none of the user's.
        labelled = set(train.classes) & set((val or train).classes)
        self._gallery = gallery or (train if labelled else val)
        self._queries = val or self._gallery
        if self._gallery and self._queries:
            self._query_labels = labels_like(self._queries, self._gallery)
        else:
            log.info("no labels, so no kNN accuracy. A small labelled data.val would give one")

    def measure(self, extractor: Extractor, bank: MemoryBank) -> dict[str, float]:
        if not (self._gallery and self._queries and self._most_images):
            return {}
        world = bank.world
        world.synchronise(extractor.encoder.buffers())
        gallery = queries = self._embed(extractor, self._queries, self._query_labels)
        if self._gallery is self._train:
            gallery = knn.Points.of_bank(bank, self._train.labels)
        elif self._gallery is not self._queries:
            gallery = self._embed(extractor, self._gallery, self._gallery.labels)
        same_set = self._gallery.fingerprint == self._queries.fingerprint
        scores = knn.accuracy(gallery, queries, len(self._gallery.classes), world, same_set=same_set)
        return {f"knn/{name}": value for name, value in scores[knn.DEFAULT_K].items()}

    def _embed(self, extractor: Extractor, index: Index, labels: np.ndarray) -> knn.Points:
        ids, vectors = extractor.extract(index, [EMBEDDING], sample(np.flatnonzero(labels >= 0), self._most_images))
        return knn.Points(vectors[EMBEDDING], torch.from_numpy(labels[ids.cpu().numpy()]).to(ids), ids)
