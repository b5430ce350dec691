"""A backbone with its head and its preprocessing."""

import hashlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from dist_la.config import as_stored, build
from dist_la.data.images import as_rgb
from dist_la.data.views import CentreCrop, ImageSettings
from dist_la.errors import UsageError
from dist_la.models.backbone import POOLED
from dist_la.models.build import ModelSettings, build_backbone, build_head
from dist_la.models.whitening import FeatureWhitening
from dist_la.storage import files
from dist_la.storage.checkpoints import Part

EMBEDDING = "embedding"


@dataclass(frozen=True)
class Transform:
    """A Pillow image -> the normalised centre crop [3, size, size]."""

    image: ImageSettings

    def __call__(self, picture: Image.Image) -> Tensor:
        (view,) = CentreCrop(self.image)(as_rgb(picture), [])
        return ((torch.tensor(view) / 255 - torch.tensor(self.image.mean)) / torch.tensor(self.image.std)).permute(
            2, 0, 1
        )


class Encoder(nn.Module):
    """`forward` maps images [B, 3, H, W], as `transform` makes them, to the backbone's pooled features."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: ModelSettings, image: ImageSettings, pretrained: bool = False) -> None:
        super().__init__()
        self.model, self.image, self.transform = model, image, Transform(image)
        self.step: int | None = None  # of training, if known
        self.backbone = build_backbone(model, image.size, pretrained)
        self.head = build_head(model, self.backbone.num_features)
        self.whitening = FeatureWhitening(self.backbone.num_features, model.whiten) if model.whiten else nn.Identity()
        self.register_buffer("mean", torch.tensor(image.mean)[:, None, None], persistent=False)
        self.register_buffer("std", torch.tensor(image.std)[:, None, None], persistent=False)

    @classmethod
    def described_by(cls, about: Mapping[str, Any], image: Mapping[str, Any] | None = None) -> "Encoder":
        """A network to load weights into, from what `as_part` says about them."""
        with torch.random.fork_rng(devices=[]):  # loading must not change what the caller draws next
            encoder = cls(
                build(ModelSettings, as_stored(ModelSettings, about["model"])),
                build(ImageSettings, as_stored(ImageSettings, about["image"]), image or {}),
            )
        encoder.step = about["step"]
        return encoder

    def forward(self, images: Tensor) -> Tensor:
        return self.whitening(self.backbone(images))

    def embed(self, images: Tensor) -> Tensor:
        """[B, D] unit vectors in float32: what the bank holds."""
        return F.normalize(self.head(self.backbone(images)).float())

    def normalise(self, images: Tensor) -> Tensor:
        """From values in [0, 1] to the network's input."""
        return (images - self.mean).div_(self.std).contiguous(memory_format=torch.channels_last)

    def place(self, device: torch.device) -> "Encoder":
        return self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Eval mode, after which each module has its own mode back."""
        modes = [(module, module.training) for module in self.modules()]
        self.eval()
        try:
            yield
        finally:
            for module, training in modes:
                module.training = training

    def check_layers(self, layers: Collection[str]) -> None:
        known = [*self.backbone.map_names(), POOLED, *([EMBEDDING] if self.model.head != "none" else [])]
        if unknown := [layer for layer in layers if layer not in known]:
            raise UsageError(f"{self.model.backbone} has no layer {unknown[0]!r}. Its layers: {', '.join(known)}")

    def check_size(self, size: int) -> None:
        """Refuse a size that the network cannot take, before any work."""
        try:
            with torch.no_grad(), self.evaluating():
                self(self.mean.new_zeros(1, 3, size, size))
        except (RuntimeError, AssertionError) as error:
            raise UsageError(f"{self.model.backbone} cannot take images of {size} px: {error}") from None

    def outputs(self, images: Tensor, layers: Collection[str]) -> dict[str, Tensor]:
        """Several layers from one pass: feature maps [B, C, H, W], `pooled` and `embedding`."""
        found = self.backbone.outputs(images, {POOLED if layer == EMBEDDING else layer for layer in layers})
        if EMBEDDING in layers:
            found[EMBEDDING] = F.normalize(self.head(found[POOLED]).float())
        return {layer: self.whitening(found[layer]) if layer == POOLED else found[layer] for layer in layers}

    def take_weights(self, old: "Encoder", name: str) -> bool:
        """The backbone must fit. Returns whether the head did too, and came along."""
        try:
            self.backbone.load_state_dict(old.backbone.state_dict())
        except RuntimeError:
            advice = f"model.backbone={old.model.backbone} model.widths={','.join(map(str, old.model.widths))}"
            raise UsageError(f"the weights of {name} do not fit this model; set {advice}") from None
        if fits := all(getattr(old.model, key) == getattr(self.model, key) for key in ("head", "hidden", "dim")):
            self.head.load_state_dict(old.head.state_dict())
        return fits

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for _, tensor in sorted(self.state_dict().items()):
            digest.update(tensor.cpu().contiguous().numpy().tobytes())
        return digest.hexdigest()[:16]

    def describe(self) -> dict[str, Any]:
        """What `described_by` needs, which is stored beside the weights."""
        return {"model": self.model.model_dump(), "image": self.image.model_dump(), "step": self.step}

    def as_part(self) -> Part:
        return self.state_dict(), self.describe()

    def save(self, path: Path) -> None:
        """Write an export, which `load_encoder` reads."""
        tensors, about = self.as_part()
        files.write_tensors(path, tensors, **about)
