"""Networks for images of about 32 px that learn something in minutes on a CPU."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_la.models.backbone import Backbone


class PatchWhitening(nn.Module):
    """A fixed convolution that decorrelates 2 × 2 patches, which spares a short run from learning to."""

    channels = 24
    filters: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("filters", torch.zeros(self.channels, 3, 2, 2))

    def calibrate(self, images: Tensor) -> None:
        patches = F.unfold(images, 2).transpose(1, 2).flatten(0, 1).double()
        variances, directions = torch.linalg.eigh(patches.T @ patches / len(patches))
        filters = (directions / (variances + 5e-4).sqrt()).T.reshape(-1, 3, 2, 2)
        self.filters.copy_(torch.cat([filters, -filters]))  # with both signs, the ReLU loses nothing

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.filters, stride=2).relu_()


class SmallNet(Backbone):
    """A stem, then a 3 × 3 convolution for each of `widths`. The stem and the first two halve the resolution."""

    def __init__(self, widths: Sequence[int], whiten: bool) -> None:
        super().__init__()
        inputs = [PatchWhitening.channels, *widths]
        self.stem = PatchWhitening() if whiten else _block(3, inputs[0], halve=True)
        self.blocks = nn.ModuleList(_block(inputs[n], width, halve=n < 2) for n, width in enumerate(widths))
        # Averages of ReLUs are all positive. Centred, their cosines tell images apart much better.
        self.centre = nn.BatchNorm1d(widths[-1], affine=False)
        self.num_features, self.starts_from_data = widths[-1], whiten

    def calibrate(self, images: Tensor) -> None:
        if isinstance(self.stem, PatchWhitening):
            self.stem.calibrate(images)

    def stages(self) -> list[nn.Module]:
        return [self.stem, *self.blocks]

    def pool(self, x: Tensor) -> Tensor:
        return self.centre(super().pool(x))


def _block(inputs: int, outputs: int, halve: bool) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        nn.MaxPool2d(2, ceil_mode=True) if halve else nn.Identity(),  # first, so that the rest has a quarter to do
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )
