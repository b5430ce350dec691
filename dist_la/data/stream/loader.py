"""Turn a plan of which images to read into this rank's batches, in worker processes or in this one."""

import logging
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from dist_la.config.data import LoaderSettings
from dist_la.data.images.decode import Unreadable
from dist_la.data.images.views import Views
from dist_la.data.index import Index
from dist_la.data.stream.plan import Plan, Route
from dist_la.data.stream.reader import Content, read
from dist_la.data.stream.workers import filled
from dist_la.errors import UsageError
from dist_la.runtime.hardware import cores_per_rank
from dist_la.runtime.randomness import uniform
from dist_la.runtime.world import World

log = logging.getLogger(__name__)

T = TypeVar("T")
CROP_STREAM, COLOUR_STREAM = 101, 102
_LARGE_FILE = 32_000  # bytes, from which decoding leaves Python's lock free for long enough that threads pay


def num_workers(settings: LoaderSettings, device: torch.device) -> int:
    if settings.workers is not None:
        return settings.workers
    return min(cores_per_rank() - 1, 16) if device.type == "cuda" else cores_per_rank() // 4


def check_unreadable(settings: LoaderSettings, count: int, index: Index) -> None:
    if count > max(1, settings.max_unreadable * len(index)) or count == len(index):
        raise UsageError(
            f"{count} of the {len(index)} images in {index.source} cannot be read; they are named above. "
            f"Mend or remove them, or raise max_unreadable from {settings.max_unreadable:g}"
        )


class Batch(NamedTuple):
    images: Tensor  # [views, b, size, size, 3] uint8
    ids: Tensor  # [b]
    weights: Tensor  # [b] 0 for padding and for stand-ins of unreadable images, else 1
    unreadable: list[str]  # which they were, and why


class _Contents(NamedTuple):
    """What a worker sends with a batch's images."""

    ids: np.ndarray
    weights: np.ndarray
    unreadable: list[str]
    remarks: dict[str, str]  # for each remark on a file, an image that it applies to


@contextmanager
def load(plan: Plan, views: Views, world: World, num_workers: int) -> Iterator[Iterator[Batch]]:
    """This rank's batches for the steps that are left. `plan` must be for `max(1, num_workers)` workers."""
    shape = views.count, int(plan.slots[world.rank]), views.size, views.size, 3
    plan.prepare(world.rank)  # here, or each worker would work out the order again
    fill = partial(_fill_batches, plan, views, world.rank, max(1, torch.get_num_threads() // max(1, num_workers)))
    with filled(fill, shape, plan.num_steps - plan.segment.steps, num_workers, world.device) as items:
        yield (_as_batch(images, contents, plan.index) for images, contents in items)


def _as_batch(images: Tensor, contents: _Contents, index: Index) -> Batch:
    """Each unreadable image and each kind of remark is reported once, however many epochs meet it."""
    messages = {each: f"skipping an unreadable image, {each}" for each in contents.unreadable}
    messages |= {remark: f"{remark} (as in {image})" for remark, image in contents.remarks.items()}
    for subject, message in messages.items():
        if subject not in index.reported:
            index.reported.add(subject)
            log.warning("%s", message)
    return Batch(images, torch.from_numpy(contents.ids), torch.from_numpy(contents.weights), contents.unreadable)


def _fill_batches(
    plan: Plan, views: Views, rank: int, num_threads: int, worker: int, arrays: Iterator[np.ndarray]
) -> Generator[_Contents, None, None]:
    # The workers are asked in turn from the first, also when an epoch resumes in the middle.
    first_step, size = plan.segment.steps + worker, int(plan.slots[rank])
    with closing(read(plan.index, plan.route(rank, first_step % plan.segment.workers))) as files:
        for step in range(first_step, plan.num_steps, plan.segment.workers):
            num_real = plan.num_real(rank, step)
            items = list(islice(files, num_real))
            if num_real < size:
                items += read(plan.index, Route.straight(plan.index, plan.padding(rank, size - num_real)))
            yield _fill(next(arrays), items, num_real, plan, views, num_threads)


def decode_each(work: Callable[[int], T], contents: Sequence[Content], num_threads: int) -> list[T]:
    """What `work` gives for each place in `contents`. Threads share it only where the files are large."""
    if num_threads > 1 and sum(len(each) for each in contents if isinstance(each, bytes)) > _LARGE_FILE * len(contents):
        with ThreadPoolExecutor(num_threads) as pool:
            return list(pool.map(work, range(len(contents))))
    return list(map(work, range(len(contents))))


def _fill(
    images: np.ndarray, items: list[tuple[int, Content]], num_real: int, plan: Plan, views: Views, num_threads: int
) -> _Contents:
    """Cut the views of each item into `images`. Those after the first `num_real` are padding."""
    ids, contents = np.array([id for id, _ in items], np.int64), [content for _, content in items]
    draws = uniform((*(plan.key or ()), CROP_STREAM), ids, views.count * views.num_draws)

    def cut(slot: int) -> tuple[str, ...] | Unreadable:
        if isinstance(content := contents[slot], Unreadable):
            return content
        try:
            return views.cut(content, draws[slot].reshape(views.count, -1).tolist(), images[:, slot])
        except Unreadable as error:
            return error.with_traceback(None)

    outcomes = decode_each(cut, contents, num_threads)
    readable, unreadable, remarks = np.ones(len(ids), bool), [], dict[str, str]()
    for slot, (id, outcome) in enumerate(zip(ids.tolist(), outcomes, strict=True)):
        if isinstance(outcome, Unreadable):
            readable[slot] = False
            unreadable += [f"{plan.index.describe(id)}: {outcome}"] if slot < num_real else []
        else:
            remarks |= {remark: plan.index.describe(id) for remark in outcome}
    if not readable.all():  # other images stand in, since black would upset BatchNorm
        stand_ins = np.resize(np.flatnonzero(readable), (~readable).sum())
        images[:, ~readable] = images[:, stand_ins] if readable.any() else 0
    weights = (readable & (np.arange(len(ids)) < num_real)).astype(np.float32)
    return _Contents(ids, weights, unreadable, remarks)
