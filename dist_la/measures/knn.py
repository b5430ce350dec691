"""The weighted kNN vote, over a gallery that stays sharded."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dist_la.bank.memory import MemoryBank
from dist_la.bank.search import quicker_search
from dist_la.bank.selection import EMPTY, select
from dist_la.config.evaluate import DEFAULT_K, DEFAULT_TEMPERATURE
from dist_la.runtime.progress import Progress
from dist_la.runtime.watchdog import enter_phase
from dist_la.runtime.world import World

_QUERIES_AT_ONCE = 512


@dataclass(frozen=True)
class Points:
    """This rank's part of a set of images."""

    vectors: Tensor  # [n, D]
    labels: Tensor  # [n] negative where there is none
    ids: Tensor  # [n]
    contents: Tensor | None = None  # [n] equal for copies of an image; see `copies.chains`

    @classmethod
    def of(cls, vectors: Tensor, ids: Tensor, labels: np.ndarray, contents: np.ndarray | None = None) -> "Points":
        """The images `ids` [n] with their `vectors` [n, D]. `labels` and `contents` are those of all N images."""

        def own(column: np.ndarray) -> Tensor:
            return torch.from_numpy(column[ids.cpu().numpy()]).to(vectors.device, torch.long)

        return cls(vectors, own(labels), ids.to(vectors.device), None if contents is None else own(contents))

    @classmethod
    def of_bank(cls, bank: MemoryBank, labels: np.ndarray, contents: np.ndarray | None = None) -> "Points":
        """`labels` and `contents` are those of all N images."""
        return cls.of(bank.rows, torch.arange(bank.size)[bank.world.rank :: bank.world.size], labels, contents)

    def where(self, mask: Tensor | slice) -> "Points":
        return self._map(lambda column: column[mask])

    def only(self, ids: np.ndarray) -> "Points":
        """Those that are among `ids`. If all are, nothing is copied."""
        mask = torch.isin(self.ids, torch.from_numpy(ids).to(self.ids))
        return self if mask.all() else self.where(mask)

    def gathered(self, world: World) -> "Points":
        """All ranks' points. Every rank calls this."""
        return self._map(lambda column: world.concatenate(column)[0])

    def count(self, world: World) -> int:
        """The number of points on all ranks. Every rank calls this."""
        return int(world.reduce(torch.tensor([len(self.ids)], device=world.device)))

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Points":
        vectors, labels, ids = map(change, (self.vectors, self.labels, self.ids))
        return Points(vectors, labels, ids, None if self.contents is None else change(self.contents))


def votes(
    gallery: Points,
    queries: Points,
    num_classes: int,
    world: World,
    ks: Sequence[int],
    temperature: float,
) -> Iterator[tuple[Points, dict[int, Tensor]]]:
    """Chunks of all ranks' queries, with their votes [B, classes] for each K, from one search. Every rank calls this.

    The gallery's vectors must have unit length. Where both sets have `contents`, no copy of a query votes for it.
    """
    counts = world.stack(torch.tensor([len(gallery.ids), len(queries.ids)], device=world.device))
    total, most_queries = int(counts[:, 0].sum()), int(counts[:, 1].max())
    search = quicker_search(int(counts[:, 1].sum()), gallery.vectors.shape[1])
    bank = MemoryBank(gallery.vectors, total, world, search, fixed=True)
    step = max(1, _QUERIES_AT_ONCE // world.size)
    sorted_contents = None if gallery.contents is None else gallery.contents.sort().values
    for start in range(0, most_queries, step):
        enter_phase("kNN")
        chunk = queries.where(slice(start, start + step)).gathered(world)
        found = bank.nearest(F.normalize(chunk.vectors), max(ks) + _most_copies(sorted_contents, chunk.contents, world))
        cosine, labels, by_k = found.cosine, gallery.labels[found.row], {}
        if gallery.contents is not None and chunk.contents is not None:
            cosine = cosine.masked_fill(gallery.contents[found.row] == chunk.contents[:, None], EMPTY)
        weights = ((cosine.double() - 1) / temperature).exp() * (labels >= 0)
        for k in ks:
            voters = select(found.row, cosine, k, world).membership
            tally = weights.new_zeros(len(weights), num_classes).scatter_add_(1, labels.clamp(min=0), weights * voters)
            by_k[k] = world.reduce(tally)
        yield chunk, by_k


def _most_copies(sorted_contents: Tensor | None, wanted: Tensor | None, world: World) -> int:
    """How many more neighbours to find, so that K are left for each query once its copies are taken out."""
    if sorted_contents is None or wanted is None:
        return 0
    last, first = (torch.searchsorted(sorted_contents, wanted.contiguous(), side=side) for side in ("right", "left"))
    return int(world.reduce(last - first).max())


def count_hits(scores: Tensor, labels: Tensor) -> Tensor:
    """[2] how many labels [B] come first among `scores` [B, classes], and how many among the first five."""
    own = scores.gather(1, labels[:, None])
    earlier = torch.arange(scores.shape[1], device=scores.device) < labels[:, None]
    place = ((scores > own) | ((scores == own) & earlier)).sum(dim=1)
    place[~(own[:, 0] > -torch.inf)] = 5  # NaN, or a class that nothing voted for
    return torch.stack([(place < 1).sum(), (place < 5).sum()])


def percentages(hits: Tensor, count: int) -> dict[str, float]:
    """`top1` and `top5`, from what `count_hits` gave for `count` images."""
    top1, top5 = (round(100 * hit / max(1, count), 3) for hit in hits.tolist())
    return {"top1": top1, "top5": top5}


def top_accuracy(
    gallery: Points,
    queries: Points,
    num_classes: int,
    world: World,
    ks: Sequence[int] = (DEFAULT_K,),
    temperature: float = DEFAULT_TEMPERATURE,
) -> dict[int, dict[str, float]]:
    """Top-1 and top-5 of `votes` in percent, for each K. Every rank calls this."""
    hits = {k: torch.zeros(2, dtype=torch.long, device=world.device) for k in ks}
    count = queries.count(world)
    with Progress("kNN", count, unit="image") as progress:
        for chunk, by_k in votes(gallery, queries, num_classes, world, list(hits), temperature):
            for k, tally in by_k.items():
                hits[k] += count_hits(tally.log(), chunk.labels)
            progress.advance(len(chunk.ids))
    return {k: percentages(hits[k], count) for k in ks}
