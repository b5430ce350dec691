"""`dist-la demo`: the whole pipeline on real images that need no download."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.datasets import load_digits

from dist_la.cli.commands import find_command
from dist_la.config import Location, Settings
from dist_la.encoders import knn
from dist_la.runtime.world import World
from dist_la.storage import files

_CANVAS, _DIGIT = 32, 18
_TEST_DIGITS, _TRAINING_COPIES = 500, 2


class DemoSettings(Settings):
    out: Location = Path("runs/demo")
    """The folder for the shards, the runs and the report."""


def demo(settings: DemoSettings) -> None:
    out, sets = settings.out, scattered_digits()
    for name, (images, labels) in sets.items():
        with TemporaryDirectory() as folder:
            for number, (image, label) in enumerate(zip(images, labels, strict=True)):
                Path(folder, str(label)).mkdir(exist_ok=True)
                Image.fromarray(image).save(Path(folder, str(label), f"{number}.png"))
            _run("pack", folder, out / "shards" / name, "shard_size=500")

    scores = {"raw pixels": _pixel_accuracy(sets)}
    data = [f"data.train={out / 'shards/train'}", f"data.val={out / 'shards/test'}"]
    for title, run, changes in [("untrained network", "untrained", ["max_steps=0"]), ("Local Aggregation", "la", [])]:
        _run("train", "demo", *data, f"out={out / run}", *changes)
        _run("eval", "knn", out / run)
        scores[title] = files.read_json(out / run / "eval/knn/results.json")["top1"]

    _run("eval", "linear", out / "la", "layers=conv1,conv2,conv3,pooled")
    _run("eval", "ncm", out / "la", "methods=ncm")
    _run("report", out / "la", f"out={out}")

    print(f"\nkNN accuracy on {_TEST_DIGITS} unseen digits")
    for title, score in scores.items():
        print(f"  {title:18} {score:5.1f}%")
    print(f"Open {out / 'report.html'} to see what it learned.")


def scattered_digits() -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """scikit-learn's digits (Alpaydin and Kaynak), each at a random place on a larger canvas.

    They are split first, so that no test digit has a copy among the training images.
    """
    digits, random = load_digits(), np.random.RandomState(0)
    test, train = np.split(random.permutation(len(digits.images)), [_TEST_DIGITS])
    sets = {}
    for name, chosen in {"train": train.repeat(_TRAINING_COPIES), "test": test}.items():
        images = np.zeros((len(chosen), _CANVAS, _CANVAS), np.uint8)
        for canvas, digit in zip(images, digits.images[chosen], strict=True):
            top, left = random.randint(_CANVAS - _DIGIT + 1, size=2)
            enlarged = Image.fromarray((digit * 255 / 16).astype(np.uint8)).resize((_DIGIT, _DIGIT))
            canvas[top : top + _DIGIT, left : left + _DIGIT] = np.asarray(enlarged)
        sets[name] = images, digits.target[chosen]
    return sets


def _pixel_accuracy(sets: dict[str, tuple[np.ndarray, np.ndarray]]) -> float:
    mean = sets["train"][0].mean(axis=0)
    train, test = (
        knn.Points(
            F.normalize(torch.tensor(images - mean).flatten(1).float()), torch.tensor(labels), torch.arange(len(labels))
        )
        for images, labels in sets.values()
    )
    return knn.accuracy(train, test, 10, World())[knn.DEFAULT_K]["top1"]


def _run(*words: object) -> None:
    command, rest = find_command([str(word) for word in words])
    command.run(command.parse(rest))
