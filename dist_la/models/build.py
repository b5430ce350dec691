"""Backbones and heads by name."""

from collections.abc import Callable
from typing import Literal

from pydantic import Field, PositiveInt, field_validator, model_validator
from torch import nn

from dist_la.config import Many, Settings
from dist_la.models import from_timm, from_torchvision
from dist_la.models.backbone import Backbone
from dist_la.models.classic import Classic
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
    """The network: alexnet, vgg16, resnet18, resnet50, resnet18-preact, resnet50-preact, resnet18-32px, resnet18-slim,
    small, small-whitened, timm:<name> or torchvision:<name>."""
    widths: Many[PositiveInt] = Field((48, 96, 192), min_length=1)
    """The channels of each convolution of the backbones `small` and `small-whitened`."""
    head: Literal["linear", "mlp", "plain-mlp", "adapter", "none"] = "linear"
    """What maps the backbone's output to the embedding that the loss sees. `mlp` has BatchNorm, `plain-mlp` has none,
    and `adapter` is the one of `model.features=adapted`."""
    hidden: PositiveInt = 2048
    """The width of the hidden layer in an MLP head and in the adapter."""
    dim: PositiveInt = 128
    """The size of the embedding, D."""
    whiten: float = Field(0, ge=0, le=0.5)
    """How far the encoder's features are decorrelated on the training images: 0 not at all, 0.5 fully."""
    features: Literal["backbone", "joined", "adapted"] = "backbone"
    """What the encoder returns: the backbone's pooled vector; that vector `joined` with the embedding, which suits few
    labels better; or the output of an adapter, a small network that `adapt` fits on top of a pretrained backbone."""
    adapter_maps: Many[str] = ()
    """The backbone's feature maps, such as conv3,conv4, whose averages the adapter reads beside the pooled vector."""

    @field_validator("backbone")
    @classmethod
    def _known(cls, name: str) -> str:
        if name not in BACKBONES and not name.startswith((from_timm.PREFIX, from_torchvision.PREFIX)):
            raise ValueError(f"choose one of {', '.join(BACKBONES)}, timm:<name> or torchvision:<name>")
        return name

    @model_validator(mode="after")
    def _head_suits_features(self) -> "ModelSettings":
        if (self.head == "adapter") != (self.features == "adapted"):
            raise ValueError("model.head=adapter and model.features=adapted need each other")
        if self.head == "none" and self.features == "joined":
            raise ValueError("model.features=joined needs a head")
        return self


def build_backbone(model: ModelSettings, image_size: int, pretrained: bool = False) -> Backbone:
    if model.backbone.startswith(from_timm.PREFIX):
        return from_timm.TimmBackbone(model.backbone.removeprefix(from_timm.PREFIX), image_size, pretrained)
    if model.backbone.startswith(from_torchvision.PREFIX):
        return from_torchvision.TorchvisionBackbone(model.backbone.removeprefix(from_torchvision.PREFIX), image_size)
    return BACKBONES[model.backbone](model)


def takes_any_size(backbone: str) -> bool:
    """Whether one network of this name takes images of several sizes, such as training views and larger crops."""
    if backbone.startswith(from_timm.PREFIX):
        return from_timm.takes_any_size(backbone.removeprefix(from_timm.PREFIX))
    return not (backbone.startswith(from_torchvision.PREFIX) and "vit_" in backbone)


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
