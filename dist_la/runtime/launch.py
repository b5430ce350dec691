"""Join the other ranks, however the job was started: alone, by torchrun or by srun."""

import logging
import os
import re
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from dist_la.config import JobSettings
from dist_la.runtime.hardware import choose_device, cores_per_rank, keep_freed_memory
from dist_la.runtime.stop import Stopped
from dist_la.runtime.watchdog import Watchdog, enter_phase
from dist_la.runtime.world import World

# Collectives may wait out a long clustering. Telling that from a hang is the watchdog's job.
_COLLECTIVE_TIMEOUT = timedelta(days=2)


@contextmanager
def join(settings: JobSettings, error_file: Path | None = None) -> Iterator[World]:
    """Run the block as one rank of the job. An error or a hang in any rank's block ends them all.

    The first error is also written to `error_file`.
    """
    _adopt_slurm_step()
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        with alone(settings, error_file) as world:
            yield world
        return

    device = _set_up(settings)
    store, rank, size = next(dist.rendezvous("env://", timeout=timedelta(seconds=max(settings.hang_seconds, 300))))
    # torchrun keeps one store across restarts, with the addresses and the errors of dead ranks in it.
    store = dist.PrefixStore(f"dist_la/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    world = World(rank, size, device)
    if not world.is_main:
        logging.getLogger("dist_la").setLevel(logging.WARNING)
    on_gpu = device.type == "cuda"
    with Watchdog(store.clone(), world, settings.hang_seconds, error_file):
        enter_phase("connecting")
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=store,
            rank=rank,
            world_size=size,
            timeout=_COLLECTIVE_TIMEOUT,
            device_id=device if on_gpu else None,
        )
        world.barrier()
        enter_phase("start-up", unbounded=True)
        stopped = None
        try:
            yield world
        except Stopped as stop:  # all ranks raise it at the same step, so they can still part in order
            stopped = stop
        world.barrier()
    dist.destroy_process_group()
    if stopped:
        raise stopped


@contextmanager
def alone(settings: JobSettings, error_file: Path | None = None) -> Iterator[World]:
    """`join`, for a job that is one process."""
    with Watchdog(None, World(), settings.hang_seconds, error_file):
        yield World(device=_set_up(settings))


def _set_up(settings: JobSettings) -> torch.device:
    torch.manual_seed(settings.seed)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), cores_per_rank()))
    keep_freed_memory()
    if (device := choose_device(settings.device)).type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    return device


def _adopt_slurm_step() -> None:
    """Under plain srun, set the variables that torchrun would have set."""
    env = os.environ
    if "RANK" in env or int(env.get("SLURM_STEP_NUM_TASKS", 1)) == 1:
        return
    env.update(RANK=env["SLURM_PROCID"], WORLD_SIZE=env["SLURM_STEP_NUM_TASKS"], LOCAL_RANK=env["SLURM_LOCALID"])
    step = int(env["SLURM_JOB_ID"]) * 7 + int(env["SLURM_STEP_ID"])
    env.setdefault("MASTER_PORT", str(20_000 + step % 10_000))  # below the ports that the kernel hands out
    if "MASTER_ADDR" not in env:
        # A node's name need not resolve, so ask for its address.
        node = _scontrol("hostnames", env["SLURM_STEP_NODELIST"]).split()[0]
        env["MASTER_ADDR"] = re.findall(r"NodeAddr=(\S+)", _scontrol("node", node))[0]


def _scontrol(*words: str) -> str:
    return subprocess.run(["scontrol", "show", *words], check=True, capture_output=True, text=True).stdout


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
