"""The one factor on squared distances that makes probabilities honest."""

import math
from typing import NamedTuple

import torch
from scipy.optimize import minimize_scalar
from torch import Tensor
from torch.nn.functional import softplus

from dist_la.classifiers.readouts import Logits

MAX_ROWS, MIN_ROWS, MAX_LOGITS = 5000, 500, 10_000_000


class Calibration(NamedTuple):
    precision: float
    loss: float


def num_scored_rows(num_classes: int) -> int:
    """How many examples to calibrate on, so that their logits stay small beside the rest of a fit."""
    return min(MAX_ROWS, max(MIN_ROWS, MAX_LOGITS // num_classes))


def calibrate(logits: Logits, codes: Tensor) -> Calibration:
    """The precision with the least log-loss for the true classes `codes` [n], and that loss.

    As in Platt's scaling the target is (n + 1) / (n + 2) rather than 1: n right answers do not prove certainty, and
    without this the best precision for separable classes is infinite.
    """
    doubt = 1 / (len(codes) + 2)

    def loss(log_precision: float) -> float:
        values = logits(math.exp(log_precision))
        own = values.gather(1, codes[:, None])
        values.scatter_(1, codes[:, None], -torch.inf)
        top = values.amax(1, keepdim=True)
        # The clamp changes nothing that float32 can see, and avoids the CPU's slow path for tiny exponentials.
        log_odds = own - top - values.sub_(top).clamp_(min=-50).exp_().sum(1, keepdim=True).log()
        return float((softplus(-log_odds) + doubt * log_odds).mean())

    # Searching the log of the loss keeps the parabolic steps useful where the loss grows exponentially.
    best = minimize_scalar(lambda t: math.log(loss(t)), bounds=(-14, 14), method="bounded", options={"xatol": 0.01})
    return Calibration(math.exp(best.x), math.exp(best.fun))
