"""Decorrelate a backbone's pooled features, so that a few strong directions do not decide every cosine."""

import torch
from torch import Tensor, nn

_WEIGHT_OF_MAPS = 0.5  # the spread of a feature map's values, where the pooled vector's have 1


def whitened_directions(features: Tensor, power: float) -> tuple[Tensor, Tensor]:
    """The principal directions of `features` [n, C] as columns, weakest first, and the gain [C] that whitens each."""
    variances, directions = torch.linalg.eigh(torch.cov(features.double().T).view(features.shape[1], -1))
    # With few images for so many features, the weak directions are noise, and are hardly raised.
    floor = 0.01 + (features.shape[1] / len(features)) ** 2
    return directions, ((variances / variances.mean() + floor) / (1 + floor)) ** -power


def leading_subspace(centred: Tensor, count: int) -> Tensor:
    """Orthonormal columns [C, count] that hold most of the variance of `centred` [n, C], by subspace iteration."""
    basis = torch.randn(centred.shape[1], count, generator=torch.Generator().manual_seed(0)).to(centred)
    if count == len(basis):
        return torch.eye(count).to(centred)
    for _ in range(2):
        basis = torch.linalg.qr(centred.T @ (centred @ basis) / len(centred) + 1e-6 * basis).Q
    return basis


class FeatureWhitening(nn.Module):
    """Scales each principal direction by its variance to the power of `-power`. Until `fit` it gives the pooled vector.

    It reads that vector's `num_features` values and then `num_from_maps` more, and gives `num_features`.
    """

    centre: Tensor
    matrix: Tensor

    def __init__(self, num_features: int, power: float, num_from_maps: int = 0) -> None:
        super().__init__()
        self.power = power
        self.register_buffer("centre", torch.zeros(num_features + num_from_maps))
        self.register_buffer("matrix", torch.eye(num_features + num_from_maps, num_features))

    def fit(self, features: Tensor) -> None:
        """Fit to a sample's `features` [n, C]. Too few, constant or non-finite ones change nothing."""
        if len(features) < 2 or not (features.isfinite().all() and features.var(dim=0).any()):
            return
        self.centre.copy_(features.mean(dim=0))
        num_read, num_given = self.matrix.shape
        if num_read == num_given:
            directions, gains = whitened_directions(features, self.power)
            self.matrix.copy_(directions * gains @ directions.T)
            return
        variances = features.var(dim=0)
        scales = (variances + 1e-3 * variances.mean()).rsqrt()  # since each layer has a unit of its own
        scales[num_given:] *= _WEIGHT_OF_MAPS
        balanced = (features - self.centre).mul_(scales)
        basis = leading_subspace(balanced, num_given)
        directions, gains = whitened_directions(balanced @ basis, self.power)
        self.matrix.copy_(scales[:, None] * basis @ (directions * gains).flip(1).float())

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return (features.float() - self.centre) @ self.matrix
