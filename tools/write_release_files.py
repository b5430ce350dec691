"""Write one tiny file of every format, and what this version reads from each: python -m tools.write_release_files

Run it on a release, and commit the archive. tests/released/test_formats.py opens it with every later version.
"""

import csv
import json
import os
import shutil
import signal
import tarfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image

import dist_la
from dist_la.classifiers import save_estimator
from dist_la.config import arguments
from dist_la.data.stream.cursor import Cursor
from dist_la.jobs import calling
from dist_la.storage.files import FORMAT

ROOT = Path("/tmp/dist_la-release")  # run folders name their data by this path, which the test replaces
COLOURS = {"blue": (90, 100, 150), "green": (95, 145, 100), "red": (150, 95, 90)}
SMALL = "image.size=16 model.widths=8,16 model.dim=8 device=cpu precision=fp32"
TRAIN = f"{SMALL} augment.size=16 batch_size=8 epochs=3 la.k=8 clustering.num_clusters=4 clustering.repeats=2"
RUNS = {
    "nce": f"cifar10-paper data.train=shards data.val=val {TRAIN} ir_epochs=2 ir.loss=nce ir.negatives=16",
    "cifar10": f"cifar10 data.train=train data.val=val {TRAIN} ir_epochs=1",
    "auto": f"auto data.train=train {TRAIN} ir_epochs=1",
    "adapt": f"adapt data.train=train init_from=encoder.safetensors {TRAIN}",
}
STREAM = f"scr-cifar10 data.train=shards data.val=val tasks=3 model.backbone=small memory=12 batch_size=4 {SMALL}"
PROBE = "linear runs/finished recipe=pooled epochs=2 batch_size=8 rates=0.1"


def run(line):
    calling.run(*arguments.parse(line.split()))


def run_until(line, owner, method, calls):
    """Send the job SIGTERM in the given call of a method."""
    original, count = getattr(owner, method), iter(range(1, 1000))

    def counted(*args):
        if next(count) == calls:
            os.kill(os.getpid(), signal.SIGTERM)
        return original(*args)

    with patch.object(owner, method, counted), suppress(dist_la.Stopped):
        run(line)


def write_images():
    random = np.random.default_rng(0)
    for split, count in {"train": 10, "val": 3}.items():
        for name, colour in COLOURS.items():
            (folder := Path(split, name)).mkdir(parents=True)
            for number in range(count):
                coarse = random.normal(colour, 40, (4, 4, 3)).clip(0, 255).astype(np.uint8)
                Image.fromarray(coarse).resize((20, 16)).save(folder / f"{number}.png")


def write_torchvision_export():
    """Its weights repeat, so that 45 MB of them compress to almost nothing."""
    run(f"train imagenet-resnet18 data.train=train out=large {TRAIN} ir_epochs=1 max_steps=0")
    encoder = dist_la.load_encoder("large")
    with torch.no_grad():
        for weight in (each for each in encoder.parameters() if each.ndim == 4):
            weight.copy_(weight.flatten()[torch.arange(weight.numel()) % 101].view_as(weight))
    encoder.save(Path("large/repeating.safetensors"))
    run("export large/repeating.safetensors format=torchvision out=torchvision.safetensors")
    shutil.rmtree("large")


def features_of(name, pictures):
    encoder = dist_la.load_encoder(name)
    with torch.no_grad():
        return encoder(torch.stack([encoder.transform(picture) for picture in pictures]))[:, :8].tolist()


def predictions_of(classifier, out):
    run(f"classifier predict {classifier} data=val out={out}")
    return list(csv.DictReader(Path(out).read_text(encoding="utf-8-sig").splitlines()))


def write_adapted_classifiers(expected):
    """One on the `adapt` run that was stopped midway, and one that has gained a class since it was fitted."""
    run("classifier fit runs/adapt data=train out=classifiers/adapt")
    run("classifier eval classifiers/adapt data=val")
    shutil.copytree("train", "first", ignore=shutil.ignore_patterns("red"))
    shutil.copytree("train/red", "later/red")
    run("classifier fit runs/adapt data=first out=classifiers/added")
    run("classifier add classifiers/added data=later")
    for name in ("adapt", "added"):
        expected["classifiers"][name] = predictions_of(f"classifiers/{name}", f"{name}.csv")
    run("suggest classifiers/adapt data=val count=3 out=round")


def write_all():
    write_images()
    write_torchvision_export()
    pictures = [Image.open(path) for path in sorted(Path("val").glob("*/*.png"))]
    run("pack train shards shard_size=16")
    run(f"train {RUNS['cifar10']} out=runs/finished")
    run("export runs/finished out=encoder.safetensors")
    run("eval knn runs/finished")
    run("embed runs/finished data=train out=features")
    run_until(f"eval {PROBE}", Cursor, "advance", 3)

    expected = {"features": {}, "finished": {}, "classifiers": {}, "estimators": {}}
    for name, line in RUNS.items():
        run_until(f"train {line} out=runs/{name}", Cursor, "count_step", 4)
        run(f"train {line} out=unbroken/{name}")
        expected["finished"][name] = features_of(f"unbroken/{name}", pictures)
    run_until(f"online {STREAM} out=runs/online", dist_la.OnlineLearner, "learn", 5)
    run(f"online {STREAM} out=unbroken/online")
    expected["finished"]["online"] = features_of("unbroken/online", pictures)
    learner = dist_la.OnlineLearner.load("unbroken/online")
    learner.save("learner.safetensors")
    expected["learner"] = learner.predict(pictures).tolist()
    shutil.rmtree("unbroken")
    runs = [f"runs/{name}" for name in ("finished", "nce", "adapt", "online")]
    for name in (*runs, "encoder.safetensors", "torchvision.safetensors"):
        expected["features"][name] = features_of(name, pictures)

    x, y = np.load("features/features.npy"), np.arange(30) // 10
    Path("estimators").mkdir()
    for method in ("ncm", "ncmml", "ncmc", "lmnn"):
        run(f"classifier fit runs/finished data=train method={method} out=classifiers/{method}")
        expected["classifiers"][method] = predictions_of(f"classifiers/{method}", f"{method}.csv")
        estimator = getattr(dist_la, method.upper())(random_state=0).fit(x[::2], y[::2])
        save_estimator(estimator, Path(f"estimators/{method}.safetensors"))
        expected["estimators"][method] = estimator.predict_proba(x[1::2]).tolist()
    write_adapted_classifiers(expected)
    Path("expected.json").write_text(json.dumps(expected))


def without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    archive = Path(__file__).absolute().parents[1] / f"tests/released/format-{FORMAT}.tar.xz"
    ROOT.mkdir()
    os.chdir(ROOT)
    os.environ["DIST_LA_CACHE"] = str(ROOT / "cache")
    torch.set_num_threads(1)
    write_all()
    for folder in ROOT.glob("runs/*/tensorboard"):  # TensorBoard's own format, named after the machine
        shutil.rmtree(folder)
    with tarfile.open(archive, "w:xz") as tar:
        tar.add(ROOT, ".", filter=without_owner)
    shutil.rmtree(ROOT)
