"""Backbones and heads by name."""

from collections.abc import Callable
from typing import Literal

from pydantic import Field, PositiveInt, field_validator
from torch import nn

from dist_la.config import Many, Settings
from dist_la.models.backbone import Backbone
from dist_la.models.classic import Classic
from dist_la.models.from_timm import PREFIX, TimmBackbone
from dist_la.models.resnet import PreActResNet, ResNet, SlimResNet
from dist_la.models.small import SmallNet

BACKBONES: dict[str, Callable[["ModelSettings"], Backbone]] = {
    "alexnet": lambda _: Classic("alexnet"),
    "vgg16": lambda _: Classic("vgg16"),
    "resnet18": lambda _: ResNet("resnet18"),
    "resnet50": lambda _: ResNet("resnet50"),
    "resnet18-preact": lambda _: PreActResNet((2, 2, 2, 2), bottleneck=False),
    "resnet50-preact": lambda _: PreActResNet((3, 4, 6, 3), bottleneck=True),
    "resnet18-32px": lambda _: ResNet("resnet18", small_stem=True),
    "resnet18-slim": lambda _: SlimResNet(),
    "small": lambda model: SmallNet(model.widths, whiten=False),
    "small-whitened": lambda model: SmallNet(model.widths, whiten=True),
}


class ModelSettings(Settings):
    backbone: str = "resnet50"
    """alexnet, vgg16, resnet18, resnet50, resnet18-preact, resnet50-preact, resnet18-32px, resnet18-slim, small,
    small-whitened or timm:<name>."""
    widths: Many[PositiveInt] = Field((48, 96, 192), min_length=1)
    """The channels of each convolution of the two small backbones."""
    head: Literal["linear", "mlp", "plain-mlp", "none"] = "linear"
    """What maps the pooled features to the embedding. `mlp` has BatchNorm, and `plain-mlp` has none."""
    hidden: PositiveInt = 2048
    """The width of the MLP head."""
    dim: PositiveInt = 128
    """The size of the embedding, D."""
    whiten: float = Field(0, ge=0, le=0.5)
    """Decorrelate the pooled features that `train` leaves, fitted on its images: 0 not at all, 0.5 fully."""

    @field_validator("backbone")
    @classmethod
    def _known(cls, name: str) -> str:
        if name not in BACKBONES and not name.startswith(PREFIX):
            raise ValueError(f"choose one of {', '.join(BACKBONES)} or {PREFIX}<name>")
        return name


def build_backbone(model: ModelSettings, image_size: int, pretrained: bool = False) -> Backbone:
    if model.backbone.startswith(PREFIX):
        return TimmBackbone(model.backbone.removeprefix(PREFIX), image_size, pretrained)
    return BACKBONES[model.backbone](model)


def build_head(model: ModelSettings, num_features: int) -> nn.Module:
    if model.head == "mlp":
        hidden = [
            nn.Linear(num_features, model.hidden, bias=False),
            nn.BatchNorm1d(model.hidden),
            nn.ReLU(inplace=True),
        ]
        return nn.Sequential(*hidden, nn.Linear(model.hidden, model.dim))
    if model.head == "plain-mlp":
        return nn.Sequential(nn.Linear(num_features, model.hidden), nn.ReLU(), nn.Linear(model.hidden, model.dim))
    return nn.Linear(num_features, model.dim) if model.head == "linear" else nn.Identity()
