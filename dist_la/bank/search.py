"""The k nearest of sharded rows, for less than the cost of scoring them in float32.

A top-k over all scores costs several times the matrix product. Instead, a sample of the rows gives each
query a floor that about 1.4 k rows reach, a screen finds those, and `keep_best` trims them. The floor
only affects speed: where too few or too many rows reach it, a plain top-k takes over.
"""

import math
import warnings

import torch
from torch import Tensor

from dist_la.bank.screen import TILE, Screen, tile_height
from dist_la.bank.selection import Neighbours, keep_best, kth_floor, true_places
from dist_la.runtime.world import World

_SAMPLED_NEIGHBOURS = 96  # more gives a tighter floor from a dearer sample


@torch.no_grad()
def search(rows: Tensor, screen: Screen, queries: Tensor, k: int, total: int, world: World) -> Neighbours:
    """This rank's part of each query's k nearest rows. Every rank calls this, with the same queries.

    `rows` [n, D] are this rank's unit rows out of `total`, and `queries` [B, D] are unit vectors.
    The cosines that come back are float32 products.
    """
    with torch.autocast(rows.device.type, enabled=False):
        if 4 * k >= total or not len(queries):
            return keep_best(_top(rows, queries, k), k, world)
        floor = _estimate_floor(rows, queries, k, world)
        budget = len(queries) * (8 * k * len(rows) // total + 512)
        found = _above(rows, screen, queries, floor, budget) or _top(rows, queries, k)
        passed = world.reduce(found.sum((found.cosine >= floor.index_select(0, found.query)).float()))
        if len(short := true_places(passed < k)):
            found = _replace(found, short, _top(rows, queries[short], k))
        return keep_best(found, k, world)


def _estimate_floor(rows: Tensor, queries: Tensor, k: int, world: World) -> Tensor:
    """[B] cosines that lie a little below the k-th best, for all but about one query in 5,000."""
    stride = max(16, k // _SAMPLED_NEIGHBOURS) | 1
    expected = k / stride
    place = math.ceil(expected + 3.5 * math.sqrt(expected)) + 2
    sample, columns = rows[::stride], queries.T.contiguous()  # on a CPU, rows × queries is the quicker order
    # Maxima of small groups can only lower the floor, hardly do, and leave the top-k far less to sort.
    group = max(1, min(16, len(sample) // (8 * place)))
    tiles = sample[: len(sample) // group * group].split(tile_height(rows, len(queries)) // group * group)
    maxima = [(tile @ columns).view(group, len(tile) // group, len(queries)).amax(dim=0) for tile in tiles]
    scores = torch.cat(maxima).T.contiguous()
    return kth_floor(_pairs(*scores.topk(min(place, scores.shape[1]), sorted=False)), place, world)


def _above(rows: Tensor, screen: Screen, queries: Tensor, floor: Tensor, budget: int) -> Neighbours | None:
    """The pairs that reach `floor` [B], or None once more than `budget` pass the screen (a collapsed bank)."""
    # One buffer: a list of small results would pin the heap between the tiles' freed scores, by hundreds of MB.
    flat, count = rows.new_empty(budget, dtype=torch.long), 0
    for passed in screen.passing(queries, floor):
        if count + len(passed) > budget:
            return None
        flat[count : count + len(passed)] = passed
        count += len(passed)
    flat = flat[:count]
    row = flat // len(queries)
    query = flat.sub_(row, alpha=len(queries))
    cosine = _score_pairs(rows, queries, row, query)
    reaching = true_places(cosine >= floor.index_select(0, query))
    narrow = torch.int16 if len(queries) <= 1 << 15 else torch.int32  # a radix sort makes a pass for each byte
    order = query.index_select(0, reaching).to(narrow).argsort(stable=True)
    return Neighbours(query, row, cosine, len(queries)).take(reaching.index_select(0, order))


def _score_pairs(rows: Tensor, queries: Tensor, row: Tensor, query: Tensor) -> Tensor:
    """[P] the cosines of pairs that are sorted by row."""
    if rows.is_cuda:
        step = TILE["cuda"] // (4 * rows.shape[1])
        pieces = zip(row.split(step), query.split(step), strict=True)
        return torch.cat([rows[r].mul_(queries[q]).sum(dim=1) for r, q in pieces])
    starts = torch.bincount(row + 1, minlength=len(rows) + 1).cumsum(0)
    with warnings.catch_warnings(action="ignore"):  # that sparse tensors are in beta
        shape = len(rows), len(queries)
        pairs = torch.sparse_csr_tensor(starts, query, rows.new_zeros(len(row)), shape, check_invariants=False)
    return torch.sparse.sampled_addmm(pairs, rows, queries.T, beta=0).values()


def _top(rows: Tensor, queries: Tensor, k: int) -> Neighbours:
    """This rank's own k best for each query, by a running top-k."""
    best = queries.new_empty(len(queries), 0)
    row = torch.empty_like(best, dtype=torch.long)
    height = max(2 * k, 4 * TILE[rows.device.type] // max(1, len(queries)) // (16 if rows.is_cuda else 1))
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
