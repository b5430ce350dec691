"""Decorrelate a backbone's pooled features, so that a few strong directions do not decide every cosine."""

import torch
from torch import Tensor, nn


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
        """`features` [n, C] are the backbone's own."""
        if len(features) < 2 or not (features.isfinite().all() and features.var(dim=0).any()):
            return
        variances, directions = torch.linalg.eigh(torch.cov(features.double().T).view(len(self.centre), -1))
        # With few images for so many features, the weak directions are noise, and are hardly raised.
        floor = 0.01 + (features.shape[1] / len(features)) ** 2
        gains = ((variances / variances.mean() + floor) / (1 + floor)) ** -self.power
        self.centre.copy_(features.mean(dim=0))
        self.matrix.copy_(directions * gains @ directions.T)

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return (features.float() - self.centre) @ self.matrix
