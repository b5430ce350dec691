"""Invariants 2, 5, 7 and 8, with real ranks, loader workers and signals."""

import os
import shutil
import signal
import time
from pathlib import Path

import psutil
import pytest

from dist_la.data.sources.tar import Tar
from dist_la.disk.checkpoints import list_checkpoints, step_of
from dist_la.disk.metrics import read_metrics
from dist_la.errors import UsageError
from dist_la.jobs.train import loop
from dist_la.runtime.stop import EXIT_STOPPED
from dist_la.runtime.system import IS_WINDOWS
from tests.support import (
    CAT,
    STATE_VARIABLE,
    as_command_line,
    assert_same_checkpoint,
    run,
    run_on_ranks,
    train_words,
    wait_for,
)
from tools.ranks import Ranks, die, read_trace, traced_main


def with_fault(words, rank, step, fault):
    """Train, and have one rank do something at the start of a step."""
    train_step = loop.Loop.train_step

    def faulty(self, batch):
        if self.world.rank == rank and self.cursor.step == step:
            fault()
        return train_step(self, batch)

    loop.Loop.train_step = faulty
    as_command_line(*words)


def raise_error():
    raise ZeroDivisionError("the first error")


def hang():
    time.sleep(1000)


def freeze():
    psutil.Process().suspend()


def freeze_and_linger():
    freeze()
    time.sleep(1)


def be_preempted():
    signal.raise_signal(signal.SIGBREAK) if IS_WINDOWS else os.killpg(0, signal.SIGTERM)  # which the workers get too


def fill_the_disk():
    import resource

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))


def newest_step(folder):
    return step_of(list_checkpoints(folder / "checkpoints")[-1])


def test_each_image_is_seen_once_across_changes_of_ranks_and_workers(data, tmp_path):
    for size, workers, until in [(3, 2, 2), (1, 4, 3), (2, 0, 7), (3, 1, 15)]:  # there are only three shards
        words = train_words(data / "shards", tmp_path / "run", f"data.workers={workers}", f"max_steps={until}")
        with Ranks(size, traced_main, words, tmp_path / "trace") as ranks:
            ranks.results()
    steps = read_trace(tmp_path / "trace")
    epochs = [[id for step in range(first, first + 5) for id in steps[step]] for first in (0, 5, 10)]
    assert all(sorted(epoch) == list(range(101)) for epoch in epochs) and epochs[0] != epochs[1]


NEIGHBOURS = ["la.loss=neighbours", "clustering.sizes=5,20", "la.search_share=0.5"]


@pytest.mark.parametrize(
    ("size", "workers", "recipe", "changes"),
    [
        (1, 2, "cifar10-paper", ["ir.loss=nce", "la.k=6"]),  # few enough neighbours for the screen
        (2, 0, "cifar10-paper", [*NEIGHBOURS, "ir.loss=nce", "la.instance_weight=0.5"]),
        (3, 1, "cifar10", [*NEIGHBOURS, "la.search=dense", "la.views=all"]),
    ],
)
def test_a_run_that_is_killed_and_preempted_ends_bit_for_bit_like_an_unbroken_one(
    data, tmp_path, size, workers, recipe, changes
):
    changes = [f"data.workers={workers}", "checkpoint.every_steps=3", *changes]
    run_on_ranks(size, *train_words(data / "shards", tmp_path / "unbroken", *changes, recipe=recipe))
    words = train_words(data / "shards", out := tmp_path / "broken", *changes, recipe=recipe)
    with Ranks(size, with_fault, words, size - 1, 4, die) as ranks:
        assert all(ranks.wait()) and not ranks.survivors() and newest_step(out) == 3
    with Ranks(size, with_fault, words, size - 1, 6, be_preempted) as ranks:
        assert ranks.wait() == [EXIT_STOPPED] * size and not ranks.survivors() and newest_step(out) == 8
    run_on_ranks(size, *words)
    assert_same_checkpoint(out, tmp_path / "unbroken")
    broken, unbroken = (
        [(r["step"], r["loss"]) for r in read_metrics(f) if "loss" in r] for f in (out, tmp_path / "unbroken")
    )
    assert broken == unbroken


