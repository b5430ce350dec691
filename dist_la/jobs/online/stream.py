"""Two labelled sources as a class-incremental benchmark: tasks to learn in turn, and to test on."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dist_la.data.index import Index, open_index
from dist_la.data.labels import match_labels, some
from dist_la.data.loader import Batch, load
from dist_la.data.plan import Leg, Plan, block_size
from dist_la.data.randomness import uniform
from dist_la.data.views import CentreCrop
from dist_la.errors import UsageError
from dist_la.jobs.online.settings import OnlineSettings
from dist_la.runtime.world import World

_SHORTENING = 303  # a random stream
_MIXED = 4096  # images that are held undecoded for mixing. Fixed, so that a resumed task keeps its order.


@dataclass(frozen=True)
class Stream:
    settings: OnlineSettings
    train: Index
    val: Index
    val_labels: np.ndarray  # as positions in the training set's classes
    task_of_class: np.ndarray
    ids: list[np.ndarray]  # each task's training images
    num_workers: int

    @classmethod
    def open(cls, settings: OnlineSettings, device: torch.device) -> "Stream":
        train, val = (open_index(source, reading=settings.data) for source in (settings.data.train, settings.data.val))
        val_labels, num_classes = match_labels(train, val), len(train.classes)
        if train.fingerprint == val.fingerprint:
            raise UsageError("data.val holds the same images as data.train. Test on images that the stream lacks")
        if settings.tasks > num_classes:
            raise UsageError(f"tasks={settings.tasks} is more than the {num_classes} classes; try tasks={num_classes}")
        task_of_class = np.arange(num_classes) * settings.tasks // num_classes
        if len(untested := np.flatnonzero(~np.isin(task_of_class, task_of_class[val_labels]))):
            raise UsageError(f"data.val has no image of a whole task: {some([train.classes[n] for n in untested])}")
        kept = _shorten(train.labels, settings.images_per_class or len(train), settings.seed)
        ids = [kept[task_of_class[train.labels[kept]] == task] for task in range(settings.tasks)]
        # One reader keeps up with the steps, and the order then depends on the seed alone.
        return cls(settings, train, val, val_labels, task_of_class, ids, min(1, settings.data.num_workers(device)))

    def steps_before(self, task: int) -> int:
        return sum(-(-len(ids) // self.settings.batch_size) for ids in self.ids[:task])

    def task(self, task: int, step: int) -> AbstractContextManager[Iterator[Batch]]:
        """The task's shuffled batches that come after the stream's first `step`."""
        leg = Leg(1, 1, block_size(self.train), _MIXED, step - self.steps_before(task))
        return self._load(Plan(self.train, self.ids[task], self.settings.batch_size, leg, (self.settings.seed, task)))

    def tests(self, task: int) -> AbstractContextManager[Iterator[Batch]]:
        """The test images of this task and of those before it."""
        ids = np.flatnonzero(self.task_of_class[self.val_labels] <= task)
        return self._load(Plan(self.val, ids, min(256, len(ids)), Leg(1, 1, 1, 0), key=None))

    def _load(self, plan: Plan) -> AbstractContextManager[Iterator[Batch]]:
        return load(plan, CentreCrop(self.settings.image), World(), self.num_workers)


def real_images(batch: Batch) -> tuple[Tensor, np.ndarray]:
    """The pixels and the ids, without padding and without stand-ins for unreadable images."""
    real = batch.weights > 0
    return batch.images[0][real], batch.ids[real].numpy()


def _shorten(labels: np.ndarray, per_class: int, seed: int) -> np.ndarray:
    """The ids of a random `per_class` images of each class, sorted."""
    order = np.lexsort((uniform((seed, _SHORTENING), np.arange(len(labels)))[:, 0], labels))
    place_in_class = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    return np.sort(order[place_in_class < per_class])
