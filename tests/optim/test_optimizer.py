"""The learning rate, over time and over the layers."""

import pytest
from torch import nn

from dist_la.config.optimizer import LayerwiseOptimizerSettings, ScheduleSettings
from dist_la.optim.optimizer import build_optimizer, set_rate


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        ({"kind": "linear"}, [1, 0.75, 0.5, 0.025]),
        ({"kind": "linear", "ramp_epochs": 2}, [0.05, 0.55 * 0.75, 0.5, 0.025]),
        ({"kind": "cosine"}, [1, 0.853553, 0.5, 0.001541]),
        ({"kind": "step", "milestones": (2, 3)}, [1, 1, 0.1, 0.01]),
    ],
)
def test_the_schedules_over_four_epochs_of_ten_steps(schedule, factors):
    found = [ScheduleSettings(**schedule).factor_at(step, 10, 4) for step in (0, 10, 20, 39)]
    assert found == pytest.approx(factors, abs=1e-6)


def test_the_rate_rises_geometrically_over_the_trained_layers():
    network = nn.Sequential(*(nn.Linear(2, 2) for _ in range(4)))
    network[0].requires_grad_(False)
    optimizer = build_optimizer(network, LayerwiseOptimizerSettings(kind="adamw", first_layer_rate=0.25))
    set_rate(optimizer, 8)
    rates = {id(parameter): group["lr"] for group in optimizer.param_groups for parameter in group["params"]}
    assert [rates.get(id(parameter)) for parameter in network.parameters()] == [None, None, 2, 2, 4, 4, 8, 8]
