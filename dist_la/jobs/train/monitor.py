"""How good the features are during training, on samples that are small enough to measure often."""

import logging
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dist_la.bank.memory import MemoryBank
from dist_la.config.model import EMBEDDING
from dist_la.config.train import TrainSettings
from dist_la.data.images.views import RandomCrops
from dist_la.data.index import Index, open_index
from dist_la.data.labels.matching import labels_like
from dist_la.data.stream.plan import cheap_sample
from dist_la.encoders.calibration import run_network
from dist_la.encoders.extractor import Extractor
from dist_la.errors import UsageError
from dist_la.measures import knn
from dist_la.measures.copies import contents_of
from dist_la.runtime.randomness import sample
from dist_la.runtime.world import World
from dist_la.stored.gallery import choose_gallery

log = logging.getLogger(__name__)
_HEALTH_IMAGES = 512


def effective_rank(vectors: Tensor) -> float:
    """The exponential of the entropy of the singular values of `vectors` [n, C], taken as shares."""
    values = torch.linalg.svdvals(vectors)
    return float(torch.special.entr(values / values.sum().clamp(min=1e-30)).sum().exp())


class Monitor:
    """Measures kNN accuracy where there are labels, and the features' health. Every rank makes each call.

    For kNN, the gallery is the first labelled one of `gallery`, the bank and `val`. Queries are `val`, else the
    gallery's. Neither an image nor a copy of it votes for it.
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
        self._world = world
        if train.label_problem:
            log.info("the labels of data.train are not used: %s", train.label_problem)
        if self._gallery and self._queries:
            self._query_labels = labels_like(self._queries, self._gallery)
        else:
            log.info(
                "no labels, so no kNN accuracy; a small labelled data.val would give one. Training goes well while "
                "more and more images are matched to another crop of themselves, and the effective rank stays above 1"
            )

    def passes(self) -> list[int]:
        """The numbers of images in the passes through the network that `measure` makes."""
        embedded = [self._queries] if self._queries else []
        if self._gallery and self._gallery is not self._train and self._gallery is not self._queries:
            embedded.append(self._gallery)
        health = 2 * min(len(self._train), _HEALTH_IMAGES, self._most_images)
        return [health, *(min(len(index), self._most_images) for index in embedded)]

    def measure(self, extractor: Extractor, bank: MemoryBank) -> dict[str, float]:
        if not self._most_images:
            return {}
        bank.world.broadcast_from_main(extractor.network.buffers())
        return self._accuracy(extractor, bank) | self._health(extractor)

    def _health(self, extractor: Extractor) -> dict[str, float]:
        """Figures that need no labels. They come from two random crops of some images, the same ones each time."""
        crops = RandomCrops(self._augment, extractor.encoder.image, count=2)
        ids = cheap_sample(self._train, min(_HEALTH_IMAGES, self._most_images))
        _, features = run_network(extractor, extractor.network.backbone, self._train, crops, ids)
        features = features.nan_to_num(0, 0, 0).double()
        if not features.numel():
            return {}
        first, second = F.normalize(features - features.mean(dim=(0, 1)), dim=2)
        found = (first @ second.T).argmax(dim=1) == torch.arange(len(first), device=first.device)
        return {
            "features/view_agreement": 100 * float(found.double().mean()),
            "features/images": len(first),
            "features/effective_rank": effective_rank(first),
        }

    def _accuracy(self, extractor: Extractor, bank: MemoryBank) -> dict[str, float]:
        if not (self._gallery and self._queries):
            return {}
        gallery = queries = self._query_sample.embed(extractor)
        if self._gallery is self._train:
            gallery = knn.Points.of_bank(bank, self._train.labels, self._train_contents)
        elif self._gallery is not self._queries:
            gallery = self._gallery_sample.embed(extractor)
        scores = knn.accuracy(gallery, queries, len(self._gallery.classes), bank.world)
        return {f"knn/{name}": value for name, value in scores[knn.DEFAULT_K].items()}

    # These may have to read the images' files, so they wait for the first measurement.
    @cached_property
    def _train_contents(self) -> np.ndarray:
        return contents_of(self._train, self._world)

    @cached_property
    def _query_sample(self) -> "_Sample":
        assert self._queries
        return _Sample(self._queries, self._query_labels, self._most_images, self._world)

    @cached_property
    def _gallery_sample(self) -> "_Sample":
        assert self._gallery
        return _Sample(self._gallery, self._gallery.labels, self._most_images, self._world)


class _Sample:
    """A fixed choice of the images of `index` that have one of `labels` [N]."""

    def __init__(self, index: Index, labels: np.ndarray, most: int, world: World) -> None:
        self._index, self._labels, self._ids = index, labels, sample(np.flatnonzero(labels >= 0), most)
        self._contents = np.zeros(len(index), np.int64)
        self._contents[self._ids] = contents_of(index, world, self._ids)

    def embed(self, extractor: Extractor) -> knn.Points:
        ids, vectors = extractor.extract(self._index, [EMBEDDING], self._ids)
        return knn.Points.of(vectors[EMBEDDING], ids, self._labels, self._contents)
