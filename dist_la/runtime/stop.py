"""Stop signals. A signal only sets a flag; the loop saves at its next step boundary."""

import ctypes
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

# Ctrl-C; preemption and scancel; the warnings that SLURM can send before a time limit.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_PR_SET_PDEATHSIG = 1
EXIT_STOPPED = 75  # EX_TEMPFAIL: not finished, and running the command again will continue


class Stopped(KeyboardInterrupt):
    """The job has saved its work and left, because Ctrl-C or another signal asked it to."""

    def __str__(self) -> str:
        return "stopped and saved. Run the same job again to resume it"


class StopFlag:
    """Whether this process has been asked to stop a job.

    With `until_exit`, the signals stay caught once one has come. Launchers repeat theirs, which must not kill a
    process that is already on its way out.
    """

    def __init__(self, until_exit: bool = False) -> None:
        self.requested, self._until_exit = False, until_exit

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """In this block, a stop signal sets `requested`. Outside Python's main thread, no signal arrives."""
        numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            if not (self.requested and self._until_exit):
                for number, handler in before.items():
                    signal.signal(number, handler or signal.SIG_DFL)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.requested and number == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait for the save
        self.requested = True


@contextmanager
def hold_stop_signals() -> Iterator[None]:
    """Processes forked in this block never hear a stop signal, so they outlast the save."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def die_with_parent() -> None:
    """Called in a child process, so that it does not outlive a parent that is killed."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
