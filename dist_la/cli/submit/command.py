"""`dist-la submit PROFILE JOB...`"""

import hashlib
import logging
import os
import re
from pathlib import Path
from typing import Any

from dist_la.cli.commands import find_command
from dist_la.cli.submit.checks import check_job, plan_evaluations
from dist_la.cli.submit.job import JobFolder, Order, jobs_folder
from dist_la.cli.submit.profile import Profile
from dist_la.cli.submit.queue import batch_script, code_folder, copy_code, enqueue
from dist_la.config import Settings, build, read_yaml
from dist_la.encoders.encoder import locate
from dist_la.errors import UsageError
from dist_la.jobs.evaluate.results import EvalSettings, run_of
from dist_la.jobs.online.settings import OnlineSettings
from dist_la.jobs.train.settings import TrainSettings
from dist_la.storage import files

log = logging.getLogger(__name__)
DRY_RUN = "--dry-run"


class SubmitSettings(Settings):
    profile: str
    """A YAML file; see launch/."""
    job: tuple[str, ...]
    """Any other command, as it would follow `dist-la`."""


def submit(settings: SubmitSettings) -> None:
    profile_path, *words = [word for word in (settings.profile, *settings.job) if word != DRY_RUN]
    if not words or words[0] in ("submit", "status"):
        raise UsageError("usage: dist-la submit PROFILE JOB... [--dry-run], where JOB is a command such as `train`")
    order, job_settings = _make_order(build(Profile, read_yaml(Path(profile_path))), words)
    check_job(job_settings, order.profile)
    if DRY_RUN in (settings.profile, *settings.job):
        if order.profile.executor != "slurm":
            raise UsageError("the job is sound, but executor=local has no batch script to show")
        print(batch_script(order))
        return

    jobs = order.folder.parent
    with files.locked(jobs):
        if (state := JobFolder(order.folder).state()) in ("queued", "running"):
            raise UsageError(f"this job is already {state}, as {JobFolder(order.folder).submission()['id']}")
        if isinstance(job_settings, TrainSettings | OnlineSettings):
            if files.is_locked(job_settings.out):
                raise UsageError(f"another job is writing {job_settings.out}. Stop it, or choose another `out`")
            for folder in map(JobFolder, jobs.glob("*-step-*")):  # evaluations that failed get another chance
                if folder.state() in ("failed", "stopped"):
                    folder.forget()
        copy_code(order.code)
        job_id = enqueue(order, dict(os.environ))
    print(job_id)
    log.info("submitted; the logs go to %s. Follow it with `dist-la status %s`", order.folder, _output_of(job_settings))


def _make_order(profile: Profile, words: list[str]) -> tuple[Order, Any]:
    command, rest = find_command(words)
    tree = command.read(rest)
    settings = build(command.settings_class, tree)
    for_evaluation = profile.for_evaluation()  # checked now, even if it is needed days later
    jobs = jobs_folder(_output_of(settings), is_run=isinstance(settings, TrainSettings | OnlineSettings | EvalSettings))
    if re.search(r"[%:\\\x00-\x1f]", str(jobs)):  # each means something to SLURM or in PYTHONPATH
        raise UsageError(f"jobs cannot keep their logs and code in {str(jobs)!r}. Avoid %, :, \\ and line breaks")
    name, evaluations = command.name.replace(" ", "-"), {}
    if isinstance(settings, TrainSettings):
        evaluations = plan_evaluations(settings)
    elif not isinstance(settings, OnlineSettings):
        name += "-" + hashlib.sha256(settings.model_dump_json().encode()).hexdigest()[:6]
        profile = for_evaluation if isinstance(settings, EvalSettings) else profile
    if profile.gpus_per_node and getattr(settings, "device", None) == "auto":
        tree["device"] = "cuda"  # a node whose driver fails must not quietly train on its CPUs
    order = Order(
        command=command.name,
        settings=tree,
        profile=profile if command.distributed else profile.for_one_process(),
        folder=jobs / name,
        code=code_folder(jobs),
        directory=Path.cwd(),
        evaluations=evaluations,
    )
    return order, settings


def _output_of(settings: Any) -> Path:
    if isinstance(settings, EvalSettings):
        return run_of(settings, locate(settings.encoder)).path
    if not (out := getattr(settings, "folder", None) or settings.out):
        raise UsageError("a submitted job keeps its logs beside its output, so add out=...")
    return Path(out).absolute()
