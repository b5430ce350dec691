"""The paper's scores and losses, as pure functions. `weight` is W [d, D]; B is the batch and C the classes."""

import torch
from torch import Tensor


def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """[n, m] between the rows of `a` [n, d] and `b` [m, d]."""
    lengths = torch.linalg.vector_norm(b, dim=1).square()  # unlike `b.square()`, this makes no copy of `b`
    return torch.addmm(lengths, a, b.T, alpha=-2) + a.square().sum(1, keepdim=True)


def ncmml_logits(weight: Tensor, x: Tensor, means: Tensor) -> Tensor:
    """-½‖Wx - Wμ‖² [B, C] for `x` [B, D] and `means` [C, D]."""
    return -0.5 * squared_distances(x @ weight.T, means @ weight.T)


def tied_bias(weight: Tensor, means: Tensor) -> Tensor:
    """-½‖Wμ‖² [C], with which the small-batch logits give NCMML's posterior."""
    return -0.5 * (means @ weight.T).square().sum(1)


def small_batch_logits(weight: Tensor, x: Tensor, means: Tensor, bias: Tensor) -> Tensor:
    """xᵀWᵀWμ + bias [B, C], in an order that never projects the means."""
    return torch.addmm(bias, x @ weight.T @ weight, means.T)


def sum_centroids(logits: Tensor, used: Tensor) -> Tensor:
    """Class logits [B, C] from centroid logits [B, C·k]. `used` [C, k] is false where a class has fewer than k."""
    return logits.unflatten(1, used.shape).masked_fill(~used, -torch.inf).logsumexp(2)


def ncmc_logits(weight: Tensor, x: Tensor, centroids: Tensor, used: Tensor) -> Tensor:
    """Logits [B, C] whose softmax is the sum of the posteriors of each class's `centroids` [C, k, D]."""
    return sum_centroids(ncmml_logits(weight, x, centroids.flatten(0, 1)), used)


def triplet_loss(weight: Tensor, queries: Tensor, targets: Tensor, others: Tensor, is_negative: Tensor) -> Tensor:
    """The mean of [1 + d(q, p) - d(q, n)]₊ over all triplets.

    `queries` [B, D], `targets` [B, T, D], `others` [M, D]; `is_negative` [B, M] marks the others of another class.
    """
    near = ((queries[:, None] - targets) @ weight.T).square().sum(2)  # [B, T]
    far = squared_distances(queries @ weight.T, others @ weight.T)  # [B, M]
    hinge = (1 + near[:, :, None] - far[:, None]).relu().mean(1)
    return (hinge * is_negative).sum() / is_negative.sum().clamp(min=1)
