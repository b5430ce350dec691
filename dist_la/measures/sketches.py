"""A picture's sketch: what resizing and recompressing leave of it, in about a kilobyte.

Sketches propose the pairs that may be copies. An encoder's features would do that worse: different tiles of open sea
reach a cosine of 0.999, while a small image and its recompressed copy may have 0.7.
"""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from dist_la.config.images import ImageSettings
from dist_la.data.images.decode import BOX, FULL_SIZE
from dist_la.data.images.views import picture_of
from dist_la.data.pictures import Pictures
from dist_la.features.cache import FeatureCache, Wanted
from dist_la.measures.pixels import agree_everywhere
from dist_la.runtime.progress import Progress
from dist_la.runtime.watchdog import enter_phase
from dist_la.runtime.world import World

_SIDE = 32
_SKETCH = np.dtype(
    [
        ("size", "<u4", 2),  # the picture's width and height
        ("file_bytes", "<u4"),
        ("colour", "<f4", 3),  # its mean red, green and blue
        ("darkest", "<f4"),
        ("step", "<f4"),  # the grey levels that one of `levels` is worth, so that a faint picture keeps its details
        ("levels", "u1", (_SIDE, _SIDE)),
    ]
)
SKETCH_BYTES = _SKETCH.itemsize
SketchLookup = Callable[[np.ndarray], np.ndarray]  # from rows of any shape to their sketches, as `fields_of` gives them
_AT_ONCE = 2048
_NEIGHBOURS, _FREQUENCIES, _REACH = 8, 5, 160  # the reach is five grey levels in each pixel
_SHARED_EDGES, _COLOUR_WEIGHT = 0.95, 8
_SMALL_SIDE = 128  # below it, compression changes even what a sketch shows


def sketch_of(content: bytes, settings: ImageSettings) -> np.ndarray:
    """uint8 [SKETCH_BYTES] of an image file. Raises `Unreadable`."""
    picture = picture_of(content, 3 * _SIDE, settings)
    small = picture.convert("F").resize((_SIDE, _SIDE), Image.Resampling.BICUBIC, picture.info.get(BOX), reducing_gap=4)
    grey = np.frombuffer(small.tobytes(), np.float32).reshape(_SIDE, _SIDE)
    darkest = grey.min()
    step = max((grey.max() - darkest) / 255, 1e-3)
    colour = np.reshape(picture.histogram(), (3, 256)) @ np.arange(256) / (picture.width * picture.height)
    fields = (
        picture.info.get(FULL_SIZE, picture.size),
        len(content),
        colour,
        darkest,
        step,
        (grey - darkest) / step + 0.5,
    )
    return np.array([fields], _SKETCH).view(np.uint8)


def fields_of(sketches: np.ndarray) -> np.ndarray:
    """[N] records with the picture's `size` and `file_bytes`, among others. All are 0 if it is not known."""
    return np.ascontiguousarray(sketches).view(_SKETCH)[:, 0]


def sketch_all(pictures: Pictures, digests: np.ndarray, world: World) -> np.ndarray:
    """[N, SKETCH_BYTES] on the main rank, cached by the files' `digests` [N]. Every rank calls this."""
    cache = FeatureCache([_SKETCH.names, pictures.settings.bands, pictures.settings.value_range])
    wanted, sketches = Wanted(digests), np.zeros((len(digests) * world.is_main, SKETCH_BYTES), np.uint8)

    def hand_out(of_files: np.ndarray, block: np.ndarray) -> None:
        rows, values = wanted.serve(of_files, block)
        sketches[rows] = values

    for cached in cache.blocks_with(wanted.digests) if world.is_main else ():
        hand_out(*cached)
    rows = world.broadcast_object(np.sort(wanted.one_of_each()))
    with Progress("looking for copies", len(rows), unit="image") as progress:
        for start in range(0, len(rows), step := _AT_ONCE * world.size):
            mine = np.array_split(part := rows[start : start + step], world.size)[world.rank]
            own = pictures.convert(mine.tolist(), lambda content: sketch_of(content, pictures.settings))
            if made := {row: each for of_rank in world.gather_to_main(own) for row, each in of_rank.items()}:
                hand_out(digests[list(made)], block := np.stack(list(made.values())))
                if len(rows) * SKETCH_BYTES <= cache.limit:
                    cache.add(digests[list(made)], block)
            progress.advance(len(part))
    return sketches


