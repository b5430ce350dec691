"""The loader's processes: what they deliver, how they fail, and what they leave behind."""

import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

from dist_la.config.images import ImageSettings
from dist_la.data.images.views import CentreCrop
from dist_la.data.index import open_index
from dist_la.data.stream import workers
from dist_la.data.stream.loader import load
from dist_la.data.stream.plan import EpochSegment, Plan
from dist_la.errors import UsageError
from dist_la.runtime.world import World
from tests.support import picture

CPU = torch.device("cpu")


def all_batches(index, num_workers, device="cpu"):
    plan = Plan(index, np.arange(len(index)), 4, EpochSegment(1, max(1, num_workers), 1, 0), key=None)
    with load(plan, CentreCrop(ImageSettings(size=8)), World(device=torch.device(device)), num_workers) as batches:
        return list(batches)


def by_id(batches):
    rows = (row for batch in batches for row in zip(batch.ids.tolist(), batch.images[0], batch.weights, strict=True))
    return {id: image for id, image, weight in rows if weight}


def leftovers():
    return multiprocessing.active_children(), threading.active_count(), signal.getsignal(signal.SIGCHLD)


def test_workers_started_from_a_thread_give_batches_to_keep_and_leave_nothing_behind(data, device):
    index = open_index(str(data / "val"))
    expected, before = by_id(all_batches(index, 0, device)), leftovers()
    with ThreadPoolExecutor(1) as thread:
        batches = thread.submit(all_batches, index, 2, device).result()
    torch.testing.assert_close(by_id(batches), expected)
    assert len(expected) == 23 and leftovers() == before
    assert device == "cpu" or all(batch.images.is_pinned() for batch in batches)


def test_threads_that_decode_large_files_give_the_same_batches(tmp_path, monkeypatch):
    for number in range(6):
        picture(number, size=(160, 160)).save(tmp_path / f"{number}.bmp")
    (tmp_path / "2.bmp").write_bytes(bytes(70_000))
    expected = by_id(all_batches(open_index(str(tmp_path)), 0))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    torch.testing.assert_close(by_id(all_batches(open_index(str(tmp_path)), 0)), expected)
    assert sorted(expected) == [0, 1, 3, 4, 5]


def test_each_job_hears_once_of_an_unreadable_image_and_of_further_pages(tmp_path, caplog):
    (tmp_path / "broken.jpg").write_bytes(b"text")
    for number in range(5):
        picture(0).save(tmp_path / f"{number}.tif", save_all=True, append_images=[Image.new("RGB", (24, 20))])
    for job in (1, 2):
        index = open_index(str(tmp_path))
        assert len(by_id(all_batches(index, 0))) == len(by_id(all_batches(index, 0))) == 5
        assert caplog.text.count("broken.jpg") == caplog.text.count("first page") == job


def after_one_item(action):
    def fill(worker, arrays):
        next(arrays)[:] = 7
        yield "first"
        action()

    return fill


def fail(error):
    raise error


@pytest.mark.parametrize(
    ("action", "kind", "message"),
    [
        (lambda: fail(UsageError("a cut shard")), UsageError, "^a cut shard$"),
        (lambda: 1 / 0, RuntimeError, "ZeroDivisionError"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), UsageError, "ended with status -9"),
    ],
)
def test_a_workers_failure_comes_after_the_work_that_it_finished(action, kind, message):
    with workers.filled(after_one_item(action), (3,), 2, 1, CPU) as items:
        tensor, note = next(items)
        assert (tensor.tolist(), note) == ([7, 7, 7], "first")
        with pytest.raises(kind, match=message):
            next(items)


def test_a_stuck_worker_ends_with_the_block_even_while_a_traceback_is_held(monkeypatch):
    monkeypatch.setattr(workers, "_SECONDS_TO_END", 0.2)
    before, stuck = leftovers(), after_one_item(lambda: time.sleep(600))
    with pytest.raises(KeyboardInterrupt) as held, workers.filled(stuck, (3,), 2, 1, CPU) as items:
        next(items)
        raise KeyboardInterrupt
    assert held.traceback and leftovers() == before


def test_a_worker_that_is_no_longer_needed_closes_what_it_reads(tmp_path):
    def fill(worker, arrays):
        try:
            yield from (None for _ in arrays)
        finally:
            (tmp_path / "closed").touch()

    with workers.filled(fill, (3,), 100, 1, CPU) as items:
        next(items)
    assert (tmp_path / "closed").exists()
