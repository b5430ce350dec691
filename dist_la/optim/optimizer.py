"""The optimiser and its learning rate."""

import math
from typing import Literal

import torch
from pydantic import Field, PositiveFloat
from torch import nn

from dist_la.config import Many, Settings, Share
from dist_la.optim.muon import Muon


class OptimizerSettings(Settings):
    kind: Literal["sgd", "adamw", "muon"] = "sgd"
    """The update rule. Under `muon`, biases and gains follow AdamW at a seventh of the rate."""
    lr: PositiveFloat = 0.03
    """The peak learning rate. It is not scaled with the batch size."""
    momentum: float = Field(0.9, ge=0, lt=1)
    """SGD's or Muon's momentum, or AdamW's β1."""
    weight_decay: float = Field(1e-4, ge=0)
    """Not applied to normalisation layers and biases."""


class ScheduleSettings(Settings):
    kind: Literal["step", "cosine", "linear"] = "step"
    """How the learning rate falls."""
    milestones: Many[PositiveFloat] = (152, 189)
    """The epochs after which `step` multiplies the rate by `factor`."""
    factor: Share = 0.1
    """See `milestones`."""
    ramp_epochs: float = Field(0, ge=0)
    """The rate rises linearly over this many epochs."""

    def factor_at(self, step: int, steps_per_epoch: int, epochs: int) -> float:
        """The share of the peak rate that the update after `step` steps takes."""
        epoch = step / steps_per_epoch
        ramp = min(1.0, (step + 1) / max(1.0, self.ramp_epochs * steps_per_epoch))
        if self.kind == "linear":
            return ramp * (1 - epoch / epochs)
        if self.kind == "cosine":
            return ramp * (1 + math.cos(math.pi * epoch / epochs)) / 2
        return ramp * self.factor ** sum(epoch >= milestone for milestone in self.milestones)


def build_optimizer(model: nn.Module, settings: OptimizerSettings) -> torch.optim.Optimizer:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in trained if parameter.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [parameter for parameter in trained if parameter.ndim <= 1], "weight_decay": 0.0},
    ]
    if settings.kind == "muon":
        groups[1]["scale"] = 1 / 7
        return Muon(groups, settings.lr, betas=(settings.momentum, 0.999), fused=True)
    if settings.kind == "adamw":
        return torch.optim.AdamW(groups, settings.lr, betas=(settings.momentum, 0.999), fused=True)
    return torch.optim.SGD(groups, settings.lr, momentum=settings.momentum, fused=True)


def set_rate(optimizer: torch.optim.Optimizer, rate: float) -> None:
    """A parameter group with a `scale` gets that multiple of the rate."""
    for group in optimizer.param_groups:
        group["lr"] = rate * group.get("scale", 1)
