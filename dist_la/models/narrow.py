"""BatchNorm for layers whose channels do not fill a CPU's vector registers."""

import math
from typing import Any

import torch
from torch import Tensor, nn

_LANES = 16


class NarrowBatchNorm(nn.BatchNorm2d):
    """The same function and weights as `nn.BatchNorm2d`, in less than half the time for 20 channels on a CPU.

    With channels last, a few neighbouring pixels can be read as one pixel whose channels do fill the registers.
    """

    def forward(self, x: Tensor) -> Tensor:
        fold = _LANES // math.gcd(_LANES, self.num_features)
        foldable = fold > 1 and x.shape[3] % fold == 0 and x.is_contiguous(memory_format=torch.channels_last)
        if not (self.training and x.is_cpu and foldable) or torch.compiler.is_compiling():
            return super().forward(x)
        y, mean, variance = _Folded.apply(x, self.weight, self.bias, fold, self.eps)
        count, running = x.numel() // self.num_features, dict(self.named_buffers())
        running["running_mean"].lerp_(mean, self.momentum or 0)
        running["running_var"].lerp_(variance * count / (count - 1), self.momentum or 0)
        running["num_batches_tracked"].add_(1)
        return y


class _Folded(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor, fold: int, eps: float) -> tuple[Tensor, ...]:
        means, variances = (each.view(fold, -1) for each in _moments(_fold(x, fold), weight.repeat(fold)))
        mean, variance = means.mean(dim=0), variances.mean(dim=0) + means.var(dim=0, correction=0)
        inverse = (variance + eps).rsqrt()
        context.fold = fold
        context.save_for_backward(x, weight, mean, inverse)
        context.mark_non_differentiable(mean, variance)
        return _affine(x, weight * inverse, bias - mean * weight * inverse, fold), mean, variance

    @staticmethod
    def backward(context: Any, slope: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, mean, inverse), fold = context.saved_tensors, context.fold
        slope = _fold(slope.contiguous(memory_format=torch.channels_last), fold)
        wide = [each.repeat(fold) for each in (weight, mean, inverse)]
        sums = torch.ops.aten.native_batch_norm_backward(
            slope, _fold(x, fold), wide[0], None, None, *wide[1:], True, 0, [False, True, True]
        )
        by_weight, by_bias = (each.view(fold, -1).sum(dim=0) for each in sums[1:])
        # The slope in x is gain · (slope - its mean - its part along the normalised x).
        gain, count = (weight * inverse).to(x.dtype), x.numel() // len(weight)
        along = by_weight * inverse / count
        by_x = _affine(x, -gain * along, gain * (mean * along - by_bias / count), fold)
        _fold(by_x, fold).addcmul_(slope, gain.repeat(fold)[:, None, None])
        return by_x, by_weight, by_bias, None, None


def _fold(x: Tensor, fold: int) -> Tensor:
    """A view [B, fold · C, H, W / fold] of [B, C, H, W]."""
    return x.permute(0, 2, 3, 1).view(len(x), x.shape[2], -1, fold * x.shape[1]).permute(0, 3, 1, 2)


def _moments(x: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    # Without running statistics in full precision, the result would be rounded to that of `x`.
    return torch.batch_norm_update_stats(x, torch.zeros_like(like), torch.zeros_like(like), 0)


def _affine(x: Tensor, scale: Tensor, shift: Tensor, fold: int) -> Tensor:
    """x · scale + shift by channel, in one pass and with one rounding."""
    scale, shift, y = scale.repeat(fold), shift.repeat(fold), torch.empty_like(x)
    unit = torch.zeros_like(scale), torch.ones_like(scale)
    out = _fold(y, fold), scale.new_empty(0), scale.new_empty(0)
    torch.native_batch_norm(_fold(x, fold), scale, shift, *unit, False, 0, 0, out=out)
    return y
