"""The closed-form start of W: whiten by the shrunk within-class covariance, then keep the leading directions."""

from collections.abc import Iterable

import torch
from torch import Tensor

from dist_la.classifiers.calibration import calibrate
from dist_la.classifiers.readouts import mean_readout

# From the Euclidean metric to full whitening. The smallest serve columns whose units differ by orders of magnitude.
SHRINKAGES = (1.0, 0.95, 0.8, 0.5, 0.2, 0.05, 1e-2, 1e-3, 1e-4, 1e-6, 1e-9, 1e-12)
MIN_GAIN = 0.01  # the share of the held-out loss that less shrinkage must save


class WithinClass:
    """The eigendecomposition of the within-class covariance, from chunks [n, D] of examples minus their means."""

    def __init__(self, residuals: Iterable[Tensor]) -> None:
        count, scatter = 0, torch.zeros(())
        for chunk in residuals:
            count, scatter = count + len(chunk), scatter + chunk.T @ chunk
        variances, self.axes = torch.linalg.eigh(scatter / count)
        self.variances = variances.clamp(min=0)

    def gains(self, shrinkage: float) -> Tensor:
        """What whitening multiplies each axis by [D]."""
        average = self.variances.mean()
        if average < 1e-12:  # no class varies, so there is nothing to whiten by
            return torch.ones_like(self.variances)
        return ((1 - shrinkage) * self.variances + shrinkage * average).rsqrt()

    def whitening(self, shrinkage: float) -> Tensor:
        """The symmetric whitening matrix [D, D], which does not depend on the signs of the axes."""
        return (self.axes * self.gains(shrinkage)) @ self.axes.T

    def best_shrinkage(self, x: Tensor, codes: Tensor, means: Tensor) -> float:
        """The shrinkage with which `means` [C, D] best classify the held-out `x` [n, D] as `codes` [n]."""
        x, means = (x @ self.axes).float(), (means @ self.axes).float()
        best, least = 1.0, torch.inf
        for shrinkage in SHRINKAGES:
            gains = self.gains(shrinkage).float()
            loss = calibrate(mean_readout(means * gains)(x * gains), codes).loss
            if loss < (1 - MIN_GAIN) * least:
                best, least = shrinkage, loss
        return best

    def leading_directions(self, whitening: Tensor, means: Tensor, rank: int) -> Tensor:
        """Orthonormal rows [rank, D] that keep the most variance after `whitening`.

        The variance is between and within the classes: LDA's directions come first, and principal ones fill the
        rank beyond C - 1, which classes added later need.
        """
        if rank == len(whitening):
            return torch.eye(rank, dtype=whitening.dtype, device=whitening.device)
        spread = means - means.mean(0)
        total = spread.T @ spread / len(means) + (self.axes * self.variances) @ self.axes.T
        return torch.linalg.eigh(whitening @ total @ whitening).eigenvectors[:, -rank:].flip(1).T
