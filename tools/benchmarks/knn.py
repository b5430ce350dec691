"""The kNN vote on stored features, against faiss's exact search alone: python -m tools.benchmarks.knn

`--gallery` and `--queries` are folders that `embed` has written.
"""

import faiss
import numpy as np
import torch
import torch.nn.functional as F

from dist_la import MemoryBank
from dist_la.config.evaluate import DEFAULT_K
from dist_la.measures import knn
from dist_la.runtime.world import World
from tools.benchmarks.measuring import arguments, race


def main():
    args = arguments(__doc__, gallery=None, queries=None, rounds=1)
    gallery, queries = (
        F.normalize(torch.from_numpy(np.load(folder / "features.npy"))) for folder in (args.gallery, args.queries)
    )
    print(f"{len(queries):,} queries among {len(gallery):,} rows of {gallery.shape[1]}, K = {DEFAULT_K}")
    index, found = faiss.IndexFlatIP(gallery.shape[1]), {}
    index.add(gallery.numpy())

    def points(vectors):
        return knn.Points(vectors, torch.arange(len(vectors)) % 100, torch.arange(len(vectors)))

    contenders = {
        "dist_la, with the vote": lambda _: knn.top_accuracy(points(gallery), points(queries), 100, World()),
        "faiss IndexFlatIP": lambda _: found.update(ids=index.search(queries.numpy(), DEFAULT_K)[1]),
    }
    race(contenders, args.rounds, torch.device("cpu"), warm_up=0)
    ours = MemoryBank(gallery, len(gallery), World(), fixed=True).nearest(queries[:512], DEFAULT_K).row
    same = np.mean([np.isin(own, theirs).mean() for own, theirs in zip(ours.numpy(), found["ids"], strict=False)])
    print(f"{same:.3%} of the first queries' neighbours are the same")


if __name__ == "__main__":
    main()
