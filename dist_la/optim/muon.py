"""Muon (Jordan et al., 2024): a weight matrix moves along its momentum, with the singular values evened out.

torch's own takes neither convolutions nor the biases and gains, which follow AdamW here.
"""

import math
from typing import Any

import torch
from torch import Tensor

from dist_la.runtime.hardware import has_bf16

_POLYNOMIAL = 3.4445, -4.775, 2.0315  # the authors' coefficients, which raise small singular values fastest
_ITERATIONS = 3


class Muon(torch.optim.AdamW):
    """The first group of parameters holds the matrices and the convolutions."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        group = self.param_groups[0]
        beta, rate = group["betas"][0], group["lr"]
        for weight in (weight for weight in group["params"] if weight.grad is not None):
            if not (state := self.state[weight]):
                state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))  # AdamW loads none without a step
            ahead = weight.grad.lerp(state["momentum"].lerp_(weight.grad, 1 - beta), beta).movedim(1, -1)
            matrix = orthogonalise(ahead.flatten(1))
            weight.mul_(1 - rate * group["weight_decay"])
            size = rate * math.sqrt(max(1, matrix.shape[0] / matrix.shape[1]))
            weight.sub_(matrix.reshape(ahead.shape).movedim(-1, 1), alpha=size)
            weight.grad = None  # so that AdamW passes it over
        super().step()


def orthogonalise(matrix: Tensor) -> Tensor:
    """The same singular vectors, with all but the smallest singular values near 1, by Newton-Schulz iterations."""
    tall, (linear, cubic, quintic) = matrix.shape[0] > matrix.shape[1], _POLYNOMIAL
    x = (matrix / (matrix.norm() + 1e-12)).to(torch.bfloat16 if has_bf16(matrix.device) else torch.float32)
    x = x.T if tall else x
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x.T if tall else x
