"""Checkpoints feed evaluations.

The training job submits them itself, once a checkpoint is whole and marked to be kept. So none waits in
the queue on a job that is requeued or fails.
"""

import logging
from collections.abc import Mapping

from dist_la.errors import UsageError
from dist_la.slurm.job import JobFolder, Order
from dist_la.slurm.queue import enqueue
from dist_la.storage import files
from dist_la.storage.checkpoints import KEEP, list_checkpoints, step_of
from dist_la.storage.run_folder import RunFolder

log = logging.getLogger(__name__)


def after_saving(run: RunFolder, order: Order, environment: Mapping[str, str]) -> None:
    try:
        _submit_missing(run, order, environment)
    except UsageError as error:  # a full queue is no reason to stop training
        log.warning("cannot submit an evaluation, and will try again at the next checkpoint: %s", error)


def after_training(run: RunFolder, order: Order, environment: Mapping[str, str]) -> None:
    files.write_text(list_checkpoints(run.checkpoints)[-1] / KEEP, "")
    _submit_missing(run, order, environment)


def _submit_missing(run: RunFolder, order: Order, environment: Mapping[str, str]) -> None:
    kept = [path for path in list_checkpoints(run.checkpoints) if (path / KEEP).exists()]
    profile = order.profile.for_evaluation()
    on_gpus = {"device": "cuda"} if profile.gpus_per_node else {}
    for checkpoint in kept:
        for name, (command, settings) in order.evaluations.items():
            folder = order.folder.with_name(f"{name}-step-{step_of(checkpoint)}")
            if not JobFolder(folder).submission():
                evaluation = Order(
                    command=command,
                    settings={**on_gpus, **settings, "encoder": str(checkpoint)},
                    profile=profile,
                    folder=folder,
                    code=order.code,
                    directory=order.directory,
                )
                log.info("submitted %s as job %s", folder.name, enqueue(evaluation, environment))
