"""Train SimCLR from `lightly` for as long as a run of ours took, on its images, and compare kNN accuracy.

pip install ".[comparison]"
python -m tools.compare_simclr --run RUN --out runs/simclr

SimCLR has the run's backbone, whitening, view size and crop range, bf16 and channels-last, and lightly's views,
head and loss. Its optimiser and rate are chosen first, in short runs that are not counted, on held-out
training images.
"""

import math
import time

import numpy as np
import torch
import torch.nn.functional as F
from lightly.loss import NTXentLoss
from lightly.models.modules import SimCLRProjectionHead
from lightly.transforms import SimCLRTransform

import dist_la
from dist_la.config.arguments import parse
from dist_la.config.optimizer import OptimizerSettings
from dist_la.data.images.decode import decode
from dist_la.data.index import open_index
from dist_la.data.stream.plan import Route
from dist_la.data.stream.reader import read
from dist_la.encoders.encoder import Encoder
from dist_la.measures import knn
from dist_la.optim.optimizer import build_optimizer, set_rate
from dist_la.runtime.hardware import autocast
from dist_la.runtime.world import World
from dist_la.storage.metrics import read_metrics
from tools.measuring import arguments

_TRIAL_GALLERY, _TRIAL_QUERIES = 10_000, 5_000


def train(settings, pictures, choice, seconds, args):
    """`pictures` are decoded already, which spares SimCLR work that our run does in every epoch."""
    torch.manual_seed(args.seed)
    encoder = Encoder(settings.model.model_copy(update={"head": "none"}), settings.image).place(args.device)
    encoder.backbone.calibrate(torch.stack([encoder.transform(each) for each in pictures[:512]]).to(args.device))
    network = torch.nn.Sequential(encoder.backbone, SimCLRProjectionHead(encoder.backbone.num_features, 512, 128)).to(
        args.device
    )
    size, scale = settings.augment.size or settings.image.size, settings.augment.min_area
    views = SimCLRTransform(size, cj_strength=0.5, min_scale=scale, gaussian_blur=0)  # the paper's for CIFAR-10
    kind, rate = choice.split(":")
    optimizer = build_optimizer(network, OptimizerSettings(kind=kind, weight_decay=5e-4 if kind == "sgd" else 0.05))
    loss_function, start, step = NTXentLoss(args.temperature), time.perf_counter(), 0
    while (done := (time.perf_counter() - start) / seconds) < 1:
        if not (place := step % (len(pictures) // args.batch)):
            order = torch.randperm(len(pictures)).split(args.batch)
        pairs = [views(pictures[id]) for id in order[place].tolist()]
        images = torch.stack([view for column in zip(*pairs, strict=True) for view in column])
        set_rate(optimizer, float(rate) * min(1, (step := step + 1) / 40) * (1 + math.cos(math.pi * done)) / 2)
        with autocast(args.device, "auto"):
            embeddings = network(images.to(args.device, memory_format=torch.channels_last))
        optimizer.zero_grad()
        loss_function(*embeddings.float().chunk(2)).backward()
        optimizer.step()
    print(f"{choice}: {step * args.batch / len(pictures):.1f} epochs in {seconds:.0f} s", flush=True)
    if settings.model.whiten:
        encoder.whitening.fit(features(encoder.eval().backbone, encoder, pictures[:4096]))
    return encoder.eval()


@torch.no_grad()
def features(network, encoder, pictures):
    batches = (torch.stack([*map(encoder.transform, pictures[n : n + 250])]) for n in range(0, len(pictures), 250))
    return torch.cat([network(batch.to(encoder.mean.device)) for batch in batches])


def held_out_accuracy(encoder, pictures, labels):
    """The last of the pictures, which training did not see, against the first."""
    sets = []
    for ids in (torch.arange(_TRIAL_GALLERY), torch.arange(len(pictures))[-_TRIAL_QUERIES:]):
        vectors = features(encoder, encoder, [pictures[id] for id in ids]).cpu()
        sets.append(knn.Points(F.normalize(vectors), torch.tensor(labels[ids.numpy()]).long(), ids))
    return knn.accuracy(*sets, int(labels.max()) + 1, World())[knn.DEFAULT_K]["top1"]


def accuracy(encoder, out, settings):
    return dist_la.evaluate("knn", encoder, out=out, data={"train": settings.data.train, "val": settings.data.val})[
        "top1"
    ]


def main():
    choices = "sgd:0.3,adamw:0.004,muon:0.01,muon:0.03"
    args = arguments(__doc__, run=None, out=None, choices=choices, trial_seconds=60, temperature=0.2, batch=256, seed=0)
    if not (args.run and args.out) or args.out.exists():
        raise SystemExit("give --run, and an --out that does not exist yet")
    settings = parse(["train", str(args.run / "config.yaml")])[1]
    if not settings.data.val:
        raise SystemExit(f"{args.run} has no data.val to compare on")
    phases = [item for record in read_metrics(args.run) for item in record.items() if item[0].startswith("seconds/")]
    seconds = sum(value for name, value in phases if name != "seconds/knn")
    index = open_index(settings.data.train)
    order = np.random.default_rng(0).permutation(len(index))
    pictures = [decode(content) for _, content in read(index, Route.straight(index, order))]

    scores = dict.fromkeys(args.choices.split(","), 0)
    for choice in scores if len(scores) > 1 else ():
        trial = train(settings, pictures[:-_TRIAL_QUERIES], choice, args.trial_seconds, args)
        scores[choice] = held_out_accuracy(trial, pictures, index.labels[order])
        print(f"  {scores[choice]:.1f}% on held-out training images", flush=True)
    train(settings, pictures, max(scores, key=scores.get), seconds, args).save(args.out / "simclr.safetensors")
    theirs, ours = accuracy(args.out / "simclr.safetensors", args.out, settings), accuracy(args.run, args.run, settings)
    print(f"kNN accuracy after {seconds:.0f} s each: dist_la {ours:.1f}%, SimCLR {theirs:.1f}%")


if __name__ == "__main__":
    main()
