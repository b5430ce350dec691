"""Stop signals. A signal only sets a flag; the loop saves at its next step boundary."""

import ctypes
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

# Ctrl-C; preemption and scancel; the warnings that SLURM can send before a time limit.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_PR_SET_PDEATHSIG = 1
EXIT_STOPPED = 75  # EX_TEMPFAIL: not finished, and running the command again will continue


class Stopped(SystemExit):
    """The job has saved its work and left because it was asked to."""

    def __init__(self) -> None:
        super().__init__(EXIT_STOPPED)


_requested = False


def stop_requested() -> bool:
    return _requested


def _handle(number: int, frame: FrameType | None) -> None:
    global _requested
    if _requested and number == signal.SIGINT:
        raise KeyboardInterrupt  # a second Ctrl-C does not wait for the save
    _requested = True


@contextmanager
def catch_stop_signals() -> Iterator[None]:
    before = {number: signal.signal(number, _handle) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        # Launchers repeat the signal, which must not kill a rank that is already on its way out.
        if not _requested:
            for number, handler in before.items():
                signal.signal(number, handler)


@contextmanager
def hold_stop_signals() -> Iterator[None]:
    """Processes forked in this block never hear a stop signal, so they outlast the save."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def die_with_parent() -> None:
    """Called in a worker, so that it does not outlive a parent that is killed."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
