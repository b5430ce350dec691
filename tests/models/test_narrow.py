import pytest
import torch
from torch import nn

from dist_la.models.narrow import NarrowBatchNorm


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize(("channels", "width"), [(20, 8), (40, 6), (20, 7), (32, 8)])
def test_it_equals_torchs_batchnorm(channels, width, dtype, tolerance):
    torch.manual_seed(0)
    x = (2 * torch.randn(5, channels, 3, width) + torch.arange(width)).to(dtype, memory_format=torch.channels_last)
    slope, found = torch.randn(x.shape).to(dtype), []
    for kind in (NarrowBatchNorm, nn.BatchNorm2d):
        layer, own = kind(channels), x.clone().requires_grad_()
        layer.weight.data, layer.bias.data = torch.linspace(-1, 2, channels), torch.linspace(1, -1, channels)
        y = layer(own).relu_()
        y.backward(slope)
        found.append([y, own.grad, layer.weight.grad, layer.bias.grad, *layer.buffers(), layer.eval()(x)])
    for ours, plain in zip(*found, strict=True):
        assert (ours - plain).float().norm() <= tolerance * plain.float().norm()
