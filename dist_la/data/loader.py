"""Turn a plan into this rank's batches, in worker processes or in this one."""

import logging
import warnings
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from functools import cache
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from dist_la.config import Share
from dist_la.data.images import Unreadable, decode
from dist_la.data.index import Index
from dist_la.data.plan import Plan, Route
from dist_la.data.randomness import uniform
from dist_la.data.reader import Content, read
from dist_la.data.reading import ReadingSettings
from dist_la.data.views import Views
from dist_la.errors import UsageError
from dist_la.runtime.hardware import cores_per_rank
from dist_la.runtime.stop import die_with_parent, hold_stop_signals
from dist_la.runtime.world import World

log = logging.getLogger(__name__)

CROP_STREAM, COLOUR_STREAM = 101, 102


class LoaderSettings(ReadingSettings):
    workers: int | None = Field(None, ge=0, le=256)
    """Loader processes per rank. By default the rank's spare cores on a GPU, and a quarter of them on the CPU."""
    max_unreadable: Share = 0.01
    """The job stops when more than this share of a source's images (and more than one) cannot be read."""

    def num_workers(self, device: torch.device) -> int:
        if self.workers is not None:
            return self.workers
        return min(cores_per_rank() - 1, 16) if device.type == "cuda" else cores_per_rank() // 4

    def check_unreadable(self, count: int, index: Index) -> None:
        if count > max(1, self.max_unreadable * len(index)) or count == len(index):
            raise UsageError(
                f"{count} of the {len(index)} images in {index.source} cannot be read; they are named above. "
                f"Mend or remove them, or raise max_unreadable from {self.max_unreadable:g}"
            )


class Batch(NamedTuple):
    images: Tensor  # [views, b, size, size, 3] uint8
    ids: Tensor  # [b]
    weights: Tensor  # [b] 0 for padding and for stand-ins of unreadable images, else 1
    unreadable: list[str]  # which they were, and why


class _Batches(IterableDataset[object]):
    def __init__(self, plan: Plan, views: Views, rank: int) -> None:
        self.plan, self.views, self.rank = plan, views, rank

    def __iter__(self) -> Generator[tuple[object, ...] | UsageError, None, None]:
        # DataLoader asks its workers in turn from the first, also when a leg resumes in the middle.
        info, leg = get_worker_info(), self.plan.leg
        first_step = leg.steps + (info.id if info else 0)
        try:
            with closing(read(self.plan.index, self.plan.route(self.rank, first_step % leg.workers))) as contents:
                for step in range(first_step, self.plan.num_steps, leg.workers):
                    yield self._assemble(contents, self.plan.num_real(self.rank, step))
        except UsageError as error:
            yield error  # raised here, it would reach the user inside a traceback

    def _assemble(self, contents: Iterator[tuple[int, Content]], num_real: int) -> tuple[object, ...]:
        plan, views = self.plan, self.views
        size = int(plan.slots[self.rank])
        padding = read(plan.index, Route.straight(plan.index, plan.padding(self.rank, size - num_real)))
        items = list(chain(islice(contents, num_real), padding if size > num_real else ()))
        ids = np.array([id for id, _ in items], np.int64)
        draws = uniform((*(plan.key or ()), CROP_STREAM), ids, views.count * views.num_draws)
        images = np.zeros((views.count, size, views.size, views.size, 3), np.uint8)
        readable, unreadable = np.ones(size, bool), []
        for slot, (id, content) in enumerate(items):
            try:
                if isinstance(content, Unreadable):
                    raise content
                image = decode(content, views.min_side)
            except Unreadable as error:
                readable[slot] = False
                unreadable += [f"{plan.index.describe(id)}: {error}"] if slot < num_real else []
                continue
            for number, view in enumerate(views(image, draws[slot].reshape(views.count, -1).tolist())):
                images[number, slot] = view
        if readable.any() and not readable.all():  # black would upset BatchNorm
            images[:, ~readable] = images[:, np.resize(np.flatnonzero(readable), (~readable).sum())]
        weights = (readable & (np.arange(size) < num_real)).astype(np.float32)
        # Only the images are worth a shared-memory file.
        return torch.from_numpy(images), ids, weights, unreadable


@contextmanager
def load(plan: Plan, views: Views, world: World, num_workers: int) -> Iterator[Iterator[Batch]]:
    """This rank's batches for the steps that are left. `plan` must be for `max(1, num_workers)` workers."""
    dataset = _Batches(plan, views, world.rank)
    with hold_stop_signals(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores hide latency
        loader = DataLoader(
            dataset,
            batch_size=None,
            num_workers=num_workers,
            collate_fn=_unchanged,
            pin_memory=world.device.type == "cuda",
            worker_init_fn=lambda _: die_with_parent(),
            multiprocessing_context="fork" if num_workers else None,  # shares the index and the plan
            generator=torch.Generator(),  # or each start would advance the global one
        )
        items: Any = iter(loader)
    try:
        yield map(_unpack, items)
    finally:
        if num_workers:
            items._shutdown_workers()  # now, and not when a traceback lets go of the iterator
            for worker in items._workers:
                worker.kill()  # one that is stuck in a read does not hear DataLoader's SIGTERM


def _unpack(item: Any) -> Batch:
    if isinstance(item, UsageError):
        raise item
    images, ids, weights, unreadable = item
    for message in unreadable:
        _warn_once(message)
    return Batch(images, torch.from_numpy(ids), torch.from_numpy(weights), unreadable)


@cache
def _warn_once(message: str) -> None:
    log.warning("skipping an unreadable image, %s", message)


def _unchanged(item: object) -> object:
    return item
