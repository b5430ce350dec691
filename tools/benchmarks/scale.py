"""Measure a rank's memory and the bytes that it sends in a step, on real CPU ranks: python -m tools.benchmarks.scale

The step is the search, the loss and the bank's update, with a fixed batch over all ranks. The bytes are all that
crossed the loopback interface meanwhile, with TCP's headers, so keep other local traffic away.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import torch.nn.functional as F

from dist_la import MemoryBank, local_aggregation_loss
from dist_la.config import JobSettings
from dist_la.runtime.context import job_context
from tools.benchmarks.measuring import PAPER_ROWS, arguments, clustered_bank, held_memory, working_memory
from tools.ranks import Ranks


def loopback_bytes():
    (line,) = (line for line in Path("/proc/net/dev").read_text().splitlines() if line.strip().startswith("lo:"))
    return int(line.split(":")[1].split()[0])


def measure(folder, batch, steps):
    """One rank's bytes: held with the bank, needed by a step beside that, and sent in a step."""
    with job_context(JobSettings(device="cpu")) as context:
        world = context.world

        def own_part(size):
            rows, labels = (np.load(folder / f"{name}.npy", mmap_mode="r")[:size] for name in ("rows", "labels"))
            return MemoryBank.from_rows(rows), torch.tensor(labels[world.rank :: world.size]).T

        def step():
            local = torch.randperm(len(bank.rows))[: batch // world.size]
            embeddings = F.normalize(bank.rows[local] + 0.05 * torch.randn(len(local), 128)).requires_grad_()
            local_aggregation_loss(embeddings, local * world.size + world.rank, bank, labels).backward()
            bank.update(local * world.size + world.rank, embeddings)

        bank, labels = own_part(20_000)
        step()  # loads the libraries' code
        del bank, labels
        before = held_memory()
        bank, labels = own_part(None)
        bank.nearest(bank.fetch(torch.arange(1)), 1)  # the first search builds the screen
        held, working = held_memory() - before, working_memory(step, world.device)
        world.barrier()
        start = loopback_bytes()
        for _ in range(steps):
            step()
        world.barrier()
        return held, working, (loopback_bytes() - start) / steps / world.size


def main():
    args = arguments(__doc__, rows=PAPER_ROWS, ranks="1,2,4,8", batch=128, steps=3)
    print("rows, ranks, MB that the fullest rank holds and works in, MB that the average rank sends in a step")
    for size in (args.rows // 10, args.rows):
        with TemporaryDirectory() as folder:
            bank, labels = clustered_bank(size, 128, 10, "cpu")
            np.save(f"{folder}/rows.npy", bank.rows.numpy())
            np.save(f"{folder}/labels.npy", labels.T.numpy())
            for count in map(int, args.ranks.split(",")):
                with Ranks(count, measure, Path(folder), args.batch, args.steps) as ranks:
                    print("{:9} {:2} {:8.1f} {:8.1f} {:8.3f}".format(size, count, *np.max(ranks.results(), 0) / 1e6))


if __name__ == "__main__":
    main()
