"""How good the features are during training, on samples that are small enough to measure every epoch."""

import logging

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dist_la.bank.memory import MemoryBank
from dist_la.data.gallery import choose_gallery
from dist_la.data.index import Index, open_index
from dist_la.data.labels import labels_like
from dist_la.data.plan import cheap_sample
from dist_la.data.randomness import sample
from dist_la.data.views import RandomCrops
from dist_la.encoders import knn
from dist_la.encoders.encoder import EMBEDDING
from dist_la.encoders.extractor import Extractor
from dist_la.errors import UsageError
from dist_la.jobs.train.settings import TrainSettings
from dist_la.runtime.world import World

log = logging.getLogger(__name__)
_HEALTH_IMAGES = 512


def effective_rank(vectors: Tensor) -> float:
    """The exponential of the entropy of the singular values of `vectors` [n, C], taken as shares."""
    values = torch.linalg.svdvals(vectors)
    return float(torch.special.entr(values / values.sum().clamp(min=1e-30)).sum().exp())


class Monitor:
    """Every rank makes each call.

    For kNN, the gallery is the first labelled one of `gallery`, the bank and `val`. Queries are `val`, else the
    gallery's. An image never votes for itself.
    """

    def __init__(self, settings: TrainSettings, train: Index, world: World) -> None:
        data, self._augment = settings.data, settings.augment
        val, gallery = (open_index(source, world, data) if source else None for source in (data.val, data.gallery))
        for index in (val, gallery):
            if index and not index.classes:
                raise UsageError(f"{index.source} has no labels, which data.val and data.gallery need")
        self._train, self._most_images = train, settings.monitor.images
        self._gallery = choose_gallery(train, val, gallery)
        self._queries = val or self._gallery
        if self._gallery and self._queries:
            self._query_labels = labels_like(self._queries, self._gallery)
        else:
            log.info(
                "no labels, so no kNN accuracy; a small labelled data.val would give one. Training goes well while "
                "more and more views find their partner, and the effective rank does not sink towards 1"
            )

    def measure(self, extractor: Extractor, bank: MemoryBank) -> dict[str, float]:
        if not self._most_images:
            return {}
        bank.world.synchronise(extractor.encoder.buffers())
        return self._accuracy(extractor, bank) | self._health(extractor)

    def _health(self, extractor: Extractor) -> dict[str, float]:
        """What needs no labels, from the pooled features of the same two random views of some images each time."""
        crops = RandomCrops(self._augment, extractor.encoder.image, count=2)
        ids = cheap_sample(self._train, min(_HEALTH_IMAGES, self._most_images))
        features = extractor.backbone_features(self._train, crops, ids).nan_to_num(0, 0, 0).double()
        if not features.numel():
            return {}
        first, second = F.normalize(features - features.mean(dim=(0, 1)), dim=2)
        found = (first @ second.T).argmax(dim=1) == torch.arange(len(first), device=first.device)
        return {
            "features/view_agreement": 100 * float(found.double().mean()),
            "features/effective_rank": effective_rank(first),
        }

    def _accuracy(self, extractor: Extractor, bank: MemoryBank) -> dict[str, float]:
        if not (self._gallery and self._queries):
            return {}
        gallery = queries = self._embed(extractor, self._queries, self._query_labels)
        if self._gallery is self._train:
            gallery = knn.Points.of_bank(bank, self._train.labels)
        elif self._gallery is not self._queries:
            gallery = self._embed(extractor, self._gallery, self._gallery.labels)
        same_set = self._gallery.fingerprint == self._queries.fingerprint
        scores = knn.accuracy(gallery, queries, len(self._gallery.classes), bank.world, same_set=same_set)
        return {f"knn/{name}": value for name, value in scores[knn.DEFAULT_K].items()}

    def _embed(self, extractor: Extractor, index: Index, labels: np.ndarray) -> knn.Points:
        ids, vectors = extractor.extract(index, [EMBEDDING], sample(np.flatnonzero(labels >= 0), self._most_images))
        return knn.Points(vectors[EMBEDDING], torch.from_numpy(labels[ids.cpu().numpy()]).to(ids), ids)
