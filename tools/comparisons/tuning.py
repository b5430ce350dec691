"""Compare `tune` and `classifier fit`, on all labels, with a frozen network and with plain fine-tuning.

    python -m tools.comparisons.tuning eurosat/train eurosat/test work/eurosat [--marks] [settings of tune ...]

Both sets are folders with one folder for each class. `--marks` makes another task of their tiles: it draws a small
spot on a third of them and a scratch on another third, and those are the classes.

The frozen peer is that of `labelling.py`, whose work folder can be shared. The script fine-tunes ResNet-18 at 64 px,
in bf16 where the CPU has it. It trains at three rates, and keeps the network that is best on a held-out tenth.
Our time is that of the two commands with an empty cache, from start to exit. The script's leaves out its imports.

The work folder keeps the run, the features and the results, and a second call does only what is missing.
"""

import argparse
import logging
import math
import os
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from sklearn.exceptions import ConvergenceWarning
from torchvision.transforms import v2

import dist_la
from dist_la.runtime.hardware import has_bf16
from tools.comparisons.labelling import accuracy, classes_of, cpu_seconds, kept, keys_in, measure_peer, peer_pass

MARKS, MARKED_IMAGES = ("clean", "scratch", "spot"), (1500, 600)
SIZE, BATCH_SIZE, VIEWS, RATES = 64, 32, 10_000, (1e-3, 3e-3, 9e-3)


def draw_marks(tiles, out, count, seed):
    """Marks are 60 to 100 levels lighter or darker than their tile: spots 3 to 5 px wide, scratches 7 to 12 px long."""
    random = np.random.default_rng(seed)
    for number, key in enumerate(random.permutation(keys_in(tiles))[:count]):
        tile, mark = Image.open(tiles / key).convert("RGB"), MARKS[number % len(MARKS)]
        mask = Image.new("L", (4 * tile.width, 4 * tile.height))
        centre, angle = random.uniform(0.15, 0.85, 2) * mask.size, random.uniform(0, math.pi)
        if mark == "spot":
            ImageDraw.Draw(mask).circle(tuple(centre), random.uniform(6, 10), fill=255)
        elif mark == "scratch":
            reach = random.uniform(14, 24) * np.array([math.cos(angle), math.sin(angle)])
            ImageDraw.Draw(mask).line([*(centre - reach), *(centre + reach)], fill=255, width=4)
        change = np.asarray(mask.reduce(4))[..., None] / 255 * random.uniform(60, 100) * random.choice([-1, 1])
        (out / mark).mkdir(parents=True, exist_ok=True)
        Image.fromarray((np.asarray(tile) + change).clip(0, 255).astype(np.uint8)).save(out / mark / f"{number}.png")
    return out


def pixels_of(folder):
    resize = v2.Compose([v2.RGB(), v2.Resize((SIZE, SIZE)), v2.PILToTensor()])
    return torch.stack([resize(Image.open(folder / key)) for key in keys_in(folder)])


def fine_tune(x, y, rate):
    """Returns a function from uint8 images to their classes' numbers."""
    torch.manual_seed(0)
    network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=int(y.max()) + 1)
    network = network.to(memory_format=torch.channels_last)
    augment = v2.Compose([v2.RandomCrop(SIZE, padding=4, padding_mode="reflect"), v2.RandomHorizontalFlip()])
    normalise = v2.Normalize(network.pretrained_cfg["mean"], network.pretrained_cfg["std"])
    optimizer = torch.optim.AdamW(network.parameters(), rate, weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=VIEWS // BATCH_SIZE, pct_start=0.1)

    def logits(images):
        with torch.autocast("cpu", enabled=has_bf16(torch.device("cpu"))):
            return network(normalise(images / 255).contiguous(memory_format=torch.channels_last)).float()

    order = torch.cat([torch.randperm(len(x)) for _ in range(VIEWS // len(x) + 1)])
    for rows in order.split(BATCH_SIZE)[: VIEWS // BATCH_SIZE]:
        optimizer.zero_grad()
        F.cross_entropy(logits(torch.stack([*map(augment, x[rows])])), y[rows], label_smoothing=0.1).backward()
        optimizer.step()
        schedule.step()
    network.eval().requires_grad_(False)
    return lambda images: torch.cat([logits(part).argmax(dim=1) for part in images.split(128)])


def measure_script(train, test):
    began = time.process_time()
    classes, codes = np.unique(classes_of(keys_in(train)), return_inverse=True)
    x, y = pixels_of(train), torch.from_numpy(codes)
    held, rest = torch.from_numpy(np.random.default_rng(0).permutation(len(x))).tensor_split([len(x) // 10])
    networks = {rate: fine_tune(x[rest], y[rest], rate) for rate in RATES}
    right = {rate: int((predict(x[held]) == y[held]).sum()) for rate, predict in networks.items()}
    seconds, best = time.process_time() - began, networks[max(RATES, key=right.get)]
    top1 = accuracy(classes[best(pixels_of(test)).numpy()], keys_in(test))
    return {"top1": top1, "seconds": seconds, "held-out images right, by rate": right}


def measure_frozen(train, test, work, bf16):
    each = kept(work / "peer-seconds.json", lambda: peer_pass([train / key for key in keys_in(train)[:48]])[1])
    return {
        "top1": measure_peer(train, test, 1, work, bf16, per_class=())["all"][0],
        "seconds": each * len(keys_in(train)),
    }


def measure_tuned(train, test, work, changes):
    os.environ["DIST_LA_CACHE"], run, sorter = str(work / "cache"), work / "run", work / "sorter"
    seconds = []
    for words in (["train", "tune", f"out={run}", *changes], ["classifier", "fit", run, f"out={sorter}", "folds=0"]):
        began = cpu_seconds()
        subprocess.run([sys.executable, "-m", "dist_la", *words, f"data={train}"], check=True)
        seconds.append(cpu_seconds() - began)
    found = dist_la.Classifier.load(sorter).evaluate(data=test)
    figures = {name: found[name] for name in ("top1", "tested", "mean_probability")}
    return figures | {"seconds": sum(seconds), "of them fit": seconds[1]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("inputs", nargs="+", help="TRAIN TEST WORK [key=value ...]")
    parser.add_argument("--marks", action="store_true", help="draw marks on the images, and classify those")
    parser.add_argument(
        "--bf16", action="store_true", help="compute the peer's features in bf16. Its time stays fp32's"
    )
    args = parser.parse_intermixed_args()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore", ConvergenceWarning)
    (train, test, work), changes = (Path(each).absolute() for each in args.inputs[:3]), args.inputs[3:]
    work.mkdir(parents=True, exist_ok=True)
    if args.marks:
        train, test = map(draw_marks, (train, test), (work / "train", work / "test"), MARKED_IMAGES, (0, 1))
    name = "-".join(["tune", *changes]).replace("/", "_")
    sides = {
        "script": lambda: measure_script(train, test),
        name: lambda: measure_tuned(train, test, work / name, changes),
        "frozen": lambda: measure_frozen(train, test, work, args.bf16),
    }
    for side, measure in sides.items():
        print(f"{side}: {kept(work / f'{side}.json', measure)}", flush=True)


if __name__ == "__main__":
    main()
