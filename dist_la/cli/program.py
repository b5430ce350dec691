"""The command line: a verb, then a recipe or an encoder, then `key=value` settings."""

import atexit
import gc
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from dist_la import __version__
from dist_la.api.reference import describe
from dist_la.cli import commands
from dist_la.config import recipe_names
from dist_la.errors import UsageError
from dist_la.runtime.caller import Caller, called_by
from dist_la.runtime.messages import showing_messages
from dist_la.runtime.stop import EXIT_STOPPED, StopFlag, Stopped

log = logging.getLogger(__name__)


def main(words: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if words is None else words)
    with as_program(Caller(owns_process=True, stop=StopFlag(until_exit=True))):
        try:
            _dispatch(words)
        except Stopped as stop:
            log.info("%s", stop)
            sys.exit(EXIT_STOPPED)
        except KeyboardInterrupt:
            sys.exit(130)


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


def _dispatch(words: Sequence[str]) -> None:
    if words == ["--version"]:
        print(__version__)
    elif not words or {"-h", "--help"} & set(words):
        print(_help([word for word in words if not word.startswith("-")]))
    else:
        command, settings = commands.parse(words)
        if command.distributed:
            _suggest_torchrun(words)
        show(commands.run(command, settings))


def _help(words: Sequence[str]) -> str:
    related = [each for each in commands.COMMANDS if each.name.split()[: len(words[:2])] == list(words[:2])]
    if len(related) > 1:
        lines = [f"  {command.usage:30} {command.summary}" for command in related]
        closing = f"`dist-la VERB --help` lists a verb's settings.\nRecipes: {', '.join(recipe_names())}"
        return "\n".join(["usage: dist-la VERB ... [key=value ...]", "", *lines, "", closing])
    command, _ = commands.find_command(words)
    return f"usage: dist-la {command.usage} [key=value ...]\n\n{command.summary}\n\n{describe(command.name)}"


def _suggest_torchrun(words: Sequence[str]) -> None:
    import torch

    from dist_la.data.locations import redact_line

    alone = "RANK" not in os.environ and "SLURM_PROCID" not in os.environ
    if alone and "device=cpu" not in words and (count := torch.cuda.device_count()) > 1:
        line = redact_line(["torchrun", "--nproc-per-node", str(count), "-m", "dist_la", *words])
        log.warning("this uses one of %d GPUs. To use them all:\n  %s", count, line)