def test_one_ranks_error_ends_all_and_is_the_one_shown(data, tmp_path):
    with Ranks(3, with_fault, train_words(data / "shards", tmp_path), 1, 2, raise_error) as ranks:
        assert ranks.wait(timeout=40) == [1, 1, 1]
        assert ranks.output.count("Traceback") == 1 and "error: rank 1 failed" in ranks.output
    assert "ZeroDivisionError: the first error" in (tmp_path / "error.json").read_text()


@pytest.mark.parametrize(("fault", "words"), [(hang, "no progress in '"), (freeze, "rank 1 has hung")])
def test_a_hanging_rank_ends_the_job_and_its_phase_is_named(data, tmp_path, fault, words):
    with Ranks(2, with_fault, train_words(data / "shards", tmp_path, "hang_seconds=7"), 1, 2, fault) as ranks:
        ranks.processes[0].join(timeout=40)
        assert ranks.processes[0].exitcode == 1 and words in ranks.output


def test_a_suspended_job_has_not_hung(data, tmp_path):
    with Ranks(
        1, with_fault, train_words(data / "shards", tmp_path, "hang_seconds=4"), 0, 2, freeze_and_linger
    ) as ranks:
        wait_for(lambda: any(record["step"] == 1 for record in read_metrics(tmp_path)))
        time.sleep(5)
        psutil.Process(ranks.processes[0].pid).resume()
        assert ranks.wait() == [0], ranks.output


def with_slow_phases(words):
    scan, cluster = Tar.scan, loop.cluster
    Tar.scan = lambda shard, *args: time.sleep(8 * (os.environ["RANK"] == "1")) or scan(shard, *args)
    loop.cluster = lambda bank, *args: time.sleep(8 * bank.world.rank) or cluster(bank, *args)
    as_command_line(*words)


def test_a_long_index_build_or_clustering_is_no_hang(data, tmp_path):
    shards = shutil.copytree(data / "shards", tmp_path / "shards")
    with Ranks(2, with_slow_phases, train_words(shards, tmp_path / "run", "hang_seconds=7", "epochs=2")) as ranks:
        assert ranks.wait() == [0, 0], ranks.output


