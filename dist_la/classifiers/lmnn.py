"""Large-margin metric learning for the nearest-neighbour classifier."""

import math
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from dist_la.classifiers import checks
from dist_la.classifiers.calibration import calibrate
from dist_la.classifiers.descent import Objective
from dist_la.classifiers.features import Examples, Features, rows_by_class, sample_rows
from dist_la.classifiers.learned import LearnedMetricClassifier, Problem
from dist_la.classifiers.objectives import squared_distances, triplet_loss
from dist_la.classifiers.readouts import GALLERY_TILE, Readout, neighbour_readout

Targets = Literal["fixed", "class", "dynamic"]

BLOCK_ROWS = 512  # targets are sought within a block of a class, which bounds a step's cost
BLOCKS_PER_STEP = 8
CHECK_GALLERY_ROWS, CHECK_QUERIES = 10_000, 2000


class LMNN(LearnedMetricClassifier):
    """Learns W on the hinge [1 + d(q, p) - d(q, n)]₊ over sampled triplets, and predicts by a weighted kNN vote.

    Args:
        targets: a query's targets p, within its class: the nearest by Euclidean distance ("fixed"), any ("class"),
            or the nearest under the current W ("dynamic").
        n_targets: targets per query and step.
        n_neighbors: voters per prediction.
        batch_size: queries per step, and as many candidates for n.
        The others are NCMML's.

    Further fitted attributes:
        gallery_ [N, d], gallery_codes_ [N]: every example, projected, and its position in `classes_`.
        sharpness_: the power of the votes that calibrates them.
    """

    gallery_: np.ndarray
    gallery_codes_: np.ndarray

    def __init__(
        self,
        n_components: int | None = 128,
        *,
        targets: Targets = "dynamic",
        n_targets: int = 10,
        n_neighbors: int = 30,
        shrinkage: float | None = None,
        learning_rate: float = 0.02,
        batch_size: int = 128,
        max_steps: int = 2000,
        validation_fraction: float = 0.2,
        patience: int = 4,
        device: str | torch.device = "cpu",
        random_state: Any = 0,
    ) -> None:
        self.n_components = n_components
        self.targets = targets
        self.n_targets = n_targets
        self.n_neighbors = n_neighbors
        self.shrinkage = shrinkage
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.max_steps = max_steps
        self.validation_fraction = validation_fraction
        self.patience = patience
        self.device = device
        self.random_state = random_state

    def _check_settings(self) -> None:
        super()._check_settings()
        checks.check_choice("targets", self.targets, ("fixed", "class", "dynamic"))
        checks.check_integer("n_targets", self.n_targets, 1)
        checks.check_integer("n_neighbors", self.n_neighbors, 1)

    def _reset(self, sample: Features) -> None:
        super()._reset(sample)
        self.gallery_, self.gallery_codes_ = np.empty((0, 0), np.float32), np.empty(0, np.int64)
        self.sharpness_ = 1.0

    def _fit(self, examples: Examples, rng: np.random.Generator) -> None:
        super()._fit(examples, rng)
        self.gallery_, self.gallery_codes_ = self._transform(examples.x, np.float32), examples.codes
        self.scatter_ = None  # the gallery is projected, so W can never change again

    def _extend(self, x: Features, labels: np.ndarray) -> None:
        super()._extend(x, labels)
        self.gallery_ = np.concatenate([self.gallery_, self._transform(x, np.float32)])
        self.gallery_codes_ = np.concatenate([self.gallery_codes_, np.searchsorted(self.classes_, labels)])

    def _set_classes(self, classes: np.ndarray) -> None:
        kept = np.isin(self.classes_, classes)[self.gallery_codes_]
        self.gallery_codes_ = np.searchsorted(classes, self.classes_)[self.gallery_codes_[kept]]
        if not kept.all():
            self.gallery_ = self.gallery_[kept]
        super()._set_classes(classes)

    def _calibrate(self, train: Examples, held: Examples) -> None:
        self.gallery_, self.gallery_codes_ = self._transform(train.x, np.float32), train.codes
        super()._calibrate(train, held)
        # Neighbours' votes are smoother than the posterior, which no scale of the distances alone can mend.
        log_votes = self._readout(self._points(np.float32))(self._project(held.x.read()))(1.0)
        self.sharpness_ = calibrate(lambda power: power * log_votes, self._tensor(held.codes)).precision

    def _rescale(self, factor: float) -> None:
        super()._rescale(factor)
        self.gallery_ *= factor

    def _objective(self, problem: Problem, start: Tensor) -> Objective:
        train, rng = problem.train, problem.rng
        blocks = [
            np.sort(block)
            for rows in rows_by_class(train.codes)
            for block in np.array_split(rng.permutation(rows), math.ceil(len(rows) / BLOCK_ROWS))
        ]
        sizes = np.array([len(block) if len(block) > 1 else 0 for block in blocks])  # a lone example has no target
        gallery = train.select(sample_rows(len(train.x), CHECK_GALLERY_ROWS, rng))
        gallery_x, gallery_codes = self._centered(gallery.x.read()) @ problem.whitening.T, self._tensor(gallery.codes)
        # Early stopping compares weights on the same examples, so a sample of them is enough.
        checked = self._tensor(sample_rows(len(problem.held_x), CHECK_QUERIES, rng))

        def batch_loss(weight: Tensor) -> Tensor:
            if not sizes.any():
                return 0 * weight.sum()
            weight = weight @ problem.whitening
            queries, targets, codes = [], [], []
            for index in rng.choice(len(blocks), BLOCKS_PER_STEP, p=sizes / sizes.sum()):
                block = self._centered(train.x[blocks[index]].read())
                rows = self._tensor(sample_rows(len(block), math.ceil(self.batch_size / BLOCKS_PER_STEP), rng))
                queries.append(block[rows])
                targets.append(block[choose_targets(self.targets, weight.detach(), block, rows, self.n_targets, rng)])
                codes.append(np.full(len(rows), train.codes[blocks[index][0]]))
            others = train.select(sample_rows(len(train.x), self.batch_size, rng))
            is_negative = self._tensor(np.concatenate(codes)[:, None] != others.codes)
            others_x = self._centered(others.x.read())
            return triplet_loss(weight, torch.cat(queries), torch.cat(targets), others_x, is_negative)

        def held_out_loss(weight: Tensor) -> float:
            readout = neighbour_readout(gallery_x @ weight.T, gallery_codes, len(self.classes_), self.n_neighbors)
            return calibrate(readout(problem.held_x[checked] @ weight.T), problem.held_codes[checked]).loss

        return Objective(batch_loss, held_out_loss)

    def _readout(self, points: Tensor) -> Readout:
        gallery, codes = self._tensor(self.gallery_), self._tensor(self.gallery_codes_)
        return neighbour_readout(gallery, codes, len(self.classes_), self.n_neighbors, self.sharpness_)

    def _row_cost(self) -> int:
        return max(len(self.classes_), GALLERY_TILE, self.n_neighbors**2)


def choose_targets(
    kind: Targets, weight: Tensor, block: Tensor, queries: Tensor, count: int, rng: np.random.Generator
) -> Tensor:
    """Positions [Q, count] of the targets of `block[queries]` in `block` [n, D]; they repeat if n <= count."""
    if kind == "class":
        distances = torch.as_tensor(rng.random((len(queries), len(block))), device=block.device)
    else:
        points = block @ weight.T if kind == "dynamic" else block / block.abs().max().clamp(min=1e-37)
        distances = squared_distances(points[queries], points)
    distances.scatter_(1, queries[:, None], torch.inf)
    nearest = distances.topk(min(count, len(block) - 1), largest=False).indices
    return nearest[:, torch.arange(count, device=block.device) % nearest.shape[1]]
