"""Time the clustering against the paper's procedure: faiss, 20 iterations from random rows, H times.

python -m tools.benchmark_clustering --run RUN    # consecutive epochs of a run with evaluate.every_epochs=1
python -m tools.benchmark_clustering              # one iteration at the paper's size
"""

import faiss
import torch
from sklearn.metrics import adjusted_rand_score

from dist_la import cluster
from dist_la.bank.clustering import warm_starts
from dist_la.bank.lloyd import Lloyd, means_of, random_rows
from dist_la.bank.storage import load_bank
from dist_la.config import read_yaml
from dist_la.runtime.world import World
from dist_la.storage.checkpoints import list_checkpoints
from tools.measuring import PAPER_ROWS, arguments, clustered_bank, race, spread, timed


def judge(bank, labels, num_clusters):
    """The mean objective, and how much each clustering agrees with the next (the adjusted Rand index)."""
    objective = sum(means_of(bank, each, num_clusters, (0,)).objective for each in labels) / len(labels)
    pairs = zip(labels[:-1].cpu(), labels[1:].cpu(), strict=True)
    return objective, sum(adjusted_rand_score(*pair) for pair in pairs) / (len(labels) - 1)


def over_epochs(args):
    """Ours clusters every epoch, each time from the one before. The paper's is run on every `--every`-th.

    The first `--skip` checkpoints are left out: the bank is young then, and a run would not cluster it.
    """
    config, labels, ratios = read_yaml(args.run / "config.yaml"), None, []
    sizes = int(config["clustering"]["num_clusters"]), max(2, int(config["clustering"]["repeats"]))
    checkpoints = list_checkpoints(args.run / "checkpoints")[args.skip :]
    if len(checkpoints) <= args.every:
        raise SystemExit(f"{args.run} has too few checkpoints. Train with evaluate.every_epochs=1")
    print(f"m, H = {sizes}. Each triple is seconds, objective, agreement between the clusterings")
    for number, checkpoint in enumerate(checkpoints):
        bank, _ = load_bank(checkpoint, World(device=args.device))
        start = warm_starts(labels, args.skip + number) if number else None
        methods = {"sharded": {"backend": "sharded", "start": start}} | ({} if number % args.every else {"paper": {}})
        line, seconds = checkpoint.name + (", warm" if number else ", cold"), []
        for name, options in methods.items():
            spent, found = timed(lambda b=bank, n=number, o=options: cluster(b, *sizes, seed=n, **o), args.device)
            labels = found.labels if name == "sharded" else labels
            line += "   {}: {:.2f}, {:.4f}, {:.3f}".format(name, spent, *judge(bank, found.labels, sizes[0]))
            seconds.append(spent)
        ratios += [seconds[1] / seconds[0]] if number and len(seconds) > 1 else []
        print(line, flush=True)
    print(f"after its first epoch, ours is {spread(ratios, '.1f')} × as fast")


def one_iteration(args):
    bank, _ = clustered_bank(args.rows, 128, 1, args.device)
    centroids, lloyd, rows = random_rows(bank, args.clusters, (0,)), Lloyd(bank), bank.rows.cpu().numpy()
    index = faiss.IndexFlatL2(128)
    if args.device.type == "cuda":
        resources = faiss.StandardGpuResources()
        index = faiss.index_cpu_to_gpu(resources, torch.cuda.current_device(), index)
    index.add(centroids.cpu().numpy())
    contenders = {
        "sharded": lambda _: means_of(bank, lloyd.assign(centroids), args.clusters, (0,)),
        "faiss, the assignment alone": lambda _: index.search(rows, 1),
    }
    race(contenders, args.rounds, args.device, warm_up=args.device.type == "cuda")


if __name__ == "__main__":
    args = arguments(__doc__, run=None, skip=2, every=1, rows=PAPER_ROWS, clusters=30_000, rounds=1)
    (over_epochs if args.run else one_iteration)(args)
