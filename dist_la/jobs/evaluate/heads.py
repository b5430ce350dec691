"""The probes that train by SGD on augmented images: a head for each layer and rate, on one backbone pass."""

import math
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MAX_INPUTS = 200_000


def flattened(output: Tensor) -> Tensor:
    """A feature map's values, average-pooled to the largest square that stays within MAX_INPUTS."""
    if output.ndim == 4 and output[0].numel() > MAX_INPUTS:
        output = F.adaptive_avg_pool2d(output, math.isqrt(MAX_INPUTS // output.shape[1]))
    return output.flatten(1).float()


class Heads(nn.Module):
    """A linear classifier for each layer in `example`, a batch of the encoder's outputs, and each learning rate."""

    def __init__(self, example: Mapping[str, Tensor], rates: Sequence[float], num_classes: int) -> None:
        super().__init__()
        self.keys = [(layer, rate) for layer in example for rate in rates]
        self.heads = nn.ModuleList(nn.Linear(flattened(example[layer]).shape[1], num_classes) for layer, _ in self.keys)
        for parameter in self.parameters():
            nn.init.zeros_(parameter)  # the problem is convex, and all rates start alike

    def forward(self, outputs: Mapping[str, Tensor]) -> Tensor:
        """The logits [heads, B, classes], with the heads in the order of `keys`."""
        inputs = {layer: flattened(output) for layer, output in outputs.items()}
        return torch.stack([head(inputs[layer]) for (layer, _), head in zip(self.keys, self.heads, strict=True)])

    def optimizer(self, momentum: float, weight_decay: float) -> torch.optim.Optimizer:
        """SGD in which `set_rate(optimizer, factor)` gives each head its own learning rate times that factor."""
        groups = [
            {"params": head.parameters(), "scale": rate} for (_, rate), head in zip(self.keys, self.heads, strict=True)
        ]
        return torch.optim.SGD(groups, momentum=momentum, weight_decay=weight_decay, fused=True)
