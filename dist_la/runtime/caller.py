"""Who has started a job: a Python program that carries on afterwards, or a process that exists for the job alone."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from dist_la.runtime.stop import StopFlag, Stopped


@dataclass(frozen=True)
class Caller:
    owns_process: bool = False  # if so, the job may tune the allocator for good, and a hang may end the process
    stop: StopFlag = field(default_factory=StopFlag)
    after_saving: Callable[[], None] | None = None  # called on the main rank whenever a checkpoint is whole
    on_stop: Callable[[Stopped], None] = lambda stop: None  # called before a stop ends all ranks' processes at once


_current: ContextVar[Caller] = ContextVar("caller")


@contextmanager
def called_by(caller: Caller) -> Iterator[None]:
    """The command line and submitted jobs call the verbs in such a block."""
    token = _current.set(caller)
    try:
        yield
    finally:
        _current.reset(token)


def current_caller() -> Caller:
    return _current.get(Caller())
