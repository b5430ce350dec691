"""The optimiser and its learning rate."""

import math

import torch
from torch import nn

from dist_la.train.settings import OptimizerSettings, ScheduleSettings


def build_optimizer(model: nn.Module, settings: OptimizerSettings) -> torch.optim.Optimizer:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in trained if parameter.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [parameter for parameter in trained if parameter.ndim <= 1], "weight_decay": 0.0},
    ]
    if settings.kind == "adamw":
        return torch.optim.AdamW(groups, settings.lr, betas=(settings.momentum, 0.999), fused=True)
    return torch.optim.SGD(groups, settings.lr, momentum=settings.momentum, fused=True)


def rate_factor(schedule: ScheduleSettings, step: int, steps_per_epoch: int, epochs: int) -> float:
    """The share of the peak rate that the update after `step` steps takes."""
    epoch = step / steps_per_epoch
    ramp = min(1.0, (step + 1) / max(1.0, schedule.ramp_epochs * steps_per_epoch))
    if schedule.kind == "cosine":
        return ramp * (1 + math.cos(math.pi * epoch / epochs)) / 2
    return ramp * schedule.factor ** sum(epoch >= milestone for milestone in schedule.milestones)
