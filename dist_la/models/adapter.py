"""A small network on top of a backbone, which Local Aggregation fits to one set of images."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_la.models.whitening import whitened_directions

_MOST_DIRECTIONS = 512


class Adapter(nn.Module):
    """Turns a backbone's summary of an image into features that suit few labels as well as many.

    A summary [B, C] holds several of the backbone's layers side by side, of the given `widths`. `whiten` puts it on
    the images' principal directions, and `embed` is the trained network that draws similar images together.
    """

    gains: Tensor
    centre: Tensor
    projection: Tensor

    def __init__(self, widths: Sequence[int], hidden: int, dim: int, power: float) -> None:
        super().__init__()
        self.widths, self.power = list(widths), power
        num_directions = min(sum(widths), _MOST_DIRECTIONS)
        self.num_features = dim + num_directions + 1
        self.register_buffer("gains", torch.ones(sum(widths)))
        self.register_buffer("centre", torch.zeros(sum(widths)))
        self.register_buffer("projection", torch.eye(sum(widths), num_directions))
        self.linear = nn.Linear(num_directions, dim)
        self.mlp = nn.Sequential(nn.Linear(num_directions, hidden), nn.GELU(), nn.Linear(hidden, dim))
        self._pass_through()

    @torch.no_grad()
    def calibrate(self, summaries: Tensor) -> None:
        """Fit the whitening to `summaries` [n, C], and undo any training."""
        self._pass_through()
        layers = self._unit_layers(summaries)
        if len(summaries) < 2 or not (summaries.isfinite().all() and torch.cat(layers, dim=1).var(dim=0).any()):
            return
        spreads = [layer.var(dim=0).sum().clamp(min=1e-8).sqrt().expand(layer.shape[1]) for layer in layers]
        self.gains.copy_(1 / torch.cat(spreads))  # so that the images differ as much in each layer as in any other
        balanced = torch.cat(layers, dim=1) * self.gains
        directions, gains = whitened_directions(balanced, self.power)
        self.centre.copy_(balanced.mean(dim=0))
        self.projection.copy_((directions * gains).flip(1)[:, : self.projection.shape[1]])

    def whiten(self, summaries: Tensor) -> Tensor:
        """Unit vectors in float32, with the strongest direction first."""
        with torch.autocast(summaries.device.type, enabled=False):
            balanced = torch.cat(self._unit_layers(summaries), dim=1) * self.gains
            return F.normalize((balanced - self.centre) @ self.projection)

    def embed(self, whitened: Tensor) -> Tensor:
        """[B, D] unit vectors in float32."""
        inputs = whitened * whitened.shape[1] ** 0.5
        return F.normalize((self.linear(inputs) + self.mlp(inputs)).float())

    def forward(self, summaries: Tensor) -> Tensor:
        """[B, num_features] unit vectors: the embedding, the whitened summary and a constant.

        The embedding lets a few labels reach a whole group of images, and the summary keeps the detail that tells
        close neighbours apart. Both are centred, so without the constant, the mean of a class that holds most of the
        images would be short, and its direction noise.
        """
        whitened = self.whiten(summaries)
        return F.normalize(torch.cat([self.embed(whitened), whitened, torch.ones_like(whitened[:, :1])], dim=1))

    def _unit_layers(self, summaries: Tensor) -> list[Tensor]:
        return [F.normalize(layer) for layer in summaries.float().split(self.widths, dim=1)]

    def _pass_through(self) -> None:
        """Make `embed` return the strongest directions, so that the first neighbours are the backbone's own."""
        nn.init.eye_(self.linear.weight)
        for parameter in (self.linear.bias, *self.mlp[-1].parameters()):
            nn.init.zeros_(parameter)
