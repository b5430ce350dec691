"""The verbs. Each names its function, which is imported only when needed and takes one settings object."""

import difflib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, get_type_hints

from dist_la.config import RECIPES, Settings, build, fields, merge, parse_overrides, read_recipe
from dist_la.errors import UsageError


@dataclass(frozen=True)
class Command:
    name: str
    arguments: str  # the settings that are given by position
    function: str
    summary: str
    distributed: bool = False

    @property
    def usage(self) -> str:
        return f"{self.name} {self.arguments.upper()}".strip()

    @property
    def settings_class(self) -> type[Settings]:
        kind: type[Settings] = get_type_hints(resolve_name(f"dist_la.{self.function}"))["settings"]
        return kind

    def read(self, words: Sequence[str]) -> dict[str, Any]:
        """The tree of settings that the words spell, with the recipe's beneath."""
        names = self.arguments.split()
        if names[-1:] == ["..."]:
            # What `submit` is given belongs to its job. For the others, a word with `=` is a setting, or else a file.
            own = [word for word in words if self.name != "submit" and "=" in word and not os.path.exists(word)]  # noqa: PTH110
            if len(given := [word for word in words if word not in own]) < len(names) - 1:
                raise UsageError(f"usage: dist-la {self.usage} [key=value ...]")
            several = {**dict(zip(names[:-2], given, strict=False)), names[-2]: given[len(names) - 2 :]}
            return merge(several, parse_overrides(own))
        if len(words) < len(names):
            raise UsageError(f"usage: dist-la {self.usage} [key=value ...]")
        overrides = words[len(names) :]
        if "data.source" in dict(fields(self.settings_class)):
            overrides = [re.sub("^data=", "data.source=", word) for word in overrides]
        tree = merge(dict(zip(names, words, strict=False)), parse_overrides(overrides))
        if "recipe" in names:
            return merge(read_recipe(tree.pop("recipe")), tree)
        if self.name.startswith("eval ") and tree.get("recipe"):
            return merge(read_recipe(tree["recipe"], RECIPES / self.name.split()[1]), tree)
        return tree

    def parse(self, words: Sequence[str]) -> Any:
        return build(self.settings_class, self.read(words))

    def run(self, settings: Settings) -> None:
        resolve_name(f"dist_la.{self.function}")(settings)

    def reference(self) -> Iterator[tuple[str, str, str]]:
        return (row for row in describe_settings(self.settings_class) if row[0] not in self.arguments.split())


def describe_settings(kind: type[Settings]) -> Iterator[tuple[str, str, str]]:
    """Each setting's key, default and help text."""
    for key, field in fields(kind):
        default = "(required)" if field.is_required() else _spell(field.get_default(call_default_factory=True))
        yield key, default, " ".join((field.description or "").split())


def _spell(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(map(_spell, value)) or "[]"
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


COMMANDS = [
    Command("demo", "", "cli.demo:demo", "Train, evaluate and draw on real digits, with no download."),
    Command("pack", "source out", "jobs.pack:pack", "Write images as shuffled webdataset shards."),
    Command("train", "recipe", "jobs.train.job:train", "Learn an encoder; run it again to resume.", True),
    Command("eval knn", "encoder", "jobs.evaluate.knn:evaluate_knn", "Weighted nearest neighbours.", True),
    Command(
        "eval linear", "encoder", "jobs.evaluate.linear:evaluate_linear", "Linear probes on frozen features.", True
    ),
    Command("eval ncm", "encoder", "jobs.evaluate.ncm:evaluate_ncm", "Class means, and adding classes by them.", True),
    Command(
        "eval detect", "encoder", "jobs.evaluate.detection.job:evaluate_detection", "Fine-tune Faster R-CNN.", True
    ),
    Command("embed", "encoder", "jobs.embed:embed", "Write the features of a source.", True),
    Command("export", "encoder", "jobs.export:export", "Write weights for torchvision or timm."),
    Command("classifier fit", "encoder", "jobs.classifier:fit", "Make a classifier from labelled images."),
    Command("classifier add", "folder", "jobs.classifier:add", "Add classes or examples, without training."),
    Command("classifier remove", "folder", "jobs.classifier:remove", "Forget classes."),
    Command(
        "classifier predict", "folder", "jobs.classifier:predict", "Write each image's likeliest classes to a CSV."
    ),
    Command("online", "recipe", "jobs.online.job:online", "Learn classes from a stream that is seen once."),
    Command("report", "run ...", "jobs.report.job:report", "Draw what runs have learned, as one HTML page."),
    Command("neighbours", "run image ...", "jobs.explore:neighbours", "List the most similar training images."),
    Command("clusters", "run", "jobs.explore:clusters", "Write each training image's cluster to a CSV."),
    Command(
        "submit", "profile job ...", "cli.submit.command:submit", "Run a job on SLURM; --dry-run shows the script."
    ),
    Command("status", "run", "cli.submit.status:status", "Show a run's state, progress and results."),
]


def find_command(words: Sequence[str]) -> tuple[Command, list[str]]:
    """The command that the words begin with, and the words after its name."""
    for command in COMMANDS:
        if (name := command.name.split()) == list(words[: len(name)]):
            return command, list(words[len(name) :])
    names = [command.name for command in COMMANDS]
    typed = " ".join(words[: 2 if any(name.startswith(f"{words[0]} ") for name in names) else 1])
    similar = [name for name in names if name.startswith(f"{words[0]} ")] or difflib.get_close_matches(typed, names)
    raise UsageError(f"there is no command {typed!r}. Try {', '.join(similar or names)}")
