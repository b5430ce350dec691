"""Find near copies: features propose pairs, and pixels decide.

No limit on the cosine could decide. Different tiles of open sea reach 0.999, while a small image and its recompressed
copy may have 0.7. But a copy is nearly always among an image's nearest few, and keeps its edges.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from dist_la.data.randomness import sample
from dist_la.jobs.explore.pictures import Pictures
from dist_la.jobs.explore.search import UnitRows, blocks
from dist_la.runtime.progress import Progress
from dist_la.runtime.watchdog import enter_phase

NEIGHBOURS = 16  # that are looked at for each image
MIN_LIKENESS = 0.95
# A pair's `gap` is its cosine distance, as a share of the distance to the farthest neighbour that was looked at.
_PROPOSED_GAP, _PROPOSED_COSINE, _FEWEST_PROPOSED = 0.5, 0.98, 20_000
_SURE_GAP, _SURE_COSINE = 0.1, 0.99999  # for pairs whose pixels cannot be read
_MOST_EXACT_PAIRS, _REDUCED_WIDTH, _CELLS_SEARCHED = 20_000**2, 128, 12
_SKETCH_SIDE, _SMALL_SIDE, _COLOUR_WEIGHT = 32, 128, 8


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
    index, parts = _search_index(second, matches, len(rows)), []
    with Progress("searching", len(rows), unit="image") as progress:
        for part, queries in blocks(first, rows):
            places = index.search(queries.numpy(), k)[1]
            found, own = matches[places], np.broadcast_to(rows[part, None], places.shape)
            cosines = np.stack([(second.rows(column) * queries).sum(dim=1).numpy() for column in found.T], axis=1)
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


def _search_index(source: UnitRows, ids: np.ndarray, num_queries: int) -> Any:
    """A faiss index of these rows. A large one has a byte for each principal direction, and searches only a few of
    the cells into which it sorts the rows."""
    threads = torch.get_num_threads()
    import faiss  # slow to load

    faiss.omp_set_num_threads(threads)
    width, num_cells = source.vectors.shape[1], round(2 * math.sqrt(len(ids)))
    if len(ids) * num_queries <= _MOST_EXACT_PAIRS or len(ids) < 40 * num_cells:
        index = faiss.IndexFlatL2(width)
    else:
        enter_phase("building a search index", unbounded=True)
        reduction = f"PCAR{_REDUCED_WIDTH}," if width > _REDUCED_WIDTH else ""
        index = faiss.index_factory(width, f"{reduction}IVF{num_cells},SQ8")
        index.train(source.rows(sample(ids, 40 * num_cells)).numpy())
        faiss.extract_index_ivf(index).nprobe = _CELLS_SEARCHED
    for _, rows in blocks(source, ids):
        index.add(rows.numpy())
    return index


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
