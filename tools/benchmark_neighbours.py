"""Time the neighbour step (search, loss and backward) against a dense one, at the paper's size by default.

Run it from the checkout: python -m tools.benchmark_neighbours
"""

import argparse
import statistics
import time

import torch
import torch.nn.functional as F

from dist_la import MemoryBank, local_aggregation_loss
from dist_la.runtime.hardware import describe
from tools.measuring import working_memory


def clustered_bank(size, dim, repeats, device):
    """Rows in 1,000 broad groups of 30 tight ones, and labels that follow the tight groups loosely."""
    fine = torch.randint(30_000, (size,))
    centres = torch.randn(1000, dim).repeat_interleave(30, dim=0) + 0.7 * torch.randn(30_000, dim)
    rows = torch.cat([centres[part] + 0.7 * torch.randn(len(part), dim) for part in fine.split(1 << 16)])
    labels = (fine[:, None] + torch.randint(2, (size, repeats))).int()
    return MemoryBank.from_rows(rows, device), labels.to(device).T


def dense_loss(embeddings, ids, bank, labels, k, temperature=0.07):
    scores, rows = (embeddings @ bank.rows.T).topk(k, sorted=False)
    close = (labels.T[rows] == labels.T[ids][:, None]).any(dim=2)
    weights = (scores / temperature).exp()
    return -((weights * close).sum(dim=1) / weights.sum(dim=1) + 1e-7).log().mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"rows": 1_281_167, "dim": 128, "batch": 128, "k": 4096, "repeats": 10, "rounds": 7}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    torch.manual_seed(0)
    bank, labels = clustered_bank(args.rows, args.dim, args.repeats, args.device)

    def step(loss_function, seed):
        torch.manual_seed(seed)
        ids = torch.randint(args.rows, (args.batch,), device=args.device)
        embeddings = F.normalize(bank.rows[ids] + 0.05 * torch.randn_like(bank.rows[ids])).requires_grad_()
        start = time.perf_counter()
        loss = loss_function(embeddings, ids, bank, labels, args.k)
        loss.backward()
        gradient = embeddings.grad.cpu()
        return time.perf_counter() - start, loss.item(), gradient

    methods = {"dist_la": local_aggregation_loss, "dense": dense_loss}
    memory = {name: working_memory(lambda f=f: step(f, 0), args.device) for name, f in methods.items()}
    rounds = [{name: step(f, seed) for name, f in methods.items()} for seed in range(args.rounds)]
    print(describe(args.device))
    median = {}
    for name in methods:
        seconds = [results[name][0] for results in rounds]
        median[name] = statistics.median(seconds)
        print(f"{name:8} {median[name]:.3f} s ({min(seconds):.3f} to {max(seconds):.3f}), {memory[name] / 1e9:.2f} GB")
    pairs = [(results["dist_la"], results["dense"]) for results in rounds]
    print(f"speed-up {median['dense'] / median['dist_la']:.2f}×")
    print(f"largest loss difference {max(abs(a[1] - b[1]) for a, b in pairs):.1e}")
    print(f"largest relative gradient difference {max((a[2] - b[2]).norm() / b[2].norm() for a, b in pairs):.1e}")


if __name__ == "__main__":
    main()