@pytest.mark.skipif(IS_WINDOWS, reason="Windows cannot limit the size of a process's files")
def test_a_full_disk_leaves_the_last_checkpoint_good(data, finished_run, tmp_path):
    words = train_words(data / "shards", tmp_path)
    with Ranks(2, with_fault, words, 1, 7, fill_the_disk) as ranks:
        assert all(ranks.wait()) and "cannot write" in ranks.output and newest_step(tmp_path) == 5
    assert "resuming from" in run_on_ranks(2, *words) and newest_step(tmp_path) == 15
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize("name", ["bank-00000.safetensors", "model.safetensors", "state.json"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(data, finished_run, own_run, caplog, name):
    path = own_run / "checkpoints/step-000000015" / name
    path.write_bytes(path.read_bytes()[:-9] + b"corrupted")
    with pytest.raises(UsageError, match="is damaged"):
        run("eval", "knn", own_run, "recipe=paper")
    run(*train_words(data / "shards", own_run))
    assert "step-000000015 is damaged" in caplog.text and "resuming from step-000000010" in caplog.text
    assert_same_checkpoint(own_run, finished_run)


def test_two_jobs_never_write_one_folder(data, tmp_path):
    words = train_words(data / "shards", tmp_path, "data.workers=1")
    with Ranks(1, with_fault, words, 0, 6, hang) as ranks:
        wait_for(lambda: (tmp_path / "checkpoints/step-000000005").exists())
        with pytest.raises(UsageError, match="another job is writing"):
            run(*words)
        assert not (tmp_path / "error.json").exists()
        ranks.processes[0].kill()
        ranks.wait()
        run(*words)
    assert newest_step(tmp_path) == 15


def test_a_corrupt_jpeg_is_named_masked_and_counted_and_many_stop_the_job(data, tmp_path):
    tree = shutil.copytree(data / "train", tmp_path / "tree")
    (tree / "blue/003.jpg").write_bytes((tree / "blue/003.jpg").read_bytes()[:-60])
    with Ranks(
        2, traced_main, train_words(tree, tmp_path / "run", "data.workers=1", "max_steps=5"), tmp_path / "trace"
    ) as ranks:
        assert ranks.wait() == [0, 0] and f"{Path('blue/003.jpg')}: image file is truncated" in ranks.output
    assert sorted(id for ids in read_trace(tmp_path / "trace").values() for id in ids) == [
        id for id in range(101) if id != 3
    ]
    assert [record["unreadable"] for record in read_metrics(tmp_path / "run") if "unreadable" in record] == [1]

    for path in tree.glob("red/00*"):
        path.write_text("no image")
    with pytest.raises(UsageError, match=r"images in .* cannot be read"):
        run(*train_words(tree, tmp_path / "other"))


def with_a_shard_cut_after_indexing(words, shard):
    from dist_la.jobs.train import plan

    check_fit = plan.check_fit
    plan.check_fit = lambda *args: os.truncate(shard, 20_000) or check_fit(*args)
    as_command_line(*words)


def test_a_shard_that_is_cut_during_the_run_stops_it_by_name(data, tmp_path):
    shards = shutil.copytree(data / "shards", tmp_path / "shards")
    words = train_words(shards, tmp_path / "run", "data.workers=2", "monitor.images=0")
    with Ranks(2, with_a_shard_cut_after_indexing, words, shards / "shard-000001.tar") as ranks:
        assert all(ranks.wait()) and not ranks.survivors()
        assert "shard-000001.tar is cut short" in ranks.output and "Traceback" not in ranks.output


def test_too_few_images_per_rank_are_refused_with_the_remedy(data, tmp_path):
    with Ranks(2, as_command_line, *train_words(data / "shards", tmp_path, "batch_size=8")) as ranks:
        assert all(ranks.wait()) and ranks.output.count("try batch_size=64 optimizer.lr=0.0008") == 1


@pytest.mark.parametrize("kind", ["url", "pipe"])
def test_secrets_reach_no_log_or_file_and_others_must_give_them_again(data, server, tmp_path, monkeypatch, kind):
    pattern = "shards/shard-00000{0..2}.tar"
    command = f"pipe:set TOKEN=hunter2 && {CAT} {data}/{pattern}"  # which every system's shell takes
    source = f"{server.url}/{pattern}?token=hunter2" if kind == "url" else command
    server.fault = lambda number: "busy" if number % 7 == 0 else None
    output = run_on_ranks(1, *train_words(source, tmp_path, f"data.val={data / 'val'}", "max_steps=5"))
    with monkeypatch.context() as as_someone_else, pytest.raises(UsageError, match="Give it again"):
        as_someone_else.setenv(STATE_VARIABLE, str(tmp_path / "another user"))
        run("eval", "knn", tmp_path)
    output += run_on_ranks(1, "eval", "knn", tmp_path, f"data.train={source}")
    assert (tmp_path / "eval/knn/results.json").exists() and "hunter2" not in output
    written = [
        path for folder in (tmp_path, Path(os.environ["DIST_LA_CACHE"])) for path in folder.rglob("*") if path.is_file()
    ]
    assert not [path for path in written if b"hunter2" in path.read_bytes()]


def test_a_command_in_someones_run_folder_is_not_executed(data, own_run, tmp_path):
    config = (own_run / "config.yaml").read_text()
    (own_run / "config.yaml").write_text(config.replace(str(data / "val"), f"pipe:touch {tmp_path}/ran"))
    with pytest.raises(UsageError, match="Give it again"):
        run("eval", "knn", own_run)
    assert not (tmp_path / "ran").exists()
