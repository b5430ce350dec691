"""The nearest class with multiple centroids."""

import math
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from dist_la.classifiers import checks
from dist_la.classifiers.calibration import calibrate
from dist_la.classifiers.descent import Objective
from dist_la.classifiers.features import Examples, Features, rows_by_class
from dist_la.classifiers.learned import Problem
from dist_la.classifiers.ncmml import NCMML
from dist_la.classifiers.objectives import ncmc_logits
from dist_la.classifiers.readouts import Readout, centroid_readout

EXAMPLES_PER_CENTROID = 10  # a centroid of fewer is mostly noise
MAX_CLUSTERED_ROWS = 20_000


class NCMC(NCMML):
    """Represents each class by k-means centroids in the input space, and sums their posteriors.

    Args:
        n_centroids: the most per class. A class gets one for every 10 examples, and at least one.
        metric: "trained" learns W on this likelihood; "reused" learns NCMML's W and adds the centroids afterwards.
        The others are NCMML's, but it has no `tilt`. The small-batch `objective` needs `metric="reused"`.

    Further fitted attributes:
        centroids_ [C, k, D], centroid_counts_ [C, k]: a count of 0 marks an unused place.
    """

    centroids_: np.ndarray
    centroid_counts_: np.ndarray

    _per_class = (*NCMML._per_class, "centroids_", "centroid_counts_")
    _reads_means = False

    def __init__(
        self,
        n_components: int | None = None,
        *,
        n_centroids: int = 3,
        metric: Literal["trained", "reused"] = "trained",
        objective: Literal["full", "small-batch"] = "full",
        freeze_metric: bool = False,
        shrink_means: bool = True,
        shrinkage: float | None = None,
        learning_rate: float = 0.03,
        batch_size: int = 512,
        noise: float = 1.0,
        max_steps: int = 5000,
        validation_fraction: float = 0.2,
        patience: int = 2,
        device: str | torch.device = "cpu",
        random_state: Any = 0,
    ) -> None:
        super().__init__(
            n_components,
            objective=objective,
            freeze_metric=freeze_metric,
            shrink_means=shrink_means,
            tilt=False,
            shrinkage=shrinkage,
            learning_rate=learning_rate,
            batch_size=batch_size,
            noise=noise,
            max_steps=max_steps,
            validation_fraction=validation_fraction,
            patience=patience,
            device=device,
            random_state=random_state,
        )
        self.n_centroids = n_centroids
        self.metric = metric

    def _check_settings(self) -> None:
        super()._check_settings()
        checks.check_integer("n_centroids", self.n_centroids, 1)
        checks.check_choice("metric", self.metric, ("trained", "reused"))
        if self.metric == "trained":
            checks.check_choice("With metric='trained', objective", self.objective, ("full",))

    def _reset(self, sample: Features) -> None:
        super()._reset(sample)
        self.centroids_ = np.zeros((len(self.classes_), self.n_centroids, sample.width))
        self.centroid_counts_ = np.zeros((len(self.classes_), self.n_centroids))

    def _add(self, examples: Examples) -> None:
        super()._add(examples)
        for rows in rows_by_class(examples.codes):
            code = examples.codes[rows[0]]
            k = min(self.centroids_.shape[1], max(1, self.counts_[code] // EXAMPLES_PER_CENTROID))
            if k == 1:
                centroids, counts = self.means_[[code]], self.counts_[[code]]
            else:
                used = self.centroid_counts_[code] > 0
                old = self.centroids_[code, used], self.centroid_counts_[code, used]
                centroids, counts = update_centroids(*old, examples.x[rows], k, self.seed_)
            # Unused places hold the mean, so that they project to something finite at any feature scale.
            self.centroids_[code], self.centroid_counts_[code] = self.means_[code], 0
            self.centroids_[code, : len(counts)], self.centroid_counts_[code, : len(counts)] = centroids, counts

    def _objective(self, problem: Problem, start: Tensor) -> Objective:
        if self.metric == "reused":
            return super()._objective(problem, start)
        centroids = self._centered(self._centroids()) @ problem.whitening.T
        used = self._tensor(self.centroid_counts_ > 0)
        batches = self._batches(problem, self._centered(self.means_) @ problem.whitening.T)
        log_shares = self._log_shares()

        def batch_loss(weight: Tensor) -> Tensor:
            x, codes = next(batches)
            return cross_entropy(ncmc_logits(weight, x, centroids, used) + log_shares, codes)

        def held_out_loss(weight: Tensor) -> float:
            readout = centroid_readout(centroids.flatten(0, 1) @ weight.T, used)
            return calibrate(readout(problem.held_x @ weight.T), problem.held_codes).loss

        return Objective(batch_loss, held_out_loss)

    def _centroids(self) -> np.ndarray:
        """The centroids [C, k, D], each moved as far as its class's mean is."""
        return self.centroids_ + (self._class_points() - self.means_)[:, None]

    def _prototypes(self) -> np.ndarray:
        return self._centroids().reshape(-1, len(self.center_))

    def _trained_prototypes(self) -> np.ndarray:
        return self._centroids()[self.centroid_counts_ > 0]

    def _readout(self, points: Tensor) -> Readout:
        return centroid_readout(points, self._tensor(self.centroid_counts_ > 0))

    def _row_cost(self) -> int:
        return self.centroid_counts_.size


def update_centroids(
    centroids: np.ndarray, counts: np.ndarray, x: Features, k: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """At most `k` centroids and their counts, for a class's new examples `x` and its `centroids` [j, D] so far.

    The earlier examples are gone, so each centroid stands in for its `counts` [j] of them.
    """
    from sklearn.cluster import KMeans  # slow to import, and only this estimator needs it

    new = x[:: math.ceil(len(x) / MAX_CLUSTERED_ROWS)].read()
    points = np.concatenate([centroids, new])
    weights = np.concatenate([counts, np.full(len(new), len(x) / len(new))])
    # Sorting along a random direction merges duplicates, and makes the result independent of the rows' order.
    keys = (points * np.random.default_rng(seed).normal(size=x.width)).sum(1)
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    points, weights = points[first], np.bincount(inverse, weights)
    if len(points) <= k:
        return points, weights
    init = centroids if len(centroids) == k else "k-means++"
    found = KMeans(k, init=init, n_init=1, random_state=seed).fit(points, sample_weight=weights)
    return found.cluster_centers_, np.bincount(found.labels_, weights, minlength=k)
