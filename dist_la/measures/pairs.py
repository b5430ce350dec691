"""Find near copies: features propose pairs, and pixels decide.

No limit on the cosine could decide. Different tiles of open sea reach 0.999, while a small image and its recompressed
copy may have 0.7. But a copy is nearly always among an image's nearest few, and keeps its edges.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from dist_la.bank.memory import MemoryBank
from dist_la.bank.search import quicker_search
from dist_la.features.nearest import UnitRows, blocks
from dist_la.pages.thumbnails import Pictures
from dist_la.runtime.progress import Progress
from dist_la.runtime.randomness import sample
from dist_la.runtime.watchdog import enter_phase
from dist_la.runtime.world import World

NEIGHBOURS = 16  # that are looked at for each image
MIN_LIKENESS = 0.95
# A pair's `gap` is its cosine distance, as a share of the distance to the farthest neighbour that was looked at.
_PROPOSED_GAP, _PROPOSED_COSINE, _FEWEST_PROPOSED = 0.5, 0.98, 20_000
_SURE_GAP, _SURE_COSINE = 0.1, 0.99999  # for pairs whose pixels cannot be read
_MOST_EXACT_PAIRS, _REDUCED_WIDTH, _CELLS_SEARCHED = 20_000**2, 128, 12
_SKETCH_SIDE, _SMALL_SIDE, _COLOUR_WEIGHT = 32, 128, 8
_QUERIES_AT_ONCE = 512

# From unit queries [Q, D] and k to the places [Q, k] of their nearest rows, or -1, and the cosines with those.
_Search = Callable[[Tensor, int], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Pairs:
    rows: np.ndarray  # [P] of the first set
    matches: np.ndarray  # [P] rows of the second, which may be the same set
    cosines: np.ndarray  # [P]
    gaps: np.ndarray  # [P]

    def __len__(self) -> int:
        return len(self.rows)

    def where(self, chosen: np.ndarray) -> "Pairs":
        return Pairs(self.rows[chosen], self.matches[chosen], self.cosines[chosen], self.gaps[chosen])


def nearest_pairs(first: UnitRows, rows: np.ndarray, second: UnitRows, matches: np.ndarray) -> Pairs:
    """Each of `rows` with its nearest few of `matches`. Within one set, a pair comes once, with its later row first."""
    same, k = first is second, min(NEIGHBOURS + (first is second), len(matches))
    is_small = len(matches) * len(rows) <= _MOST_EXACT_PAIRS or len(matches) < 40 * _num_cells(len(matches))
    search, parts = _exact_search(second, matches, len(rows)) if is_small else _rough_search(second, matches), []
    with Progress("searching", len(rows), unit="image") as progress:
        for part, queries in blocks(first, rows):
            places, cosines = search(queries, k)
            found, own = matches[places], np.broadcast_to(rows[part, None], places.shape)
            real = (places >= 0) & ((found != own) | (not same))
            distances = np.where(real, 1 - cosines, 0).clip(min=0)
            gaps = (distances + 1e-7) / (distances.max(axis=1, keepdims=True) + 1e-7)
            parts.append([each[real] for each in (own, found, cosines, gaps)])
            progress.advance(len(queries))
    pairs = Pairs(*map(np.concatenate, zip(*parts, strict=True)))
    if not same:
        return pairs
    pairs = Pairs(
        np.maximum(pairs.rows, pairs.matches), np.minimum(pairs.rows, pairs.matches), pairs.cosines, pairs.gaps
    )
    by_gap = np.argsort(pairs.gaps, kind="stable")
    return pairs.where(by_gap[np.unique((pairs.rows * first.size + pairs.matches)[by_gap], return_index=True)[1]])


def _exact_search(source: UnitRows, ids: np.ndarray, num_queries: int) -> _Search:
    rows = torch.empty(len(ids), width := source.vectors.shape[1])
    for part, block in blocks(source, ids):
        rows[part] = block
    bank = MemoryBank(rows, len(ids), World(), quicker_search(num_queries, width))

    def search(queries: Tensor, k: int) -> tuple[np.ndarray, np.ndarray]:
        found = [bank.nearest(part, k) for part in queries.split(_QUERIES_AT_ONCE)]
        return np.concatenate([each.row for each in found]), np.concatenate([each.cosine for each in found])

    return search


def _rough_search(source: UnitRows, ids: np.ndarray) -> _Search:
    """faiss keeps a byte for each principal direction, and searches a few of the cells into which it sorts the rows."""
    threads = torch.get_num_threads()
    import faiss  # slow to load

    faiss.omp_set_num_threads(threads)
    enter_phase("building a search index", unbounded=True)
    width, num_cells = source.vectors.shape[1], _num_cells(len(ids))
    reduction = f"PCAR{_REDUCED_WIDTH}," if width > _REDUCED_WIDTH else ""
    index = faiss.index_factory(width, f"{reduction}IVF{num_cells},SQ8")
    index.train(source.rows(sample(ids, 40 * num_cells)).numpy())
    faiss.extract_index_ivf(index).nprobe = _CELLS_SEARCHED
    for _, rows in blocks(source, ids):
        index.add(rows.numpy())

    def search(queries: Tensor, k: int) -> tuple[np.ndarray, np.ndarray]:
        places = index.search(queries.numpy(), k)[1]
        return places, np.stack([(source.rows(ids[column]) * queries).sum(dim=1) for column in places.T], axis=1)

    return search


def _num_cells(num_rows: int) -> int:
    return round(2 * math.sqrt(num_rows))


def copies_among(pairs: Pairs, first: Pictures, second: Pictures) -> Pairs:
    """The pairs that are copies. Where a picture cannot be read, only a pair that stands far out counts as one."""
    enough = np.partition(pairs.gaps, _FEWEST_PROPOSED)[_FEWEST_PROPOSED] if len(pairs) > _FEWEST_PROPOSED else 1
    pairs = pairs.where((pairs.gaps <= max(_PROPOSED_GAP, enough)) | (pairs.cosines >= _PROPOSED_COSINE))
    rows, matches = pairs.rows.tolist(), pairs.matches.tolist()
    own = first.make({*rows, *matches} if first is second else set(rows), _SMALL_SIDE, Sketch.of)
    others = own if first is second else second.make(set(matches), _SMALL_SIDE, Sketch.of)
    seen = np.array([row in own and match in others for row, match in zip(rows, matches, strict=True)], bool)
    is_copy = (pairs.gaps <= _SURE_GAP) | (pairs.cosines >= _SURE_COSINE)
    for places in np.array_split(np.flatnonzero(seen), 1 + seen.sum() // 2048) if seen.any() else ():
        enter_phase("comparing pixels")
        sketches = [own[rows[place]] for place in places], [others[matches[place]] for place in places]
        is_copy[places] = likeness(*sketches) >= MIN_LIKENESS
    return pairs.where(is_copy)


@dataclass(frozen=True, slots=True)
class Sketch:
    """What resizing and recompressing leave of a picture."""

    grey: np.ndarray  # [32, 32] around its own mean
    colour: np.ndarray  # [3] the mean
    is_small: bool  # so that compression has changed even its coarser details

    @classmethod
    def of(cls, picture: Image.Image) -> "Sketch":
        grey = np.asarray(picture.convert("F").resize((_SKETCH_SIDE,) * 2, Image.Resampling.BICUBIC))
        colour = np.asarray(picture.resize((8, 8), Image.Resampling.BOX), np.float32).mean(axis=(0, 1))
        return cls((grey - grey.mean()).astype(np.float16), colour, min(picture.size) < _SMALL_SIDE)


def likeness(first: list[Sketch], second: list[Sketch]) -> np.ndarray:
    """[P] 1 for equal pictures, and about 0 for unrelated ones: the share of their edges that each pair has in common.

    A difference in colour counts against it, and so tells blank pictures apart.
    """
    is_small = np.array([one.is_small or other.is_small for one, other in zip(first, second, strict=True)])
    colours = np.array([each.colour for each in first]) - np.array([each.colour for each in second])
    grey = torch.from_numpy(np.array([[each.grey for each in side] for side in (first, second)])).float()
    shares = np.empty(len(first))
    for chosen, shrunk in ((is_small, _halving()), (~is_small, torch.eye(_SKETCH_SIDE))):
        scaled = shrunk @ grey[:, chosen] @ shrunk.T
        edges = torch.cat([scaled.diff(dim=2).flatten(2), scaled.diff(dim=3).flatten(2)], dim=2).numpy()
        apart = np.square(edges[0] - edges[1]).sum(axis=1) + _COLOUR_WEIGHT * np.square(colours[chosen]).sum(axis=1)
        shares[chosen] = 1 - apart / (np.square(edges).sum(axis=(0, 2)) + 1e-3)
    return shares


def _halving() -> Tensor:
    """[16, 32] the bicubic filter that halves a sketch's side. As a product it is far quicker than resizing each."""
    size = _SKETCH_SIDE // 2, _SKETCH_SIDE
    return F.interpolate(torch.eye(_SKETCH_SIDE)[None, None], size, mode="bicubic", antialias=True)[0, 0]
