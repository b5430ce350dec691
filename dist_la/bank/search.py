"""The exact k nearest of sharded rows, at little more than the cost of scoring them.

A top-k over all scores costs several times the matrix product. Instead, a sample of the rows gives each
query a floor that about 1.4 k rows pass, one comparison per score finds those, and `keep_best` trims them.
The floor only affects speed: where too few or too many rows pass it, a plain top-k takes over.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from dist_la.bank.selection import Neighbours, keep_best, kth_floor, true_places
from dist_la.runtime.hardware import has_bf16
from dist_la.runtime.world import World

# Scores per tile: what stays in a CPU's cache, and what keeps a GPU busy between synchronisations.
_TILE = {"cpu": 1 << 20, "cuda": 1 << 27}
_SAMPLED_NEIGHBOURS = 96  # more gives a tighter floor from a dearer sample


def coarse_copy(rows: Tensor) -> Tensor | None:
    """The rows in 16 bits, if this hardware multiplies those faster."""
    if rows.is_cuda:
        return rows.half()  # cosines need no range, and fp16 has three more bits than bf16
    return rows.bfloat16() if has_bf16(rows.device) else None


@torch.no_grad()
def search(rows: Tensor, queries: Tensor, k: int, total: int, world: World, coarse: Tensor | None = None) -> Neighbours:
    """This rank's part of each query's k nearest rows. Every rank calls this, with the same queries.

    `rows` [n, D] are this rank's unit rows out of `total`, `queries` [B, D] are unit vectors, and
    `coarse` is the `coarse_copy` of the rows. The cosines that come back are always float32 products.
    """
    with torch.autocast(rows.device.type, enabled=False):
        if 4 * k >= total or not len(queries):
            return keep_best(_top(rows, queries, k), k, world)
        floor = _estimate_floor(rows, queries, k, world)
        budget = len(queries) * (8 * k * len(rows) // total + 512)
        found = _above(rows, coarse, queries, floor, budget) or _top(rows, queries, k)
        passed = world.reduce(found.sum((found.cosine >= floor.index_select(0, found.query)).float()))
        if len(short := true_places(passed < k)):
            found = _replace(found, short, _top(rows, queries[short], k))
        return keep_best(found, k, world)


def _estimate_floor(rows: Tensor, queries: Tensor, k: int, world: World) -> Tensor:
    """[B] cosines that lie a little below the k-th best, for all but about one query in 5,000."""
    stride = max(16, k // _SAMPLED_NEIGHBOURS) | 1
    expected = k / stride
    place = math.ceil(expected + 3.5 * math.sqrt(expected)) + 2
    sample = rows[::stride]
    # Maxima of small groups can only lower the floor, hardly do, and leave the top-k far less to sort.
    group = max(1, min(16, len(sample) // (8 * place)))
    sample = sample[: len(sample) // group * group]
    maxima = [scores.view(group, -1, len(queries)).amax(dim=0) for _, scores in _score_tiles(sample, queries, group)]
    scores = torch.cat([queries.new_empty(0, len(queries)), *maxima]).T.contiguous()
    return kth_floor(_pairs(*scores.topk(min(place, scores.shape[1]), sorted=False)), place, world)


def _score_tiles(rows: Tensor, queries: Tensor, multiple: int = 1) -> Iterator[tuple[int, Tensor]]:
    """Each tile's first row and its scores [t, B], in a buffer that the next tile overwrites."""
    height = max(256, _TILE[rows.device.type] // len(queries)) // multiple * multiple
    buffer = rows.new_empty(min(height, len(rows)), len(queries))
    columns = queries.T.to(rows.dtype).contiguous()  # rows × queries is twice as fast on a CPU as its transpose
    for start in range(0, len(rows), height):
        tile = rows[start : start + height]
        yield start, torch.mm(tile, columns, out=buffer[: len(tile)])


def _above(rows: Tensor, coarse: Tensor | None, queries: Tensor, floor: Tensor, budget: int) -> Neighbours | None:
    """At least the pairs that reach `floor` [B], or None once there are more than `budget` (a collapsed bank)."""
    if coarse is not None:
        # Rounding both factors, their product and this floor moves a cosine by at most half an eps each.
        floor = (floor - 2 * torch.finfo(coarse.dtype).eps).to(coarse.dtype)
    size = len(queries)
    places, cosines = [rows.new_empty(0, dtype=torch.long)], [rows.new_empty(0)]
    for start, scores in _score_tiles(rows if coarse is None else coarse, queries):
        hits = true_places(_reaches(scores, floor))
        if (budget := budget - len(hits)) < 0:
            return None
        places.append(hits + start * size)
        if coarse is None:
            cosines.append(scores.view(-1).index_select(0, hits))
    flat = torch.cat(places)
    row = flat // size
    query, order = (flat - row * size).sort(stable=True)
    row = row.index_select(0, order)
    cosine = torch.cat(cosines).index_select(0, order) if coarse is None else _rescore(rows, queries, query, row)
    return Neighbours(query, row, cosine, size)


def _reaches(scores: Tensor, floor: Tensor) -> Tensor:
    if scores.is_cpu and scores.dtype == torch.float32:
        return torch.from_numpy(scores.numpy() >= floor.numpy())  # torch does not vectorise this comparison
    return scores >= floor


def _rescore(rows: Tensor, queries: Tensor, query: Tensor, row: Tensor) -> Tensor:
    step = _TILE[rows.device.type] // (2 * rows.shape[1])
    pieces = zip(query.split(step), row.split(step), strict=True)
    return torch.cat([rows.index_select(0, r).mul_(queries.index_select(0, q)).sum(dim=1) for q, r in pieces])


def _top(rows: Tensor, queries: Tensor, k: int) -> Neighbours:
    """This rank's own k best for each query, by a running top-k."""
    best = queries.new_empty(len(queries), 0)
    row = torch.empty_like(best, dtype=torch.long)
    height = max(2 * k, 4 * _TILE[rows.device.type] // max(1, len(queries)) // (16 if rows.is_cuda else 1))
    for start in range(0, len(rows), height):
        scores = queries @ rows[start : start + height].T
        scores, places = scores.topk(min(k, scores.shape[1]), sorted=False)
        best, row = torch.cat([best, scores], dim=1), torch.cat([row, places + start], dim=1)
        best, places = best.topk(min(k, best.shape[1]), sorted=False)
        row = row.gather(1, places)
    return _pairs(best, row)


def _pairs(cosine: Tensor, row: Tensor) -> Neighbours:
    """From tables [B, m]."""
    query = torch.arange(len(row), device=row.device)[:, None].expand_as(row)
    return Neighbours(query.flatten(), row.flatten(), cosine.flatten(), len(row))


def _replace(found: Neighbours, queries: Tensor, again: Neighbours) -> Neighbours:
    """Put `again`, the result for the listed `queries` alone, in the place of what was found for them."""
    rest = found.where(~torch.isin(found.query, queries))
    query = torch.cat([rest.query, queries[again.query]])
    row, cosine = torch.cat([rest.row, again.row]), torch.cat([rest.cosine, again.cosine])
    return Neighbours(query, row, cosine, found.num_queries).take(query.argsort(stable=True))