def alike_pairs(records_of: SketchLookup, rows: np.ndarray, is_query: np.ndarray) -> np.ndarray:
    """[P, 2] the pairs among `rows` whose sketches agree, the most alike first.

    Each row that `is_query` marks is tried with its nearest few by the sketches' lowest frequencies, which a tree
    finds in about N log N.
    """
    from scipy.spatial import KDTree  # slow to load

    waves = np.cos(np.outer(np.arange(_FREQUENCIES), np.arange(_SIDE) + 0.5) * np.pi / _SIDE).astype(np.float32)
    waves /= np.linalg.norm(waves, axis=1, keepdims=True)
    parts = np.array_split(rows, 1 + len(rows) // _AT_ONCE)
    points = np.concatenate([waves @ _grey(records_of(part)) @ waves.T for part in parts]).reshape(-1, _FREQUENCIES**2)
    # Equal points would crowd each other's neighbours out, so the first of them stands for all.
    _, first, place = np.unique(points.view(f"V{points[0].nbytes}").ravel(), return_index=True, return_inverse=True)
    tree, found = KDTree(points[first]), [np.stack([rows[first[place]], rows], axis=1)]
    for part in np.array_split(first[np.unique(place[is_query])], len(parts)):
        enter_phase("looking for copies")
        distances, near = tree.query(points[part], _NEIGHBOURS + 1, eps=1, distance_upper_bound=_REACH)
        # A copy lies far closer than its own contrast, which spares most pairs of plain pictures the comparison.
        own, rank = (distances <= _REACH / 4 + np.linalg.norm(points[part, 1:], axis=1)[:, None] / 4).nonzero()
        found.append(rows[np.stack([first[near[own, rank]], part[own]], axis=1)])
    pairs = np.unique(np.sort(np.concatenate(found), axis=1), axis=0)
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    shares = mismatch(records_of, pairs)
    return pairs[np.argsort(shares, kind="stable")[: np.isfinite(shares).sum()]]


def mismatch(records_of: SketchLookup, pairs: np.ndarray, leeway: float = 1) -> np.ndarray:
    """[P] the share of their edges in which `pairs` [P, 2] differ, or infinity if their sketches are no copies'."""
    shares = np.empty(len(pairs))
    for start in range(0, len(pairs), _AT_ONCE):
        enter_phase("looking for copies")
        both = records_of(pairs[start : start + _AT_ONCE])
        grey, side = torch.from_numpy(_grey(both)), both["size"].min(axis=(1, 2))
        halved = F.interpolate(grey, _SIDE // 2, mode="bicubic", antialias=True)
        apart, total = np.where(side < _SMALL_SIDE, _edge_energies(halved), _edge_energies(grey))
        apart += _COLOUR_WEIGHT * np.square(both["colour"][:, 0] - both["colour"][:, 1]).sum(axis=1)
        blur = torch.from_numpy(_SIDE / side).float()[:, None, None, None]  # a pixel of the file, in the sketch
        locally = agree_everywhere(grey[:, :1], grey[:, 1:], leeway * (3 + 20 * blur), leeway * (0.04 + blur / 2))
        agree = (apart <= (1 - _SHARED_EDGES) * total) & locally.numpy()
        shares[start : start + _AT_ONCE] = np.where(agree, apart / (total + 1), np.inf)
    return shares


def _grey(records: np.ndarray) -> np.ndarray:
    return records["darkest"][..., None, None] + records["step"][..., None, None] * records["levels"]


def _edge_energies(grey: torch.Tensor) -> np.ndarray:
    """[2, P] for pairs [P, 2, H, W]: the energy of the difference of their edges, and of all their edges."""
    edges = torch.cat([grey.diff(dim=2).flatten(2), grey.diff(dim=3).flatten(2)], dim=2)
    return torch.stack([(edges[:, 0] - edges[:, 1]).square().sum(dim=1), edges.square().sum(dim=(1, 2))]).numpy()
