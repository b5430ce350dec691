"""The command line: a verb, then a recipe or an encoder, then `key=value` settings."""

import json
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from dist_la import __version__
from dist_la.cli.commands import COMMANDS, Command, find_command
from dist_la.config import recipe_names
from dist_la.errors import UsageError
from dist_la.runtime.stop import Stopped

log = logging.getLogger("dist_la")
# Generated from the settings by tools/write_settings.py, because importing those takes seconds.
HELP = Path(__file__).with_name("help.json")


def main(words: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if words is None else words)
    start_logging()
    try:
        if words == ["--version"]:
            print(__version__)
        elif not words or {"-h", "--help"} & set(words):
            print(_help([word for word in words if not word.startswith("-")]))
        else:
            command, rest = find_command(words)
            settings = command.parse(rest)
            if command.distributed:
                _suggest_torchrun(words)
            command.run(settings)
    except UsageError as error:
        sys.exit(f"error: {error}")
    except Stopped:
        log.info("stopped and saved. Run the same command to resume")
        raise
    except KeyboardInterrupt:
        sys.exit(130)


class _AboveProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        # tqdm's lock is shared between processes, and a killed loader worker could take it to the grave.
        tqdm.write(prefix + record.getMessage(), file=sys.stderr, nolock=True)


def start_logging() -> None:
    if not log.handlers:
        log.addHandler(_AboveProgressBars())
        log.setLevel(logging.INFO)


def _help(words: Sequence[str]) -> str:
    related = [command for command in COMMANDS if command.name.split()[: len(words[:2])] == list(words[:2])]
    if len(related) > 1:
        lines = [f"  {command.usage:42} {command.summary}" for command in related]
        closing = f"`dist-la VERB --help` lists a verb's settings.\nRecipes: {', '.join(recipe_names())}"
        return "\n".join(["usage: dist-la VERB ... [key=value ...]", "", *lines, "", closing])
    return _describe(find_command(words)[0])


def _describe(command: Command) -> str:
    lines = [f"usage: dist-la {command.usage} [key=value ...]", "", command.summary, ""]
    for key, default, text in json.loads(HELP.read_bytes())[command.name]:
        lines += [f"  {key}={default}", f"      {text}"]
    return "\n".join(lines)


def _suggest_torchrun(words: Sequence[str]) -> None:
    import torch

    from dist_la.data.locations import redact_line

    alone = "RANK" not in os.environ and "SLURM_PROCID" not in os.environ
    if alone and "device=cpu" not in words and (count := torch.cuda.device_count()) > 1:
        line = redact_line(["torchrun", "--nproc-per-node", str(count), "-m", "dist_la", *words])
        log.warning("this uses one of %d GPUs. To use them all:\n  %s", count, line)
