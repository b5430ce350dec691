"""What Local Aggregation adds to training, with its share of the clustering.

python -m tools.benchmark_step              # a step at the paper's sizes against a supervised one; meant for a GPU
python -m tools.benchmark_step --run RUN    # that run's own epochs with LA against those before, from its metrics
"""

import math
import statistics
from collections import defaultdict

import torch
import torch.nn.functional as F

from dist_la import cluster, local_aggregation_loss
from dist_la.data.views import ImageSettings
from dist_la.encoders.encoder import Encoder
from dist_la.models.build import ModelSettings
from dist_la.runtime.hardware import autocast
from dist_la.storage.metrics import read_metrics
from tools.measuring import PAPER_ROWS, arguments, clustered_bank, race, spread, timed


def epochs_of(run):
    """Without the monitor, the whitening and the checkpoints, which cost both alike and would flatter the ratio."""
    phases, aggregating = defaultdict(lambda: defaultdict(float)), set()
    for record in read_metrics(run):
        epoch = math.ceil(record["epoch"])
        aggregating |= {epoch} if "losses/aggregation" in record else set()
        for name, value in record.items():
            if name.startswith("seconds/") and name not in ("seconds/knn", "seconds/checkpoint", "seconds/whitening"):
                phases[epoch][name.removeprefix("seconds/")] += value
    if not set() < aggregating < set(phases):
        raise SystemExit(f"{run} needs epochs both without and with Local Aggregation")
    totals, relative = [], []
    for title, chosen in {"IR": phases.keys() - aggregating, "LA": aggregating}.items():
        epochs = [phases[epoch] for epoch in chosen]
        totals.append([sum(each.values()) for each in epochs])
        relative.append([sum(each.values()) / (each["forward"] + each["backward"]) for each in epochs])
        parts = ", ".join(f"{name} {statistics.mean(each[name] for each in epochs):.1f}" for name in epochs[-1])
        print(f"{len(epochs)} {title} epochs of {spread(totals[-1], '.1f')} s: {parts}")
    for title, (ir, la) in {"in seconds": totals, "each in units of its own network time": relative}.items():
        print(f"LA / IR, {title}: {statistics.mean(la) / statistics.mean(ir):.2f}")


def against_supervised(args):
    device, torch.backends.cudnn.benchmark = args.device, True
    bank, labels = clustered_bank(args.rows, 128, args.repeats, device)
    images = torch.randn(args.batch, 3, args.size, args.size).to(device, memory_format=torch.channels_last)
    ids = torch.randint(args.rows, (args.batch,), device=device)

    def aggregation(outputs):
        # An untrained network would ask about one empty place, so the queries are put where real ones lie.
        embeddings = F.normalize(bank.rows[ids] + 0.5 * F.normalize(outputs))
        loss = local_aggregation_loss(embeddings, ids, bank, labels)
        bank.update(ids, embeddings)
        return loss

    def steps(dim, loss_function):
        encoder = Encoder(ModelSettings(backbone=args.backbone, dim=dim), ImageSettings()).place(device)
        network = torch.nn.Sequential(encoder, encoder.head)
        network = torch.compile(network) if args.compile else network
        optimizer = torch.optim.SGD(encoder.parameters(), 0.003, momentum=0.9, fused=True)

        def take(_):
            for _ in range(args.steps):
                with autocast(device, "auto"):
                    outputs = network(images)
                optimizer.zero_grad()
                loss_function(outputs.float()).backward()
                optimizer.step()

        return take

    contenders = {"supervised": steps(1000, lambda x: F.cross_entropy(x, ids % 1000)), "LA": steps(128, aggregation)}
    supervised, ours = (each / args.steps for each in race(contenders, args.rounds, device).values())
    for backend in ("sharded", "faiss"):
        seconds, _ = timed(lambda b=backend: cluster(bank, args.clusters, backend=b), device)
        share = seconds * args.repeats * args.batch / args.rows
        print(
            f"with {backend} from random rows ({seconds:.1f} s a repeat), LA costs {(ours + share) / supervised:.3f}×"
        )


if __name__ == "__main__":
    sizes = {"rows": PAPER_ROWS, "clusters": 30_000, "repeats": 10, "batch": 128, "size": 224, "steps": 20, "rounds": 5}
    args = arguments(__doc__, run=None, backbone="resnet50", compile=False, **sizes)
    epochs_of(args.run) if args.run else against_supervised(args)
