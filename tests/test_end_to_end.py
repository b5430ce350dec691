"""The product as users start it: the demo, torchrun, an installed wheel, the local executor, the ImageNet recipes."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from dist_la.config import recipe_names
from dist_la.runtime.launch import free_port
from dist_la.runtime.metrics import read_metrics
from dist_la.submit.job import JobFolder
from tests.support import (
    TINY,
    assert_same_checkpoint,
    picture,
    results,
    run,
    run_on_ranks,
    train_words,
    wait_for,
    write_tree,
)
from tools.soak import soak

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]


def python(*words, cwd, **variables):
    done = subprocess.run(
        [sys.executable, *map(str, words)], cwd=cwd, env={**os.environ, **variables}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_demo_beats_pixels_and_the_untrained_network(tmp_path):
    pixels, untrained, trained = map(float, re.findall(r"([\d.]+)%", python("-m", "dist_la", "demo", cwd=tmp_path)))
    assert trained > max(pixels, untrained) + 10


def test_torchrun_and_the_probe_script(data, tmp_path):
    words = train_words(data / "shards", tmp_path / "run", f"data.val={data / 'val'}")
    python(
        "-m",
        "torch.distributed.run",
        "--master-port=" + str(free_port()),
        "--nproc-per-node=2",
        "-m",
        "dist_la",
        *words,
        cwd=tmp_path,
    )
    run_on_ranks(2, *train_words(data / "shards", tmp_path / "plain"))
    assert_same_checkpoint(tmp_path / "run", tmp_path / "plain")
    python(ROOT / "tools/linear_probe.py", "run", cwd=tmp_path)
    assert results(tmp_path / "run", "linear")["top1"] > 90


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_trains_by_recipe_name(data, tmp_path, way):
    package = f"git+{ROOT.as_uri()}"
    if way == "wheel":
        python("-m", "pip", "wheel", "--no-deps", ROOT, cwd=tmp_path)
        (package,) = tmp_path.glob("*.whl")
    python("-m", "pip", "install", "--no-deps", "--target=site", package, cwd=tmp_path)
    options = {"cwd": tmp_path, "PYTHONPATH": str(tmp_path / "site")}
    assert python("-c", "import dist_la.config as c; print(c.RECIPES)", **options).startswith(str(tmp_path))
    python("site/bin/dist-la", *train_words(data / "shards", "run", recipe="cifar10"), **options)
    assert (tmp_path / "run/export/model.safetensors").exists()


def test_the_local_executor_trains_evaluates_and_runs_other_jobs(data, tmp_path):
    profile, out = ROOT / "launch/local.yaml", tmp_path / "a run"
    run("submit", profile, *train_words(data / "shards", out, f"data.val={data / 'val'}", "evaluate.jobs=knn k=5"))
    wait_for(lambda: JobFolder(out / "jobs/knn-k-5-step-15").state() == "done", timeout=120)
    assert results(out, "knn-k-5")["top1"] > 90
    run("submit", profile, "embed", out, f"data={data / 'val'}", f"out={tmp_path / 'vectors'}")
    (job,) = tmp_path.glob("vectors.jobs/embed-*")
    wait_for(lambda: JobFolder(job).state() == "done", timeout=120)
    assert (tmp_path / "vectors/features.npy").exists()


@pytest.mark.parametrize("recipe", [name for name in recipe_names() if name.startswith("imagenet")])
def test_each_imagenet_recipe_takes_an_aggregation_step_at_224_px(tmp_path, recipe):
    for number in range(9):
        picture(number, size=(500, 375)).save(tmp_path / f"{number}.JPEG")
    scaled = ["batch_size=8", "ir_epochs=0", "max_steps=1", "la.k=6", "clustering.num_clusters=3", "checkpoint.keep=1"]
    run("train", recipe, f"data.train={tmp_path}/*.JPEG", f"out={tmp_path}/run", *scaled)
    assert [0 < record["losses/aggregation"] < 16 for record in read_metrics(tmp_path / "run") if "loss" in record] == [
        True
    ]
    shutil.rmtree(tmp_path / "run")  # up to 1.6 GB


def test_a_short_soak(tmp_path):
    assert soak(tmp_path, kills=8, seed=1)["epochs, each complete"] >= 2


def test_the_readmes_commands(data, tmp_path, monkeypatch):
    """As written, but with the recipe scaled down to these few images."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").symlink_to(data)
    write_tree(tmp_path, {"yellow": 4}).joinpath("yellow").rename("new-photos")
    lines = [line.split()[1:] for line in (ROOT / "README.md").read_text().splitlines() if line.startswith("dist-la ")]
    for words in lines:
        if words[0] != "submit":
            run(*words, *(TINY if words[0] == "train" else []))
    assert len((tmp_path / "predictions.csv").read_text().splitlines()) == 24
