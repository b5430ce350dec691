"""Minibatch descent with weight averaging and early stopping."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from dist_la.errors import UsageError
from dist_la.runtime.progress import Progress

MIN_GAIN = 2e-3  # the share of the held-out loss that a check must save to count as progress


class Objective(NamedTuple):
    """What to descend on. Both losses take the weight [d, D]; `batch_loss` draws a new batch at every call."""

    batch_loss: Callable[[Tensor], Tensor]
    held_out_loss: Callable[[Tensor], float]
    bias: Tensor | None = None  # a further parameter of `batch_loss`


def descend(
    start: Tensor, objective: Objective, *, learning_rate: float, max_steps: int, check_every: int, patience: int | None
) -> tuple[Tensor, int, float]:
    """Return the best weight seen, maybe `start` [d, D], the steps taken, and its held-out loss.

    With `patience=None` nothing is checked, and the last weight is returned with a loss of infinity.
    """
    weight, average = start.clone().requires_grad_(), start.clone()
    # The rows start at unit length, so this makes the rate a share of a typical entry, whatever D.
    optimizer = torch.optim.Adam([weight], lr=learning_rate / math.sqrt(start.shape[1]), fused=True)
    if objective.bias is not None:
        optimizer.add_param_group({"params": [objective.bias], "lr": learning_rate})
    best, least, stale = start, objective.held_out_loss(start) if patience else math.inf, 0
    step = 0
    with Progress("learning the metric" + " (it may stop early)" * bool(patience), max_steps) as progress:
        for step in range(1, max_steps + 1):
            optimizer.zero_grad()
            with torch.enable_grad():
                objective.batch_loss(weight).backward()
            optimizer.step()
            # Averaging over about the last quarter of the steps does the work of a decaying rate, with no set horizon.
            average.lerp_(weight.detach(), 4 / (step + 3))
            progress.advance()
            if step % check_every and step < max_steps:
                continue
            if not average.square().sum().isfinite():
                raise UsageError(f"Training diverged by step {step}: lower learning_rate={learning_rate}.")
            if patience:
                loss = objective.held_out_loss(average)
                if loss < (1 - MIN_GAIN) * least:
                    best, least, stale = average.clone(), loss, 0
                elif (stale := stale + 1) == patience:
                    break
    return best if patience else average, step, least
