"""End every rank, with the first error, when one of them fails or hangs.

A rank that waits in a collective runs no Python, and NCCL does not notice that a peer has left. So
threads keep watch, and the ranks tell each other of errors through the rendezvous store.
"""

import contextlib
import os
import sys
import threading
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType
from typing import NoReturn

import torch.distributed as dist

from dist_la.errors import UsageError
from dist_la.runtime.world import World
from dist_la.storage.files import FolderInUse, write_json

_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class _Phase:
    name: str
    since: float
    unbounded: bool


_phase = _Phase("start-up", time.monotonic(), unbounded=True)


def enter_phase(name: str, unbounded: bool = False) -> None:
    """Report progress. In an `unbounded` phase, which grows with the data, a rank need only stay alive."""
    global _phase
    _phase = _Phase(name, time.monotonic(), unbounded)


class Watchdog:
    """Watches over a `with` block. `store` is None for a process that runs alone."""

    def __init__(self, store: dist.Store | None, world: World, limit: float, error_file: Path | None) -> None:
        self._store, self._world, self._limit, self._error_file = store, world, limit, error_file
        self._neighbour = (world.rank + 1) % world.size
        self._neighbour_seen = time.monotonic()
        self._done = threading.Event()
        # Two threads, because a frozen store blocks the one that talks to it.
        jobs = [self._keep_time, self._listen] if store else [self._keep_time]
        self._threads = [threading.Thread(target=job, daemon=True) for job in jobs]

    def __enter__(self) -> None:
        enter_phase("start-up", unbounded=True)
        for thread in self._threads:
            thread.start()

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._done.set()
        if not isinstance(error, Exception):
            for thread in self._threads:
                thread.join(timeout=5)
            return
        if isinstance(error, FolderInUse):
            self._error_file = None
        message = str(error) if isinstance(error, UsageError) else "".join(traceback.format_exception(error))
        if self._store:
            self._fail(message)
        self._record(message)

    def _keep_time(self) -> None:
        awake_since = now = time.monotonic()
        while not self._done.wait(_POLL_SECONDS):
            phase, before, now = _phase, now, time.monotonic()
            if now - before > self._limit / 2:  # this process was suspended, by Ctrl-Z or by the scheduler
                awake_since = now
            if self._store and now - max(self._neighbour_seen, awake_since) > self._limit - 4 * _POLL_SECONDS:
                self._fail(f"rank {self._neighbour} has hung: no sign of life during '{phase.name}' (hang_seconds)")
            if not phase.unbounded and now - max(phase.since, awake_since) > self._limit:
                self._fail(f"the job has hung: no progress in '{phase.name}' for {self._limit:g} s (hang_seconds)")

    def _listen(self) -> None:
        assert self._store
        beats = 0
        while not self._done.wait(_POLL_SECONDS):
            try:
                if self._store.check(["error"]):
                    cause = _last_line(self._store.get("error").decode())
                    if self._world.is_main:  # it holds the store, without which the others would blame their own errors
                        time.sleep(3 * _POLL_SECONDS)
                    _leave(f"rank {self._world.rank} stops, because {cause}")
                self._store.add(f"beats/{self._world.rank}", 1)
                if beats != (beats := self._store.add(f"beats/{self._neighbour}", 0)):
                    self._neighbour_seen = time.monotonic()
            except dist.DistError:
                # The store also closes when rank 0 has finished, a moment before this one.
                if not self._done.wait(5):
                    self._record(message := f"rank {self._world.rank} lost rank 0 during '{_phase.name}'")
                    _leave(message)

    def _fail(self, message: str) -> NoReturn:
        message = f"rank {self._world.rank} failed: {message}" if self._store else message
        first = [message]

        def claim() -> None:
            if self._store:
                with contextlib.suppress(dist.DistError):
                    first[0] = self._store.compare_set("error", "", message).decode()

        claiming = threading.Thread(target=claim, daemon=True)
        claiming.start()
        claiming.join(timeout=3)
        if first[0] == message:
            self._record(message)
            print(f"error: {message}", file=sys.stderr, flush=True)
        if self._store:
            time.sleep(3 * _POLL_SECONDS)  # keep the store and the connections open until everyone has heard
        os._exit(1)

    def _record(self, message: str) -> None:
        if self._error_file and self._error_file.parent.is_dir():
            with contextlib.suppress(UsageError):  # the error may well be a full disk
                write_json(self._error_file, {"rank": self._world.rank, "error": message})


def _last_line(message: str) -> str:
    who, _, what = message.partition(": ")
    return f"{who}: {what.strip().splitlines()[-1]}"


def _leave(message: str) -> NoReturn:
    print(message, file=sys.stderr, flush=True)
    os._exit(1)
