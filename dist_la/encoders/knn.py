"""The weighted kNN vote, over a gallery that stays sharded."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dist_la.bank.memory import MemoryBank
from dist_la.bank.screen import screen_for
from dist_la.bank.search import search
from dist_la.bank.selection import keep_best
from dist_la.runtime.progress import Progress
from dist_la.runtime.watchdog import enter_phase
from dist_la.runtime.world import World

DEFAULT_K, DEFAULT_TEMPERATURE = 200, 0.07
_QUERIES_AT_ONCE = 512


@dataclass(frozen=True)
class Points:
    """This rank's part of a set."""

    vectors: Tensor  # [n, D]
    labels: Tensor  # [n] negative where there is none
    ids: Tensor  # [n]

    @classmethod
    def of_bank(cls, bank: MemoryBank, labels: np.ndarray) -> "Points":
        """`labels` are those of all N images."""
        ids = np.arange(bank.world.rank, bank.size, bank.world.size)
        return cls(bank.rows, *(torch.from_numpy(each).to(bank.rows.device, torch.long) for each in (labels[ids], ids)))

    def where(self, mask: Tensor) -> "Points":
        return Points(self.vectors[mask], self.labels[mask], self.ids[mask])


def votes(
    gallery: Points,
    queries: Points,
    num_classes: int,
    world: World,
    ks: Sequence[int],
    temperature: float,
    same_set: bool = False,
) -> Iterator[tuple[Points, dict[int, Tensor]]]:
    """Chunks of all ranks' queries, with their votes [B, classes] for each K, from one search. Every rank calls this.

    The gallery's vectors must have unit length. With `same_set`, an image does not vote for itself.
    """
    counts = world.stack(torch.tensor([len(gallery.ids), len(queries.ids)], device=world.device))
    total, most_queries = int(counts[:, 0].sum()), int(counts[:, 1].max())
    screen, step = screen_for(gallery.vectors), max(1, _QUERIES_AT_ONCE // world.size)
    for start in range(0, most_queries, step):
        enter_phase("kNN")
        columns = (queries.vectors, queries.labels, queries.ids)
        chunk = Points(*(world.concatenate(column[start : start + step])[0] for column in columns))
        found = search(gallery.vectors, screen, F.normalize(chunk.vectors), max(ks) + same_set, total, world)
        if same_set:
            found = found.where(gallery.ids[found.row] != chunk.ids[found.query])
        by_k = {}
        for k in sorted(ks, reverse=True):
            found = keep_best(found, k, world)
            labels = gallery.labels[found.row]
            weights = ((found.cosine.double() - 1) / temperature).exp() * (labels >= 0)
            tally = weights.new_zeros(found.num_queries * num_classes)
            tally.index_add_(0, found.query * num_classes + labels.clamp(min=0), weights)
            by_k[k] = world.reduce(tally).view(-1, num_classes)
        yield chunk, by_k


def count_hits(scores: Tensor, labels: Tensor) -> Tensor:
    """[2] how many labels [B] come first among `scores` [B, classes], and how many among the first five."""
    own = scores.gather(1, labels[:, None])
    earlier = torch.arange(scores.shape[1], device=scores.device) < labels[:, None]
    place = ((scores > own) | ((scores == own) & earlier)).sum(dim=1)
    place[~(own[:, 0] > -torch.inf)] = 5  # NaN, or a class that nothing voted for
    return torch.stack([(place < 1).sum(), (place < 5).sum()])


def percentages(hits: Tensor, count: int) -> dict[str, float]:
    top1, top5 = (round(100 * hit / max(1, count), 3) for hit in hits.tolist())
    return {"top1": top1, "top5": top5}


def accuracy(
    gallery: Points,
    queries: Points,
    num_classes: int,
    world: World,
    ks: Sequence[int] = (DEFAULT_K,),
    temperature: float = DEFAULT_TEMPERATURE,
    same_set: bool = False,
) -> dict[int, dict[str, float]]:
    """Top-1 and top-5 of `votes` in percent, for each K. Every rank calls this."""
    hits = {k: torch.zeros(2, dtype=torch.long, device=world.device) for k in ks}
    count = int(world.reduce(torch.tensor([len(queries.ids)], device=world.device)))
    with Progress("kNN", count, unit="image") as progress:
        for chunk, by_k in votes(gallery, queries, num_classes, world, list(hits), temperature, same_set):
            for k, tally in by_k.items():
                hits[k] += count_hits(tally.log(), chunk.labels)
            progress.advance(len(chunk.ids))
    return {k: percentages(hits[k], count) for k in ks}
