"""Queue a job through submitit, with a copy of the package for it to run."""

import hashlib
import os
import re
import runpy
import shlex
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import submitit
from submitit.core.utils import FailedJobError

import dist_la
from dist_la.config import RECIPES
from dist_la.errors import UsageError
from dist_la.runtime.launch import free_port
from dist_la.slurm.job import ORDER_VARIABLE, JobFolder, Order
from dist_la.storage import files

# What a job that submits another must not pass on.
_OF_THIS_JOB = re.compile(r"SLURM_(?!CONF)|SLURMD_|SRUN_|SUBMITIT_|PMIX?_|(LOCAL_)?(RANK|WORLD_SIZE)$")


def code_folder(jobs: Path) -> Path:
    """Where the package is copied, named by its content, so that queued jobs keep the code that they came with."""
    digest = hashlib.sha256()
    for name, path in sorted(_code_files().items()):
        digest.update(name.encode() + path.read_bytes())
    return jobs / f"code-{digest.hexdigest()[:12]}"


def copy_code(folder: Path) -> None:
    if not folder.exists():
        with files.written_aside(folder) as aside:
            for name, path in _code_files().items():
                (aside / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, aside / name)


def _code_files() -> dict[str, Path]:
    package = Path(dist_la.__file__).parent
    paths = [path for path in package.rglob("*") if path.is_file() and path.parent.name != "__pycache__"]
    code = {f"dist_la/{path.relative_to(package)}": path for path in paths}
    return code | {f"dist_la/configs/{path.relative_to(RECIPES)}": path for path in RECIPES.rglob("*.yaml")}


def batch_script(order: Order) -> str:
    """submitit writes a script only on submitting, so this submits in a scratch folder, to a stand-in for sbatch."""
    with TemporaryDirectory() as scratch:
        for name in ("sbatch", "srun"):
            Path(scratch, name).write_text("#!/bin/sh\necho Submitted batch job 0\n")
            Path(scratch, name).chmod(0o700)
        with patch.dict(os.environ, PATH=scratch):
            job = _submit(_slurm_executor(order, Path(scratch + str(order.folder))))
        return job.paths.submission_file.read_text().replace(scratch, "")


def enqueue(order: Order, environment: Mapping[str, str]) -> str:
    """Submit the job, which starts with `environment`, and return its id."""
    profile, folder = order.profile, JobFolder(order.folder)
    variables = {name: value for name, value in environment.items() if not _OF_THIS_JOB.match(name)}
    variables[ORDER_VARIABLE] = order.model_dump_json()
    executor: submitit.Executor
    if profile.executor == "slurm":
        if not shutil.which("sbatch"):
            raise UsageError("there is no sbatch here. To run on this machine, put `executor: local` in the profile")
        executor = _slurm_executor(order, order.folder)
    else:
        executor = submitit.LocalExecutor(order.folder, python=_python(order))
        wanted = {"tasks_per_node", "gpus_per_node", "timeout_min", "signal_delay_s", "setup"}
        visible = [int(gpu) for gpu in variables.get("CUDA_VISIBLE_DEVICES", "").split(",") if gpu.isdecimal()]
        executor.update_parameters(**profile.model_dump(include=wanted), visible_gpus=tuple(visible))
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    folder.forget()
    try:
        with patch.dict(os.environ, variables, clear=True):
            job = _submit(executor)
    except FailedJobError as error:
        raise UsageError(f"SLURM refused the job: {error}") from None
    folder.note_submission(id=job.job_id, executor=profile.executor, command=order.command)
    return str(job.job_id)


def _submit(executor: submitit.Executor) -> submitit.Job[Any]:
    # A call by name: pickling the function would import torch before the job can catch a signal.
    return executor.submit(runpy.run_module, "dist_la.slurm.worker", run_name="__main__")


def _python(order: Order) -> str:
    """The command that runs Python on the job's copy of the package. -P keeps a checkout from shadowing that."""
    folders = [str(order.code), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    path = os.pathsep.join(dict.fromkeys(filter(None, folders)))
    return shlex.join(["env", f"PYTHONPATH={path}", sys.executable, "-P"])


def _slurm_executor(order: Order, folder: Path) -> submitit.Executor:
    profile, executor = order.profile, submitit.SlurmExecutor(folder, python=_python(order))
    same = {"partition", "account", "qos", "constraint", "exclude", "nodes", "cpus_per_task", "signal_delay_s"}
    flags = {"export": "ALL", **profile.sbatch_options()}
    parameters = {
        **profile.model_dump(include=same),
        "job_name": f"dist_la-{order.folder.name}",
        "time": profile.timeout_min,
        "ntasks_per_node": profile.tasks_per_node,
        "mem": profile.mem_gb and f"{round(profile.mem_gb * 1024)}MB",
        "setup": list(profile.setup) or None,
        # Since SLURM 22.05, srun no longer takes the cores from the allocation.
        "srun_args": ["--kill-on-bad-exit=1", f"--cpus-per-task={profile.cpus_per_task}"],
        # The script decides on requeueing, because it outlives any rank's crash.
        "teardown": [f"{_python(order)} -m dist_la.slurm.requeue $?"],
        "additional_parameters": {name: value for name, value in flags.items() if value},
    }
    executor.update_parameters(**{name: value for name, value in parameters.items() if value is not None})
    return executor
