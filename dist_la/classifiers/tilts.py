"""A tilt t adds t·(Wx - Wμ) to its class's logit, so that each class's boundaries can be learned on their own.

That is zero on average over the class's own examples, so a class without a tilt can still compete. The read-out has it
as a move of the class's point: -½‖Wx - Wμ‖² + t·(Wx - Wμ) = -½‖Wx - (Wμ + t)‖² + ½‖t‖².
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from dist_la.classifiers.descent import Objective, descend

SPEED = 0.4  # of a tilt, relative to the learning rate
HALF_SPEED_COUNT = 50  # a class of this many examples tilts at half that speed, since few examples would mislead it
STEPS, ADDED_PER_BATCH = 80, 128  # of `place`, whose batches have three times as many examples of the known classes


def speeds(counts: Tensor) -> Tensor:
    """[C, 1] what each class's parameter is multiplied by to give its tilt."""
    return (SPEED * counts / (counts + HALF_SPEED_COUNT)).float()[:, None]


def tilted_logits(z: Tensor, means: Tensor, tilts: Tensor) -> Tensor:
    """[B, C] up to a constant in each row, for the projected examples `z` [B, d] and `means` [C, d]."""
    return torch.addmm(-(means * (0.5 * means + tilts)).sum(1), z, (means + tilts).T)


class Added(NamedTuple):
    """K added classes, after the projection."""

    z: Tensor  # [n, d] their examples
    codes: Tensor  # [n] each one's position among these classes
    means: Tensor  # [K, d]
    counts: Tensor  # [K]


class Known(NamedTuple):
    """The other classes, whose examples are gone, after the projection."""

    means: Tensor  # [C, d]
    points: Tensor  # [C, d] the means plus their tilts
    biases: Tensor  # [C]
    deviations: Tensor  # [m, d] drawn from a Gaussian with the within-class covariance


def place(
    added: Added, known: Known, noise: Tensor, learning_rate: float, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Learn the tilts [K, d] of added classes, and their biases [K] in the read-out. The known classes do not change.

    A known class's example is stood in for by its mean plus a deviation: a Gaussian one, or an added example's, which
    has the heavy tails of real features. Rows of `noise` [m, d] are added to all examples, against overfitting.
    """
    real_deviations, speed = added.z - added.means[added.codes], speeds(added.counts)
    known_levels = known.biases - 0.5 * known.points.square().sum(1)
    # How often each class is drawn. With the logarithms of these added to the logits, what is learned favours none.
    added_shares = added.codes.bincount(minlength=len(speed)) / len(added.codes)
    log_shares = torch.cat([added_shares, torch.full_like(known_levels, 3 / len(known_levels))]).log()

    def draw(rows: Tensor, size: int) -> Tensor:
        return torch.as_tensor(rng.integers(len(rows), size=size), device=rows.device)

    def batch_loss(tilts: Tensor, biases: Tensor) -> Tensor:
        new, old = draw(added.z, ADDED_PER_BATCH), draw(known.means, 3 * ADDED_PER_BATCH)
        deviations = torch.cat([rows[draw(rows, len(old) // 2)] for rows in (real_deviations, known.deviations)])
        z = torch.cat([added.z[new], known.means[old] + deviations])
        z += noise[draw(noise, len(z))]
        added_logits = tilted_logits(z, added.means, speed * tilts) + speed[:, 0] * biases
        logits = torch.cat([added_logits, torch.addmm(known_levels, z, known.points.T)], dim=1)
        return cross_entropy(logits + log_shares, torch.cat([added.codes[new], len(speed) + old]))

    start = torch.zeros_like(added.means), torch.zeros_like(added_shares)
    (tilts, biases), _, _ = descend(start, [learning_rate, 4 * learning_rate], Objective(batch_loss), STEPS)
    return speed * tilts, speed[:, 0] * biases + 0.5 * (speed * tilts).square().sum(1)
