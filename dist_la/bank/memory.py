"""The memory bank: one unit vector per image, with row `id` kept by rank `id % W` alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dist_la.bank.screen import screen_for
from dist_la.bank.search import search
from dist_la.bank.selection import Neighbours
from dist_la.errors import UsageError
from dist_la.runtime.world import World


@dataclass(frozen=True)
class Queries:
    """The real images of one step, from all ranks. Padding is left out."""

    vectors: Tensor  # [B, D] float32, without autograd
    ids: Tensor  # [B]
    weights: Tensor  # [B]
    mine: slice  # this rank's part of the B
    places: Tensor  # where that part lies in this rank's own batch


class MemoryBank:
    """Every rank must make each call, except to `owned`."""

    def __init__(self, rows: Tensor, size: int, world: World) -> None:
        """`rows` [n, D] are this rank's unit rows out of `size` in all."""
        self.rows, self.size, self.world = rows, size, world
        self._screen = screen_for(rows)

    @classmethod
    def from_rows(cls, rows: Tensor | np.ndarray, device: torch.device | str | None = None) -> "MemoryBank":
        """Keep a normalised copy of this rank's part of `rows` [N, D], which may be memory-mapped."""
        if rows.ndim != 2 or not len(rows):
            raise UsageError(f"a bank needs rows of shape [N, D], not {list(rows.shape)}")
        world = World.current(device or (rows.device if isinstance(rows, Tensor) and rows.is_cuda else None))
        part = rows[world.rank :: world.size]
        own = torch.empty(part.shape, device=world.device)
        for start in range(0, len(own), 1 << 16):
            chunk = part[start : start + (1 << 16)]
            chunk = chunk.detach() if isinstance(chunk, Tensor) else torch.from_numpy(np.array(chunk))
            own[start : start + len(chunk)] = F.normalize(chunk.float())
        if world.any(not own.sum().isfinite()):
            raise UsageError("the bank's rows hold NaN or infinity")
        return cls(own, len(rows), world)

    @classmethod
    def random(cls, size: int, dim: int, world: World, seed: int = 0) -> "MemoryBank":
        generator = torch.Generator().manual_seed(hash((seed, world.rank, size)))
        rows = torch.randn(len(range(world.rank, size, world.size)), dim, generator=generator).to(world.device)
        return cls(F.normalize(rows, out=rows), size, world)

    def owned(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The places in `ids` that name rows of this rank, and those rows' local numbers."""
        places = (ids % self.world.size == self.world.rank).nonzero()[:, 0]
        return places, ids[places] // self.world.size

    def gather(self, embeddings: Tensor, ids: Tensor | Sequence[int], weights: Tensor | None = None) -> Queries:
        """Collect every rank's unit `embeddings` [b, D] of the images `ids` [b]. Weight 0 marks padding."""
        return self.gather_views(embeddings[None], ids, weights)[0]

    def gather_views(self, views: Tensor, ids: Tensor | Sequence[int], weights: Tensor | None = None) -> list[Queries]:
        """`gather`, for several `views` [V, b, D] of the same images."""
        device, dim = self.rows.device, self.rows.shape[1]
        ids = torch.as_tensor(ids, device=device)
        if ids.ndim != 1 or views.shape[1:] != (len(ids), dim):
            raise UsageError(f"expected embeddings [b, {dim}] and ids [b], not {views.shape[1:]} and {ids.shape}")
        weights = torch.ones(len(ids)) if weights is None else torch.as_tensor(weights)
        places = weights.nonzero()[:, 0].to(device)
        # float64 holds any id exactly, so one message carries everything.
        columns = [*views.detach(), ids[:, None], weights[:, None]]
        table, mine = self.world.concatenate(torch.cat([each.to(device, torch.float64) for each in columns], 1)[places])
        vectors, ids, weights = table[:, :-2].float().split(dim, dim=1), table[:, -2].long(), table[:, -1].float()
        self._check(torch.stack(vectors).norm(dim=2), ids)
        return [Queries(each.contiguous(), ids, weights, mine, places) for each in vectors]

    def _check(self, norms: Tensor, ids: Tensor) -> None:
        problems = {
            "an embedding is not finite: training has diverged. Lower the learning rate": ~norms.isfinite(),
            "embeddings must have unit length: apply torch.nn.functional.normalize": ((norms - 1).abs() > 0.02)
            & (norms > 0),
            f"ids must lie between 0 and {self.size - 1}": (ids < 0) | (ids >= self.size),
        }
        for problem, found in zip(
            problems, torch.stack([each.any() for each in problems.values()]).tolist(), strict=True
        ):
            if found:
                raise UsageError(problem)

    def nearest(self, vectors: Tensor, k: int) -> Neighbours:
        """This rank's part of the k nearest rows to each of the unit `vectors` [B, D], the same on all ranks."""
        return search(self.rows, self._screen, vectors, k, self.size, self.world)

    def update(
        self, ids: Tensor | Sequence[int], embeddings: Tensor, mix: float = 0.5, weights: Tensor | None = None
    ) -> None:
        """Move the rows `ids` [b] a share `mix` of the way to `embeddings` [b, D]. Each rank passes its own batch."""
        self.absorb(self.gather(embeddings, ids, weights), mix)

    def absorb(self, queries: Queries, mix: float) -> None:
        """`update`, for a batch that is already gathered. An id that occurs twice moves to its mean."""
        places, local = self.owned(queries.ids)
        local, slot, counts = local.unique(return_inverse=True, return_counts=True)
        sums = self.rows.new_zeros(len(local), self.rows.shape[1]).index_add_(0, slot, queries.vectors[places])
        self.rows[local] = moved = F.normalize(self.rows[local].lerp(sums / counts[:, None], mix))
        self._screen.update(local, moved)
