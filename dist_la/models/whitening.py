"""Decorrelate a backbone's pooled features, so that a few strong directions do not decide every cosine."""

import torch
from torch import Tensor, nn


def whitened_directions(features: Tensor, power: float) -> tuple[Tensor, Tensor]:
    """The principal directions of `features` [n, C] as columns, weakest first, and the gain [C] that whitens each."""
    variances, directions = torch.linalg.eigh(torch.cov(features.double().T).view(features.shape[1], -1))
    # With few images for so many features, the weak directions are noise, and are hardly raised.
    floor = 0.01 + (features.shape[1] / len(features)) ** 2
    return directions, ((variances / variances.mean() + floor) / (1 + floor)) ** -power


class FeatureWhitening(nn.Module):
    """Scales each principal direction by its variance to the power of `-power`. It is the identity until `fit`."""

    centre: Tensor
    matrix: Tensor

    def __init__(self, num_features: int, power: float) -> None:
        super().__init__()
        self.power = power
        self.register_buffer("centre", torch.zeros(num_features))
        self.register_buffer("matrix", torch.eye(num_features))

    def fit(self, features: Tensor) -> None:
        """Fit to the backbone's pooled `features` [n, C]. Too few, constant or non-finite ones change nothing."""
        if len(features) < 2 or not (features.isfinite().all() and features.var(dim=0).any()):
            return
        directions, gains = whitened_directions(features, self.power)
        self.centre.copy_(features.mean(dim=0))
        self.matrix.copy_(directions * gains @ directions.T)

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return (features.float() - self.centre) @ self.matrix
