"""Set up a process that exists to run one job, from a command line or under SLURM."""

import atexit
import gc
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dist_la.errors import UsageError
from dist_la.runtime.caller import Caller, called_by
from dist_la.runtime.messages import showing_messages


@contextmanager
def as_program(caller: Caller) -> Iterator[None]:
    """For a process that exists to run a job: show its messages, and print a mistake without a traceback."""
    atexit.register(gc.freeze)  # or Python would spend a while on collecting torch's objects before it exits
    with called_by(caller), showing_messages(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL")  # an image that matters is named by the job itself
        try:
            yield
        except UsageError as error:
            sys.exit(f"error: {error}")


def show(result: Any) -> None:
    """Print a result that has words for itself."""
    if hasattr(result, "describe"):
        print(result.describe())
