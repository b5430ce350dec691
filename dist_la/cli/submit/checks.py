"""Find a job's mistakes, and fetch its pretrained weights, before it waits in a queue."""

import logging
import re
import shlex
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from dist_la.api.calling import settings_tree
from dist_la.cli.commands import find_command, read_words
from dist_la.cli.submit.profile import Profile
from dist_la.config import Settings, build, fields, merge
from dist_la.data.gallery import choose_gallery
from dist_la.data.index import open_index
from dist_la.data.locations import for_storage, redact_line
from dist_la.encoders.encoder import Encoder
from dist_la.jobs.catalogue import JOBS, Job
from dist_la.jobs.train.settings import TrainSettings
from dist_la.runtime.context import Context
from dist_la.runtime.world import World

log = logging.getLogger(__name__)
Evaluations = dict[str, tuple[str, dict[str, Any]]]  # the command and the settings of each, by the name of its job


def check_job(job: Job, settings: Settings, profile: Profile) -> Any:
    """Call the job's own `check` here, for the ranks that the profile will give it."""
    on_gpus = profile.gpus_per_node and getattr(settings, "device", "cpu") != "cpu"
    ranks = World(0, profile.num_ranks, torch.device("cuda" if on_gpus else "cpu"))
    return job.module.check(settings, Context(queued_for=ranks))


def can_evaluate(settings: TrainSettings) -> bool:
    """Whether the run has what the default evaluations need: labelled images to test on, and others to learn from."""
    data = settings.data
    train, val, gallery = (each and open_index(each, reading=data) for each in (data.train, data.val, data.gallery))
    return bool(train and val and choose_gallery(train, val, gallery or None) is not val)


def plan_evaluations(settings: TrainSettings) -> Evaluations:
    """Those that are to follow training."""
    planned = Evaluations()
    # The run folder cannot tell an evaluation a source that holds a secret.
    private = {key: source for key, source in _sources(settings).items() if source and for_storage(source) != source}
    for words in map(shlex.split, settings.evaluate.jobs):
        job, rest = find_command(["eval", *words])
        tree = _with_sources(job, settings_tree(job, read_words(job, [str(settings.out), *rest])), private)
        build(job.settings_class, tree)
        name = re.sub(r"[^\w.]+", "-", redact_line(words))[:60].strip("-")
        planned[name if name not in planned else f"{name}-{len(planned)}"] = job.name, tree
    return planned


def check_evaluations(planned: Evaluations, settings: TrainSettings, untrained: Encoder, profile: Profile) -> None:
    """The run's encoder does not exist yet, so one of the same shape stands in for it."""
    with TemporaryDirectory() as folder:
        untrained.save(stand_in := Path(folder, "encoder.safetensors"))
        for name, tree in planned.values():
            tree = _with_sources(JOBS[name], {**tree, "encoder": str(stand_in), "out": folder}, _sources(settings))
            check_job(JOBS[name], build(JOBS[name].settings_class, tree), profile)


def _sources(settings: TrainSettings) -> dict[str, str | None]:
    return {"train": settings.data.gallery or settings.data.train, "val": settings.data.val}


def _with_sources(job: Job, tree: dict[str, Any], sources: dict[str, Any]) -> dict[str, Any]:
    """Lay the run's sources beneath the settings of an evaluation that takes such."""
    return merge({"data": sources}, tree) if "data.val" in dict(fields(job.settings_class)) else tree
