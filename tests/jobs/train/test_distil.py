"""`train distil`: the student learns its teacher's cached features, on any ranks, and serves as an encoder."""

import html
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import dist_la
from dist_la.bank.storage import load_bank
from dist_la.disk.checkpoints import list_checkpoints
from dist_la.encoders.extractor import Extractor
from dist_la.encoders.loading import load_encoder, tuned_images_of
from dist_la.errors import UsageError
from dist_la.jobs.train.distil.held_out import Split, in_words
from dist_la.runtime.world import World
from dist_la.stored.classifier import StoredClassifier
from dist_la.stored.judgement import least_familiarity
from tests.cli.test_cli import parse
from tests.data.test_scenes import noise, write_scene
from tests.jobs.train.test_adapt import record
from tests.jobs.train.test_training import series
from tests.support import assert_same_checkpoint, picture, run, run_on_ranks, smooth_picture, train_words

QUICK = ["init_from=null", "image.size=16", "batch_size=24", "device=cpu", "monitor.log_steps=1"]
TINY = [*QUICK, "model.backbone=small", "model.widths=16,32", "epochs=4", "augment.min_area=0.9"]


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """80 unlike pictures, each of which has a copy."""
    folder = tmp_path_factory.mktemp("pictures")
    for number in range(160):
        smooth_picture(number // 2, 24).save(folder / f"{number:03d}.png")
    return folder


def words(teacher, source, out, *changes, recipe="distil"):
    return ["train", recipe, f"teacher={teacher}", f"data={source}", f"out={out}", *changes]


@pytest.fixture(scope="module")
def student(finished_run, pictures, tmp_path_factory):
    out = tmp_path_factory.mktemp("distil") / "run"
    run(*words(finished_run, pictures, out, *TINY))
    return out


def bank_of(folder):
    return load_bank(list_checkpoints(folder / "checkpoints")[-1], World())[0].rows


def test_the_student_follows_on_images_whose_copies_it_has_not_seen(student):
    split, facts = Split.read(student), record(student)
    assert len(split.held_out) == 8 and not np.isin(split.held_out // 2, split.trained // 2).any()
    assert facts["following"]["cosine"] > 0.25 and f"cosine of {facts['following']['cosine']:.2f}" in facts["verdict"]


def test_the_bank_holds_the_teachers_centred_features_throughout(finished_run, pictures, student, tmp_path):
    stored = dist_la.embed(finished_run, data=pictures, out=tmp_path, image={"framing": "whole"})
    features = torch.from_numpy(np.array(stored.vectors))
    similar = [
        F.normalize(x - x.mean(dim=0)) for x in (F.normalize(features)[Split.read(student).trained], bank_of(student))
    ]
    assert np.corrcoef([(x @ x.T).flatten().numpy() for x in similar])[0, 1] > 0.8


def test_a_run_resumes_exactly_and_without_its_teacher(own_run, pictures, student, tmp_path):
    line = words(own_run, pictures, tmp_path / "student", *TINY, recipe="distill")
    run(*line, "max_steps=9")
    shutil.rmtree(own_run)
    run(*line)
    assert_same_checkpoint(student, tmp_path / "student")
    assert record(tmp_path / "student")["following"] == record(student)["following"]


def test_the_teacher_takes_what_it_has_seen_from_the_cache(finished_run, pictures, student, tmp_path, monkeypatch):
    monkeypatch.setattr(Extractor, "batches", None)
    run(*words(finished_run, pictures, tmp_path, *TINY, "images=40", "max_steps=1"))
    split = Split.read(tmp_path)
    assert len(split.trained) + len(split.held_out) == 40 and len(bank_of(tmp_path)) == len(split.trained)


@pytest.mark.slow
def test_ranks_share_the_bank_and_another_number_of_them_resumes(finished_run, pictures, student, tmp_path):
    line = words(finished_run, pictures, tmp_path, *TINY)
    run_on_ranks(3, *line, "max_steps=9")
    torch.testing.assert_close(bank_of(tmp_path), bank_of(student), atol=1e-4, rtol=0)
    run(*line)
    assert record(tmp_path)["following"]["cosine"] > 0.25


def test_a_student_resumes_on_the_tiles_of_its_teacher(tmp_path):
    scene = write_scene(tmp_path / "a.tif", noise(height=96, width=128))
    run(*train_words(scene, tmp_path / "teacher", "data.tile=16", "max_steps=1"))
    for steps in (1, 2):
        run(*words(tmp_path / "teacher", scene, tmp_path / "student", *TINY, f"max_steps={steps}"))
    assert load_encoder(tmp_path / "student").step == 2


def test_a_slow_student_is_not_advised_to_get_a_student(student, data, tmp_path, monkeypatch, caplog):
    run("classifier", "fit", student, f"data={data / 'val'}", f"out={tmp_path}", "folds=0")
    caplog.set_level("INFO", "dist_la")
    monkeypatch.setattr("dist_la.features.streaming._MANY_IMAGES", 50)
    monkeypatch.setattr("dist_la.features.streaming.time_one_view", lambda *_: 100)
    run("classifier", "predict", tmp_path, f"data={data / 'train'}", f"out={tmp_path / 'out.csv'}")
    assert "this will take" in caplog.text and "train distil" not in caplog.text


def test_an_unreadable_image_is_left_out(finished_run, pictures, tmp_path):
    shutil.copytree(pictures, tmp_path / "data")
    (tmp_path / "data" / "007.png").write_bytes(b"no picture")
    run(*words(finished_run, tmp_path / "data", tmp_path / "run", *TINY, "max_steps=7"))
    empty = ~bank_of(tmp_path / "run").any(dim=1).numpy()
    assert (
        Split.read(tmp_path / "run").trained[empty].tolist() == [7]
        and max(series(tmp_path / "run", "loss").values()) < 1.5
    )


def test_the_record_of_a_tuned_teacher_passes_to_its_student(data, finished_run, tmp_path):
    run("train", "tune", f"data={data / 'shards'}", f"init_from={finished_run}", f"out={tmp_path / 'tuned'}",
        "device=cpu", "keep_best=false", "max_steps=1")  # fmt: skip
    run(*words(tmp_path / "tuned", data / "shards", tmp_path / "student", *TINY, "max_steps=1"))
    learned = tuned_images_of(tmp_path / "tuned")
    assert len(learned) and torch.equal(tuned_images_of(tmp_path / "student"), learned)


@pytest.fixture(scope="module")
def default_student(finished_run, tmp_path_factory):
    """The default network, from random weights in place of a download."""
    pictures, out = tmp_path_factory.mktemp("many"), tmp_path_factory.mktemp("default")
    for number in range(400):
        smooth_picture(1000 + number, 24).save(pictures / f"{number}.png")
    run(*words(finished_run, pictures, out, *QUICK, "epochs=2", "optimizer.lr=0.01"))
    return out


@pytest.mark.slow
def test_a_classifier_on_the_student_notices_unfamiliar_images(default_student, pictures, tmp_path):
    (listed := tmp_path / "labels.csv").write_text(
        "key,label\n" + "".join(f"{n:03d}.png,c{n % 4}\n" for n in range(0, 160, 2))
    )
    classifier = dist_la.Classifier.fit(default_student, data=f"{listed}::{pictures}", out=tmp_path / "sorter", folds=0)
    encoder = load_encoder(default_student)
    kinds = [smooth_picture(100 + n, 24) for n in range(16)], [picture(n, size=(16, 16), noise=200) for n in range(16)]
    with torch.no_grad():
        usual, noise = (encoder(torch.stack([*map(encoder.transform, each)]))[:, -1] for each in kinds)
    assert noise.max() < least_familiarity(StoredClassifier.open(classifier)) < usual.median()


@pytest.mark.slow
def test_the_student_exports_to_onnx_in_8_bits(default_student, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    path = run("export", default_student, "format=onnx", "precision=int8", f"out={tmp_path}/a.onnx")
    encoder, images = load_encoder(default_student), [smooth_picture(100 + n, 24) for n in range(8)]
    (features,) = onnxruntime.InferenceSession(path).run(None, {"images": np.stack(images)})
    with torch.no_grad():
        exact = encoder(torch.stack([*map(encoder.transform, images)]))
    assert F.cosine_similarity(exact[:, :-1], torch.tensor(features[:, :-1])).min() > 0.95
    assert path.stat().st_size < 0.6 * sum(each.nbytes for each in encoder.state_dict().values())


@pytest.mark.slow
def test_the_student_serves_as_any_encoder(data, default_student, tmp_path):
    shards, start = f"data={data / 'shards'}", f"init_from={default_student}"
    run("train", "adapt", shards, start, f"out={tmp_path / 'adapted'}", "adapter.epochs=1")
    run("train", "tune", shards, start, f"out={tmp_path / 'tuned'}", "max_steps=1")
    transformer = ["model.backbone=timm:test_vit", "image.size=32", "max_steps=2"]
    run(*words(default_student, data / "shards", tmp_path / "second", *transformer))
    assert len(run("neighbours", default_student, next((data / "val").glob("*/*"))))
    page = run("report", default_student, f"out={tmp_path}/a.html").read_text("utf-8")
    assert record(default_student)["verdict"] in html.unescape(page)


@pytest.mark.parametrize(
    ("figures", "num_images", "expected"),
    [
        ((0.76, 0.78, 0.94), 500, "follows closely"),
        ((0.74, 0.76, 0.91), 500, "lose accuracy"),  # such a student lost five points on CIFAR-10
        ((0.5, 0.52, 0.7), 500, "epochs=20"),
        ((0.5, 0.8, 0.7), 500, "more images would help most"),
        ((0.5, 0.8, 0.7), 30_000, "images=30000"),
    ],
)
def test_the_verdict_says_what_would_help(figures, num_images, expected):
    settings = parse("train", "distil", "teacher=t", "data=x", "out=y", "epochs=10")
    named = dict(zip(("cosine", "cosine_in_training", "main_cosine"), figures, strict=True)) | {"images": 25}
    assert expected in in_words(named, 30, settings, num_images)


@pytest.mark.parametrize("setting", ["la.k=8", "method=la", "model.dim=8", "bank.mix=1", "second_view.enabled=true"])
def test_the_settings_of_other_losses_are_refused(setting):
    with pytest.raises(UsageError, match="has no effect"):
        parse("train", "distil", "teacher=t", "data=x", "out=y", setting)
