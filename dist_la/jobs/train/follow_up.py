"""The evaluations that are to follow training."""

import shlex
from typing import Annotated, Any

from pydantic import BeforeValidator, PositiveInt

from dist_la.config import Settings
from dist_la.jobs.catalogue import EVALUATIONS


def _split_jobs(given: Any) -> Any:
    """A comma parts two jobs, unless it lies in a job's own list, as in `linear layers=conv1,pooled`."""
    pieces = given.removeprefix("[").removesuffix("]").split(",") if isinstance(given, str) else given
    if not isinstance(pieces, list | tuple):
        return given
    jobs: list[str] = []
    for piece in filter(None, (str(piece).strip() for piece in pieces)):
        key, has_value, _ = jobs[-1].split()[-1].partition("=") if jobs else ("", "", "")
        # `ncm` is an evaluation, and also one of that evaluation's methods.
        is_method = isinstance(given, str) and key == "methods"
        if jobs and (piece.split()[0] not in EVALUATIONS or (is_method and piece.split()[0] == "ncm")) and has_value:
            jobs[-1] += f",{piece}"
        else:
            jobs.append(piece)
    return [shlex.join(shlex.split(job)) for job in jobs]


class EvaluateSettings(Settings):
    jobs: Annotated[tuple[str, ...], BeforeValidator(_split_jobs)] = ("knn", "linear", "ncm")
    """What `submit` runs after training: a kind of evaluation, and maybe settings, such as `linear recipe=paper`."""
    every_epochs: PositiveInt | None = None
    """Keep the checkpoint of every n-th epoch for good. Under `submit`, the evaluations run on those too."""

    def is_due(self, step: int, steps_per_epoch: int) -> bool:
        return bool(self.every_epochs and step and step % (self.every_epochs * steps_per_epoch) == 0)
