"""The settings of a network."""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt, field_validator, model_validator

from dist_la.config import Many, Settings

BACKBONES = (
    *("alexnet", "vgg16", "resnet18", "resnet50", "resnet18-preact", "resnet50-preact", "resnet18-32px"),
    *("resnet18-slim", "small", "small-whitened", "small-residual", "patches"),
)
TIMM, TORCHVISION = "timm:", "torchvision:"  # before the name of one of those libraries' networks
EMBEDDING = "embedding"  # the head's output, which the loss sees and the bank holds
_LAYER = "The features to use: pooled, backbone, embedding, or a feature map (conv1, ...), which is averaged."
Layer = Annotated[str, Field(description=_LAYER)]


class ModelSettings(Settings):
    backbone: str = "resnet50"
    """The network: alexnet, vgg16, resnet18, resnet50, resnet18-preact, resnet50-preact, resnet18-32px, resnet18-slim,
    small, small-whitened, small-residual, patches, timm:<name> or torchvision:<name>."""
    widths: Many[PositiveInt] = Field((48, 96, 192), min_length=1)
    """The channels of each convolution of the `small` backbones. In `small-residual`, a repeated width is a residual
    layer, any other halves the resolution, and the last is a 1 × 1 layer."""
    attention_heads: PositiveInt | None = None
    """The attention heads of a timm transformer, where its weights have others than timm gives that name."""
    quick_gelu: bool = False
    """Give a timm transformer the QuickGELU activation, with which some of CLIP's weights were trained."""
    head: Literal["linear", "mlp", "plain-mlp", "adapter", "none"] = "linear"
    """What maps the backbone's output to the embedding that the loss sees. `mlp` has BatchNorm, `plain-mlp` has none,
    and `adapter` goes with `model.features=adapted`."""
    hidden: PositiveInt = 2048
    """The width of the hidden layer in an MLP head and in the adapter."""
    dim: PositiveInt = 128
    """How many values the embedding has (the paper's D)."""
    whiten: float = Field(0, ge=0, le=0.5)
    """How far the encoder's features are decorrelated on the training images: 0 not at all, 0.5 fully."""
    features: Literal["backbone", "joined", "adapted"] = "backbone"
    """What the encoder returns: the backbone's pooled vector; that vector `joined` with the embedding, which suits few
    labels better; or the output of an adapter, a small network that `adapt` fits on top of a pretrained backbone."""
    adapter_maps: Many[str] = ()
    """The backbone's feature maps that the adapter reads beside the pooled vector. `block6` is that map's average,
    `block6.max` its maximum, `block6.std` its standard deviation, and `block6.grid` the averages of its quarters."""
    head_maps: Many[str] = ()
    """The feature maps that the head reads beside the pooled vector, named as in `model.adapter_maps`. BatchNorm then
    standardises all that it reads. This needs `model.features=joined`."""
    feature_maps: Many[str] = ()
    """The feature maps that the whitening reads beside the pooled vector, named as in `model.adapter_maps`. It keeps as
    many principal directions as that vector has values. They take no part in training, and need `model.whiten`."""
    mirrored: bool = False
    """Compute the features from an image and its mirror image together, which takes twice as long."""
    arithmetic: Literal["fp32", "bf16", "int8"] = "fp32"
    """The coarsest arithmetic in which `precision=auto` computes this encoder's features. With bf16 or int8 it takes
    bf16 where the hardware has it. On other x86 CPUs, int8 has a transformer multiply in 8 bits."""

    def of_backbone(self) -> dict[str, Any]:
        """The settings that another network needs in order to take this one's backbone."""
        names = {"backbone", *(["widths"] if self.backbone.startswith(("small", "patches")) else [])}
        return self.model_dump(mode="json", include=names) | self.variant()

    def variant(self) -> dict[str, Any]:
        """Those settings that make the same weights compute other features, if they are set."""
        return self.model_dump(include={"attention_heads", "quick_gelu"}, exclude_defaults=True)

    @field_validator("backbone")
    @classmethod
    def _known(cls, name: str) -> str:
        if name not in BACKBONES and not name.startswith((TIMM, TORCHVISION)):
            raise ValueError(f"choose one of {', '.join(BACKBONES)}, timm:<name> or torchvision:<name>")
        return name

    @model_validator(mode="after")
    def _head_suits_features(self) -> "ModelSettings":
        if (self.head == "adapter") != (self.features == "adapted"):
            raise ValueError("model.head=adapter and model.features=adapted need each other")
        if self.head == "none" and self.features == "joined":
            raise ValueError("model.features=joined needs a model.head other than none")
        if self.head_maps and self.features != "joined":
            raise ValueError("model.head_maps needs model.features=joined")
        if self.feature_maps and (not self.whiten or self.head_maps or self.features == "adapted"):
            raise ValueError(
                "model.feature_maps needs model.whiten above 0, and neither model.head_maps nor an adapter"
            )
        if self.mirrored and self.features == "adapted":
            raise ValueError("model.mirrored does not go with an adapter")
        if self.variant() and not self.backbone.startswith(TIMM):
            raise ValueError("model.attention_heads and model.quick_gelu are only for timm's transformers")
        return self
