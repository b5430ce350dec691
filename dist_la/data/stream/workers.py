"""Forked processes that fill arrays of one shape, which the parent receives in a fixed order.

Each worker reuses two arrays in shared memory. torch's DataLoader would map fresh memory for every batch, needs room in
/dev/shm, leaves a signal handler behind, and has no public way to end its workers.
"""

import gc
import math
import mmap
import multiprocessing
import time
import traceback
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dist_la.errors import UsageError
from dist_la.runtime.stop import die_with_parent, hold_stop_signals

# Takes a worker's number and an endless supply of arrays. It fills the next array, yields what goes with it, and so on.
Fill = Callable[[int, Iterator[np.ndarray]], Generator[Any, None, None]]
_ARRAYS_PER_WORKER = 2
_SECONDS_TO_END = 2


@contextmanager
def filled(
    fill: Fill, shape: tuple[int, ...], num_items: int, num_workers: int, device: torch.device
) -> Iterator[Iterator[tuple[Tensor, Any]]]:
    """`num_items` uint8 tensors, each with what `fill` yielded, from the workers in turn or else from this process.

    The tensors are the caller's to keep, and are pinned if `device` is a GPU.
    """

    def empty() -> Tensor:
        if device.type != "cuda":
            return torch.from_numpy(np.empty(shape, np.uint8))  # NumPy asks for huge pages, which spares page faults
        with torch.cuda.device(device):
            return torch.empty(shape, dtype=torch.uint8, pin_memory=True)

    with ExitStack() as stack:
        if not num_workers:
            yield stack.enter_context(closing(_fill_here(fill, empty)))
            return
        receiver = stack.enter_context(ThreadPoolExecutor(1, "dist_la loader"))
        workers: list[_Worker] = []
        stack.callback(_end, workers)  # before the receiver is waited for, which they may be keeping
        with hold_stop_signals():
            workers.extend(_Worker(fill, number, shape) for number in range(min(num_workers, num_items)))

        def receive(item: int) -> tuple[Tensor, Any]:
            tensor = empty()
            return tensor, workers[item % num_workers].receive(tensor.numpy())

        def one_ahead() -> Iterator[tuple[Tensor, Any]]:
            """The next item is copied while the caller works on this one."""
            coming = [receiver.submit(receive, 0)] if num_items else []
            for item in range(1, num_items + 1):
                result = coming.pop().result()
                coming += [receiver.submit(receive, item)] if item < num_items else []
                yield result

        yield one_ahead()


def _fill_here(fill: Fill, empty: Callable[[], Tensor]) -> Generator[tuple[Tensor, Any], None, None]:
    tensors = []

    def arrays() -> Iterator[np.ndarray]:
        while True:
            tensors.append(empty())
            yield tensors[-1].numpy()

    with closing(fill(0, arrays())) as items:
        for item in items:
            yield tensors.pop(), item


class _Worker:
    def __init__(self, fill: Fill, number: int, shape: tuple[int, ...]) -> None:
        context = multiprocessing.get_context("fork")  # shares the index and the plan
        memory = mmap.mmap(-1, _ARRAYS_PER_WORKER * math.prod(shape))
        self._arrays, self._received = np.frombuffer(memory, np.uint8).reshape(-1, *shape), 0
        self._results, self._results_in = context.Pipe(duplex=False)
        self._orders, self._orders_in = context.Pipe(duplex=False)  # True: an array is free again. False: end.
        self.process = context.Process(target=self._work, args=(fill, number), daemon=True)
        self.process.start()
        self._results_in.close()  # so that the worker's death is the end of its results

    def receive(self, out: np.ndarray) -> Any:
        """Copy the worker's next array into `out`, and return what goes with it."""
        try:
            result = self._results.recv()
        except EOFError:
            self.process.join(_SECONDS_TO_END)
            raise UsageError(
                f"a process that loads images ended with status {self.process.exitcode}. "
                "If memory ran out (status -9), lower data.workers"
            ) from None
        if isinstance(result, Exception):
            raise result
        out[...] = self._arrays[self._received % _ARRAYS_PER_WORKER]
        self._received += 1
        self._orders_in.send(True)
        return result

    def ask_to_end(self) -> None:
        self._orders_in.send(False)

    def _work(self, fill: Fill, number: int) -> None:
        gc.freeze()  # a full collection would touch, and so copy, all that was inherited
        die_with_parent()
        self._orders_in.close()
        torch.set_num_threads(1)
        try:
            with closing(fill(number, self._free_arrays())) as results:
                for result in results:
                    self._results_in.send(result)
        except UsageError as error:
            self._results_in.send(UsageError(str(error)))
        except Exception:
            self._results_in.send(RuntimeError(f"a process that loads images failed:\n{traceback.format_exc()}"))

    def _free_arrays(self) -> Iterator[np.ndarray]:
        for number in count():
            if number >= _ARRAYS_PER_WORKER and not self._orders.recv():
                raise SystemExit
            yield self._arrays[number % _ARRAYS_PER_WORKER]


def _end(workers: list[_Worker]) -> None:
    """Give the workers a moment to close what they read. One that is stuck in a read is killed."""
    deadline = time.monotonic() + _SECONDS_TO_END
    try:
        for worker in workers:
            worker.ask_to_end()
        for worker in workers:
            worker.process.join(max(0, deadline - time.monotonic()))
    finally:
        for worker in workers:
            worker.process.kill()
            worker.process.join()
