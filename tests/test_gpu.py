"""What `make check-gpu` is for. Each test also runs on the CPU, so that it cannot rot unseen."""

import os
import threading

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from dist_la import MemoryBank, cluster, local_aggregation_loss
from dist_la.jobs.train import loop
from dist_la.storage import checkpoints
from dist_la.storage.checkpoints import list_checkpoints, step_of
from dist_la.storage.metrics import read_metrics
from tests.jobs.train.test_faults import die, with_fault
from tests.support import as_command_line, assert_same_checkpoint, run_on_ranks, train_words
from tools.ranks import Ranks


def own_loop(device):
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    rank = dist.get_rank()
    bank = MemoryBank.from_rows(torch.randn(3000, 16, generator=torch.Generator().manual_seed(0)))
    network = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 16).to(device))
    for backend in ("faiss", "sharded"):
        labels = cluster(bank, 10, 2, backend=backend).labels
        with torch.autocast(device, torch.bfloat16):
            embeddings = F.normalize(network(bank.rows[:8]).float())
        local_aggregation_loss(embeddings, torch.arange(8) + 8 * rank, bank, labels, k=500).backward()
    gradient = network.module.weight.grad.tolist()
    dist.destroy_process_group()
    return bank.rows.device.type, gradient


def test_the_collectives_and_faiss_work_beside_torch(device):
    """NCCL and faiss-gpu on up to two GPUs."""
    if device == "cuda":
        import faiss

        assert faiss.get_num_gpus()
    with Ranks(2 if device == "cpu" else min(2, torch.cuda.device_count()), own_loop, device) as ranks:
        found = ranks.results()
    assert all(each == (device, found[0][1]) for each in found) and torch.tensor(found[0][1]).norm() > 0


def test_a_killed_bf16_run_resumes(data, tmp_path, device):
    changes = [f"device={device}", "precision=bf16", "data.workers=1", "checkpoint.background=true", "epochs=4"]
    whole, words = (train_words(data / "shards", tmp_path / name, *changes, recipe="cifar10") for name in "ab")
    run_on_ranks(1, *whole)
    with Ranks(1, with_fault, words, 0, 13, die) as ranks:
        assert all(ranks.wait())
    assert "step-000000010" in run_on_ranks(1, *words)
    losses = [[record["loss"] for record in read_metrics(tmp_path / name) if "loss" in record] for name in "ab"]
    assert losses[1][:12] == pytest.approx(losses[0][:12], rel=0.1) and len(losses[1]) == 20  # a GPU's sums vary
    if device == "cpu":
        assert_same_checkpoint(tmp_path / "a", tmp_path / "b")


def with_a_slow_disk(words):
    """The last rank's files of step 2 are written only once training has reached step 4."""
    write, train_step, reached = checkpoints.Save._write, loop.Loop.train_step, threading.Event()

    def slow_write(save, parts):
        if save._state["step"] == 2 and not save._world.is_main:
            assert reached.wait(30)
        return write(save, parts)

    def watched_step(self, batch):
        train_step(self, batch)
        if self.cursor.step == 3:
            assert step_of(list_checkpoints(self.settings.out / "checkpoints")[-1]) == 0
        if self.cursor.step == 4:
            reached.set()

    checkpoints.Save._write, loop.Loop.train_step = slow_write, watched_step
    as_command_line(*words)


def test_a_background_save_holds_its_own_step_and_counts_once_all_ranks_have_written(data, tmp_path):
    changes = ["checkpoint.every_steps=2", "checkpoint.keep=9"]
    run_on_ranks(2, *train_words(data / "shards", tmp_path / "plain", *changes, "max_steps=2"))
    words = train_words(data / "shards", tmp_path / "slow", *changes, "max_steps=4", "checkpoint.background=true")
    with Ranks(2, with_a_slow_disk, words) as ranks:
        ranks.results()
    list_checkpoints(tmp_path / "slow/checkpoints")[-1].rename(tmp_path / "step 4")
    assert_same_checkpoint(tmp_path / "plain", tmp_path / "slow")


@pytest.mark.slow
def test_a_compiled_network_takes_the_same_steps(data, tmp_path, device):
    for name in ("false", "true"):
        changes = [f"compile={name}", f"device={device}", "precision=fp32", "max_steps=3", "model.widths=8"]
        run_on_ranks(1, *train_words(data / "shards", tmp_path / name, *changes))
    plain, compiled = ([r["loss"] for r in read_metrics(tmp_path / name) if "loss" in r] for name in ("false", "true"))
    assert compiled == pytest.approx(plain, rel=1e-2)
