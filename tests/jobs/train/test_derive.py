"""The recipes that fit themselves to the data and the hardware."""

import logging

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from dist_la import load_encoder
from dist_la.config import flatten, read_yaml
from dist_la.errors import UsageError
from dist_la.jobs.train.derive import derive
from dist_la.jobs.train.monitor import effective_rank
from dist_la.jobs.train.settings import check_fit
from dist_la.runtime.world import World
from tests.cli.test_cli import parse
from tests.jobs.train.test_training import series
from tests.support import assert_same_checkpoint, results, run, run_on_ranks, train_words


@given(
    st.sampled_from(["auto", "adapt"]),
    st.floats(0, 7).map(lambda power: int(10**power)),
    st.sampled_from([1, 2, 3, 8, 64]),
    st.sampled_from(["cpu", "cuda"]),
)
def test_the_choices_fit_any_number_of_images_and_ranks(finished_run, recipe, per_rank, ranks, device):
    start = [f"init_from={finished_run}"] * (recipe == "adapt")
    images, world = (7 + per_rank) * ranks, World(0, ranks, torch.device(device))
    settings = derive(parse("train", recipe, "data.train=x", "out=/nowhere", *start), images, world)
    check_fit(settings, images, world)
    assert settings.la.k <= images // 2 and settings.schedule.ramp_epochs < settings.epochs


def test_auto_needs_no_labels_prints_its_choices_and_keeps_them_on_other_ranks(data, tmp_path, caplog):
    caplog.set_level(logging.INFO, "dist_la")
    words = ["train", "auto", f"data.train={data / 'train/red'}", f"out={tmp_path}", "la.k=7", "model.widths=8,16"]
    run(*words, "device=cpu", "max_steps=3")
    first = flatten(read_yaml(tmp_path / "config.yaml"))
    assert (first["la.k"], first["batch_size"]) == ("7", "8") and "batch_size=8 " in caplog.text
    assert "of the views find their partner, effective rank" in caplog.text and "la.k=" not in caplog.text
    with pytest.raises(UsageError, match="batch_size was 8 and is now 16"):
        run(*words, "batch_size=16")

    words[2:4] = f"data.train={data / 'shards'}", f"out={tmp_path / 'wide'}"
    run_on_ranks(2, *words, "device=cpu", "max_steps=1")
    run(*words, "device=cpu", "max_steps=8")  # alone, it would choose 8
    assert read_yaml(tmp_path / "wide/config.yaml")["batch_size"] == "16"
    assert list(series(tmp_path / "wide", "features/effective_rank")) == [0, 1, 7, 8]


def test_adapt_starts_the_bank_from_the_features_and_keeps_their_statistics(data, finished_run, tmp_path):
    start = load_encoder(finished_run)
    words = ["train", "adapt", f"data.train={data / 'shards'}", f"data.val={data / 'val'}", f"out={tmp_path}"]
    words += [f"init_from={finished_run}", "precision=fp32", "device=cpu", "epochs=2"]
    run(*words, "max_steps=0")
    run("embed", finished_run, f"data={data / 'shards'}", f"out={tmp_path / 'vectors'}")
    features = torch.from_numpy(np.load(tmp_path / "vectors/features.npy"))
    left, spreads, _ = torch.linalg.svd(features - features.mean(dim=0), full_matrices=False)
    plain, rows = F.normalize(left * spreads.sqrt()), load_file(*tmp_path.glob("checkpoints/*/bank*"))["rows"]
    torch.testing.assert_close(rows @ rows.T, plain @ plain.T, rtol=0, atol=0.01)

    run(*words)
    run("eval", "knn", tmp_path)
    tuned = load_encoder(tmp_path)
    torch.testing.assert_close(*(dict(each.backbone.named_buffers()) for each in (start, tuned)), rtol=0, atol=0)
    assert not torch.equal(*(next(each.parameters()) for each in (start, tuned))) and tuned.image == start.image
    assert series(tmp_path, "losses/aggregation") and not series(tmp_path, "losses/instance")
    assert results(tmp_path, "knn")["top1"] >= 90


def test_runs_can_share_a_warm_up_but_not_undo_aggregation(data, finished_run, tmp_path):
    run(*train_words(data / "shards", tmp_path, "method=ir", "la.k=3", "max_steps=5"))
    with pytest.raises(UsageError, match="method was ir and is now la"):  # unless it is asked for
        run(*train_words(data / "shards", tmp_path))
    run(*train_words(data / "shards", tmp_path, "method=la"))
    assert_same_checkpoint(tmp_path, finished_run)
    with pytest.raises(UsageError, match="method was la and is now ir"):
        run(*train_words(data / "shards", tmp_path, "method=ir"))
    run(*train_words(data / "shards", tmp_path / "late", "method=ir", "max_steps=6"))
    with pytest.raises(UsageError, match="method was ir and is now la"):
        run(*train_words(data / "shards", tmp_path / "late", "method=la"))


def test_the_effective_rank_counts_equal_directions():
    assert effective_rank(torch.eye(9)[:5]) == pytest.approx(5)
    assert effective_rank(torch.ones(5, 9)) == pytest.approx(1, abs=1e-3) == effective_rank(torch.zeros(5, 9))
