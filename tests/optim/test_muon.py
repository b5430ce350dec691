import copy

import pytest
import torch
from torch import nn

from dist_la.config.optimizer import OptimizerSettings
from dist_la.optim.optimizer import build_optimizer, set_rate


@pytest.mark.parametrize("shape", [(4, 6), (40, 2)], ids=["wide", "tall"])
def test_a_step_is_the_polynomial_of_the_singular_values_and_biases_follow_adam(shape, device):
    torch.manual_seed(0)
    layer = nn.Conv2d(shape[1], shape[0], 3).to(device, memory_format=torch.channels_last)
    optimizer = build_optimizer(layer, OptimizerSettings(kind="muon", weight_decay=0.1))
    set_rate(optimizer, 0.07)
    momentum = 0
    for step in range(2):
        weight, bias = layer.weight.detach().clone(), layer.bias.detach().clone()
        layer.weight.grad, layer.bias.grad = slope, _ = torch.randn_like(weight), torch.ones_like(bias)
        optimizer.step()
        momentum = 0.9 * momentum + 0.1 * slope
        left, values, right = torch.linalg.svd((0.9 * momentum + 0.1 * slope).flatten(1), full_matrices=False)
        values = values / values.norm()
        for _ in range(3):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        plain = left * values @ right * max(1, shape[0] / (9 * shape[1])) ** 0.5
        moved = (weight * (1 - 0.007) - layer.weight).flatten(1) / 0.07
        assert (moved - plain).norm() < 0.05 * plain.norm(), step
        torch.testing.assert_close(layer.bias, bias - 0.01)


def test_weights_of_one_shape_move_as_each_would_alone(device):
    torch.manual_seed(0)
    together = nn.Sequential(nn.Conv2d(4, 6, 2), nn.Linear(3, 5), nn.Linear(16, 6), nn.Conv2d(4, 6, 2)).to(device)
    apart = copy.deepcopy(together)
    optimizers = [build_optimizer(each, OptimizerSettings(kind="muon")) for each in (together, *apart)]
    for step in range(3):
        for number, (one, other) in enumerate(zip(together, apart, strict=True)):
            if (step, number) != (1, 0):  # a weight without a gradient stays where it is
                one.weight.grad = 10**number * torch.randn_like(one.weight)
                other.weight.grad = one.weight.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(together.state_dict(), apart.state_dict(), rtol=0, atol=2e-3)
