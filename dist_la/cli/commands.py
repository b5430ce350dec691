"""From the words of a command line to a job and its settings."""

import difflib
import os
from collections.abc import Sequence
from typing import Any

from dist_la.api import calling
from dist_la.config import build, parse_overrides
from dist_la.errors import UsageError
from dist_la.jobs.catalogue import JOBS, Job

# These start or look at jobs. Their modules have `run(settings)`.
_OWN = [
    Job("submit", "profile job ...", "cli.submit.command", "Run a job on SLURM; --dry-run shows the script."),
    Job("status", "run", "cli.submit.status", "Show a run's state, progress and results."),
    Job("demo", "", "cli.demo", "Train, evaluate and draw on real digits, with no download."),
]
COMMANDS = [*JOBS.values(), *_OWN]


def find_command(words: Sequence[str]) -> tuple[Job, list[str]]:
    """The command that the words begin with, and the words after its name."""
    for command in COMMANDS:
        if (name := command.name.split()) == list(words[: len(name)]):
            return command, list(words[len(name) :])
    names = [command.name for command in COMMANDS]
    typed = " ".join(words[: 2 if any(name.startswith(f"{words[0]} ") for name in names) else 1])
    similar = [name for name in names if name.startswith(f"{words[0]} ")] or difflib.get_close_matches(typed, names)
    raise UsageError(f"there is no command {typed!r}. Try {', '.join(similar or names)}")


def read_words(command: Job, words: Sequence[str]) -> dict[str, Any]:
    """The keywords that the words after a command's name stand for."""
    names = command.arguments.split()
    if names[-1:] == ["..."]:
        # What `submit` is given belongs to its job. For the others, a word with `=` is a setting, or else a file.
        settings = [word for word in words if command.name != "submit" and "=" in word and not os.path.exists(word)]  # noqa: PTH110
        given, single = [word for word in words if word not in settings], len(names) - 2
        values = [*given[:single], given[single:]] if len(given) > single else []
        names.pop()
    else:
        values = [word.removeprefix(f"{name}=") for name, word in zip(names, words, strict=False)]
        settings = list(words[len(names) :])
    if len(values) < len(names):
        raise UsageError(f"usage: dist-la {command.usage} [key=value ...]")
    return dict(zip(names, values, strict=True)) | parse_overrides(settings)


def parse(words: Sequence[str]) -> tuple[Job, Any]:
    """A whole command line as its job and that job's settings."""
    command, rest = find_command(words)
    return command, build(command.settings_class, calling.settings_tree(command, read_words(command, rest)))


def run(command: Job, settings: Any) -> Any:
    return command.module.run(settings) if command in _OWN else calling.run(command, settings)
