"""Find a job's mistakes, and fetch its pretrained weights, before it waits in a queue."""

import logging
import re
import shlex
from typing import Any

import torch

from dist_la.cli.commands import find_command
from dist_la.cli.submit.profile import Profile
from dist_la.config import Settings, build, merge
from dist_la.data.index import open_index
from dist_la.data.labels import match_labels, share_classes
from dist_la.data.locations import for_storage, redact_line
from dist_la.encoders.encoder import Encoder, load_encoder
from dist_la.errors import UsageError
from dist_la.jobs.evaluate.detection.job import DetectionSettings, read_scenes
from dist_la.jobs.evaluate.labelled import LabelledSettings, Task
from dist_la.jobs.online.job import check_stream
from dist_la.jobs.online.settings import OnlineSettings
from dist_la.jobs.train.derive import derive
from dist_la.jobs.train.job import check_resumable
from dist_la.jobs.train.monitor import Monitor
from dist_la.jobs.train.settings import TrainSettings, check_fit
from dist_la.jobs.train.state import build_encoder
from dist_la.runtime.world import World
from dist_la.storage.checkpoints import latest_state
from dist_la.storage.run_folder import RunFolder

log = logging.getLogger(__name__)


def check_job(settings: Any, profile: Profile) -> None:
    if isinstance(settings, TrainSettings):
        _check_training(settings, profile)
    elif isinstance(settings, OnlineSettings):
        check_stream(settings)
    elif isinstance(settings, LabelledSettings):
        Task.open(settings, _layers(settings), World())
    else:
        if isinstance(settings, DetectionSettings):
            read_scenes(settings.data)
        elif source := getattr(getattr(settings, "data", settings), "source", None):
            open_index(source)
        if hasattr(settings, "encoder"):
            load_encoder(settings.encoder).check_layers(_layers(settings))


def _layers(settings: Settings) -> list[str]:
    return list(getattr(settings, "layers", [getattr(settings, "layer", "pooled")]))


def _check_training(settings: TrainSettings, profile: Profile) -> None:
    index = open_index(settings.data.train)
    on_gpus = profile.gpus_per_node and settings.device != "cpu"
    world = World(0, profile.num_ranks, torch.device("cuda" if on_gpus else "cpu"))
    settings = derive(settings, len(index), world)
    check_fit(settings, len(index), world)
    Monitor(settings, index, World())
    if saved := latest_state(RunFolder(settings.out).checkpoints):
        check_resumable(saved, settings, index)
    encoder = build_encoder(settings, World())
    if settings.init_from and not saved:
        encoder.take_weights(load_encoder(settings.init_from), settings.init_from)


def _can_evaluate(train: str, val: str | None) -> bool:
    return bool(val and share_classes(open_index(train), open_index(val)))


def plan_evaluations(settings: TrainSettings) -> dict[str, tuple[str, dict[str, Any]]]:
    """The command and the checked settings of each evaluation that is to follow training, by the name of its job."""
    data = settings.data
    planned: dict[str, tuple[str, dict[str, Any]]] = {}
    sources = {"train": data.gallery or data.train, "val": data.val}
    if "jobs" not in settings.evaluate.model_fields_set and not _can_evaluate(str(sources["train"]), data.val):
        log.info("no evaluations will follow: they need data.val, and its classes in data.train or data.gallery")
        return {}
    # A backbone that is still to be derived has layers that only its evaluation can check.
    encoder = Encoder(settings.model, settings.image) if settings.evaluate.jobs and not settings.derive else None
    for job in settings.evaluate.jobs:
        command, rest = find_command(["eval", *shlex.split(job)])
        tree = command.read([str(settings.out), *rest])
        if issubclass(command.settings_class, LabelledSettings):
            # The run folder cannot tell the evaluation a source that holds a secret.
            private = {key: source for key, source in sources.items() if source and for_storage(source) != source}
            tree = merge({"data": private}, tree)
        wanted = build(command.settings_class, tree)
        if isinstance(wanted, DetectionSettings):
            read_scenes(wanted.data)
        elif isinstance(wanted, LabelledSettings):
            if encoder:
                encoder.check_layers(_layers(wanted))
            train, val = (getattr(wanted.data, key) or source for key, source in sources.items())
            if not val:
                raise UsageError(f"the evaluation {command.name!r} needs data.val")
            match_labels(open_index(str(train)), open_index(val))
        name = re.sub(r"[^\w.]+", "-", redact_line(shlex.split(job)))[:60].strip("-")
        planned[name if name not in planned else f"{name}-{len(planned)}"] = command.name, tree
    return planned
