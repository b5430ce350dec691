"""Time the neighbour step (search, loss and backward) against a dense one, faiss's search, and the bare product.

python -m tools.benchmarks.neighbours [--run RUN]
python -m tools.benchmarks.neighbours --large 10000000 --share 0.016    # against the exact search; needs 8 GB

The bank is synthetic and clustered. With --run it is a trained one: that run's embeddings of as many
augmented views of its images as make --rows. The sampled search looks at --share of the rows, with the `neighbours`
loss, so it does less work than the others and finds other neighbours.
"""

import faiss
import torch
import torch.nn.functional as F

from dist_la import MemoryBank, load_encoder, local_aggregation_loss
from dist_la.config.arguments import parse
from dist_la.data.images.augment import random_views
from dist_la.data.images.colour import to_float
from dist_la.data.images.views import CentreCrop
from dist_la.data.index import open_index
from dist_la.data.stream.loader import load
from dist_la.data.stream.plan import EpochSegment, Plan
from dist_la.runtime.hardware import autocast, has_bf16
from dist_la.runtime.world import World
from tools.benchmarks.measuring import PAPER_ROWS, arguments, clustered_bank, race, working_memory


@torch.no_grad()
def trained_bank(run, size, repeats, device):
    """Its labels only have to cost what real ones do: they are the signs of 15 random projections."""
    settings = parse(["train", str(run / "config.yaml")])[1]
    encoder, index, rows = load_encoder(run).place(device), open_index(settings.data.train), []
    plan = Plan(index, torch.arange(len(index)).numpy(), 250, EpochSegment(1, 1, 1, 0), key=None)
    with load(plan, CentreCrop(encoder.image), World(), 0) as batches:
        for step, batch in enumerate(batches):
            images = to_float(batch.images[0], device)
            for copy in range(-(-size // len(index))):
                views = encoder.normalise(random_views(images, settings.augment, (step, copy)))
                with autocast(device, "auto"):
                    rows.append(encoder.embed(views))
    rows = torch.cat(rows)
    bank = MemoryBank.from_rows(rows[torch.randperm(len(rows))[:size]], device)
    signs = [bank.rows @ torch.randn(rows.shape[1], 15, device=device) > 0 for _ in range(repeats)]
    return bank, torch.stack([(each << torch.arange(15, device=device)).sum(dim=1).int() for each in signs], dim=1).T


def dense_loss(embeddings, ids, bank, labels, k, temperature=0.07):
    scores, rows = (embeddings @ bank.rows.T).topk(k, sorted=False)
    close = (labels.T[rows] == labels.T[ids][:, None]).any(dim=2)
    weights = (scores / temperature).exp()
    return -((weights * close).sum(dim=1) / weights.sum(dim=1) + 1e-7).log().mean()


def sampled_step(bank, labels, args):
    ids = torch.randint(bank.size, (1 + args.rounds, args.batch), device=args.device)
    queries = F.normalize(bank.rows[ids] + 0.05 * torch.randn_like(bank.rows[ids]), dim=2)

    def step(number):
        embeddings, subset = queries[number].clone().requires_grad_(), bank.subset(args.share, number)
        local_aggregation_loss(
            embeddings, ids[number], bank, labels, args.k, loss="neighbours", subset=subset
        ).backward()

    return step


def main():
    sizes = {"rows": PAPER_ROWS, "large": 0, "dim": 128, "batch": 128, "k": 4096, "repeats": 10, "rounds": 7}
    args = arguments(__doc__, run=None, share=0.125, **sizes)
    if args.run:
        bank, labels = trained_bank(args.run, args.rows, args.repeats, args.device)
    else:
        bank, labels = clustered_bank(args.rows, args.dim, args.repeats, args.device)
    all_ids = torch.randint(args.rows, (1 + args.rounds, args.batch), device=args.device)
    queries = F.normalize(bank.rows[all_ids] + 0.05 * torch.randn_like(bank.rows[all_ids]), dim=2)
    found = {local_aggregation_loss: {}, dense_loss: {}}

    def step(loss_function, number):
        embeddings = queries[number].clone().requires_grad_()
        loss = loss_function(embeddings, all_ids[number], bank, labels, args.k)
        loss.backward()
        found[loss_function][number] = loss.detach(), embeddings.grad

    contenders = {"dist_la": lambda n: step(local_aggregation_loss, n), "dense": lambda n: step(dense_loss, n)}
    if args.large:
        large = sampled_step(*clustered_bank(args.large, args.dim, args.repeats, args.device), args)
        race({"exact": contenders["dist_la"], f"sampled, {args.large} rows": large}, args.rounds, args.device)
        return
    for name, work in contenders.items():
        work(0)
        print(f"{name} needs {working_memory(lambda work=work: work(0), args.device) / 1e9:.2f} GB")
    if args.device.type == "cpu":  # on a GPU, faiss finds at most 2,048 neighbours
        index = faiss.IndexFlatIP(bank.rows.shape[1])
        index.add(bank.rows.numpy())
        contenders["faiss IndexFlatIP, the search alone"] = lambda n: index.search(queries[n].numpy(), args.k)
    if has_bf16(args.device):
        tiles = bank.rows.bfloat16().split(8192 if args.device.type == "cpu" else args.rows)
        contenders["the bf16 product alone"] = lambda n: [(tile @ queries[n].T.bfloat16()).shape for tile in tiles]
    contenders["dist_la, sampled"] = sampled_step(bank, labels, args)
    seconds = race(contenders, args.rounds, args.device)
    print(f"the sampled step is {seconds['dense'] / seconds['dist_la, sampled']:.1f}× as fast as the dense one")
    pairs = [(ours, found[dense_loss][number]) for number, ours in found[local_aggregation_loss].items()]
    print(f"largest loss difference {max(abs(a[0] - b[0]) for a, b in pairs):.1e}")
    print(f"largest relative gradient difference {max((a[1] - b[1]).norm() / b[1].norm() for a, b in pairs):.1e}")


if __name__ == "__main__":
    main()
