"""A job on two hosts, which are network namespaces with names of their own that nothing resolves."""

import ctypes
import os
import re
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from dist_la.jobs.train import loop
from tests.simulated_gpu import simulated_gpus
from tests.support import as_command_line, assert_same_checkpoint, run_on_ranks, train_words, wait_for
from tools.ranks import Ranks

pytestmark = pytest.mark.slow
RANKS, HANG_SECONDS = 4, 12
CLONE_NEWUTS, CLONE_NEWNET = 0x04000000, 0x40000000


@contextmanager
def new_host():
    """The id of a process that holds a new namespace. It ends with its input, so even a killed test leaves nothing."""
    words = ["unshare", "--net", "sh", "-c", "ip link set lo up && echo up && exec cat"]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"up\n"
        yield holder.pid


def ip(host, command):
    subprocess.run(["nsenter", f"--target={host}", "--net", "ip", *command.split()], check=True)


@pytest.fixture
def hosts():
    """Each has an `eth0` that leads nowhere, and a link to the other whose two ends have different names."""
    if os.geteuid() or not all(map(shutil.which, ["ip", "unshare", "nsenter"])):
        reason = "needs root, and Debian's iproute2"
        pytest.fail(reason) if os.environ.get("REQUIRE_SLURM") else pytest.skip(reason)
    with new_host() as first, new_host() as second:
        for host in (first, second):
            ip(host, "link add eth0 type veth peer name nowhere")
            ip(host, "address add 10.1.0.1/24 dev eth0")
            ip(host, "link set eth0 up")
            ip(host, "link set nowhere up")
        ip(first, f"link add link1 type veth peer name link2 netns {second}")
        for number, host in enumerate((first, second), 1):
            ip(host, f"address add 10.2.0.{number}/24 dev link{number}")
            ip(host, f"link set link{number} up")
        yield first, second


def as_by_srun(rank):
    """The list of nodes is of no use, and the address of `srun` is all that the ranks know."""
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"):
        del os.environ[name]
    step = {"JOB_ID": 7, "STEP_ID": 0, "STEP_NUM_TASKS": RANKS, "STEP_NUM_NODES": 2, "STEP_NODELIST": "node[1-2]"}
    own = {"PROCID": rank, "LOCALID": rank % 2, "LAUNCH_NODE_IPADDR": "10.2.0.1"}
    os.environ.update({f"SLURM_{name}": str(value) for name, value in (step | own).items()})


def as_by_torchrun(rank):
    """The first host knows itself as 127.0.1.1, as Debian's /etc/hosts has it."""
    os.environ.update(MASTER_ADDR="127.0.1.1" if rank < 2 else "10.2.0.1", LOCAL_RANK=str(rank % 2))


def on_hosts(hosts, launch, words, pause=None):
    """Two ranks on each host. At step 7, the first creates the file `pause` and waits until it is gone."""
    rank, libc, train_step = int(os.environ["RANK"]), ctypes.CDLL(None), loop.Loop.train_step
    with Path(f"/proc/{hosts[rank // 2]}/ns/net").open() as namespace:
        assert libc.setns(namespace.fileno(), CLONE_NEWNET) == 0 and libc.unshare(CLONE_NEWUTS) == 0
    socket.sethostname(f"node{rank // 2 + 1}")
    with pytest.raises(socket.gaierror):
        socket.getaddrinfo(socket.gethostname(), None)
    os.environ.pop("GLOO_SOCKET_IFNAME", None)
    launch(rank)

    def pausing(self, batch):
        if pause and rank == 0 and self.cursor.step == 7:
            pause.touch()
            wait_for(lambda: not pause.exists())
        train_step(self, batch)

    loop.Loop.train_step = pausing
    with ExitStack() as stack:
        if "device=cuda" in words:
            stack.enter_context(simulated_gpus(2))
        as_command_line(*words)
    assert "GLOO_SOCKET_IFNAME" not in os.environ


def test_a_cut_link_ends_all_ranks_in_time_and_the_job_resumes(data, hosts, tmp_path):
    broken, whole = (
        train_words(data / "shards", tmp_path / name, "batch_size=48", "epochs=4", f"hang_seconds={HANG_SECONDS}")
        for name in ("broken", "whole")
    )
    with Ranks(RANKS, on_hosts, hosts, as_by_srun, broken, pause := tmp_path / "pause") as ranks:
        wait_for(lambda: pause.exists() or not all(process.is_alive() for process in ranks.processes))
        assert pause.exists(), ranks.output
        ip(hosts[1], "link set link2 down")
        cut = time.monotonic()
        pause.unlink()
        assert ranks.wait() == [1] * RANKS and time.monotonic() - cut < HANG_SECONDS and not ranks.survivors()
    assert "the network has failed" in (tmp_path / "broken/error.json").read_text()

    ip(hosts[1], "link set link2 up")
    with Ranks(RANKS, on_hosts, hosts, as_by_torchrun, broken) as ranks:
        ranks.results()
        assert re.search("resuming from .*step-000000006", ranks.output)
    run_on_ranks(RANKS, *whole)
    assert_same_checkpoint(tmp_path / "broken", tmp_path / "whole")


def test_a_job_on_simulated_gpus_sends_its_index_between_the_hosts(data, hosts, tmp_path):
    words = train_words(data / "shards", tmp_path, "batch_size=48", "max_steps=1", "device=cuda")
    with Ranks(RANKS, on_hosts, hosts, as_by_srun, words) as ranks:
        ranks.results()
        assert "101 images, 3 steps per epoch, 4 × cuda" in ranks.output
