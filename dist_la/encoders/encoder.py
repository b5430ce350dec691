"""A backbone with its head, its adapter and its preprocessing."""

import hashlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_la.config import as_stored, build
from dist_la.config.images import ImageSettings, changed_image
from dist_la.config.model import EMBEDDING, ModelSettings
from dist_la.data.images.pictures import Picture, as_picture
from dist_la.data.images.views import CentreCrop, WholeImage
from dist_la.errors import UsageError
from dist_la.models.adapter import Adapter
from dist_la.models.backbone import POOLED
from dist_la.models.build import build_backbone, build_head
from dist_la.models.statistics import STATISTICS
from dist_la.models.whitening import FeatureWhitening
from dist_la.storage import files
from dist_la.storage.checkpoints import Part

BACKBONE = "backbone"  # the backbone's pooled vector, with no whitening or adapter
SUMMARY = "summary"  # what `Encoder.summarise` gives. It is cached, and is no layer for users.
TUNED_ON = "tuned_on"  # among the weights of an encoder that has learned labels: its record (see `measures.tuned`)
NOT_TUNED = torch.zeros(0, dtype=torch.uint8)
# In joined features, the embedding's length beside a unit vector. More helps with few labels, and costs kNN accuracy.
_JOINED_EMBEDDING = 0.5


def vector_layers(model: ModelSettings) -> list[str]:
    """The layers that any network with these settings has, beside its feature maps."""
    return [BACKBONE, POOLED, *([EMBEDDING] if model.head != "none" else [])]


def digest_of_weights(tensors: Mapping[str, Tensor], model: ModelSettings) -> str:
    digest = hashlib.sha256(str(model.variant() or "").encode())
    for _, tensor in sorted(tensors.items()):
        digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def description_of(model: ModelSettings, image: ImageSettings, step: int | None) -> dict[str, Any]:
    """What is stored beside an encoder's weights."""
    return {"model": model.model_dump(), "image": image.model_dump(), "step": step}


def settings_in(description: Mapping[str, Any], image: Mapping[str, Any]) -> tuple[ModelSettings, ImageSettings]:
    """The settings that `description_of` was given, with the changes `image` to the preprocessing."""
    model = build(ModelSettings, as_stored(ModelSettings, description["model"]))
    return model, build(ImageSettings, changed_image(as_stored(ImageSettings, description["image"]), image))


@dataclass(frozen=True)
class Transform:
    """Turns a Pillow image, a path or an array into the network's input: its normalised view [3, H, W]."""

    view: CentreCrop | WholeImage

    def pixels(self, picture: Picture) -> np.ndarray:
        """uint8 [H, W, 3], as the loader cuts it from a file."""
        return self.view(as_picture(picture, self.view.image, self.view.min_side), [])[0]

    def __call__(self, picture: Picture) -> Tensor:
        image = self.view.image
        pixels = (torch.tensor(self.pixels(picture)) / 255 - torch.tensor(image.mean)) / torch.tensor(image.std)
        return pixels.permute(2, 0, 1)


class Encoder(nn.Module):
    """`forward` maps images [B, 3, H, W], as `transform` makes them, to features [B, num_features].

    `model.features` says which: the backbone's pooled vector, maybe whitened; the embedding joined with that; or the
    adapter's output.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, model: ModelSettings, image: ImageSettings, pretrained: bool = False) -> None:
        super().__init__()
        self.model, self.image = model, image
        self.step: int | None = None  # of training, if known
        self.tuned_on = NOT_TUNED  # no buffer, since it stays on the host and has any length
        self.backbone = build_backbone(model, image.size, pretrained)
        self.head = build_head(model, self.backbone.num_features)
        self.register_buffer("mean", torch.tensor(image.mean)[:, None, None], persistent=False)
        self.register_buffer("std", torch.tensor(image.std)[:, None, None], persistent=False)
        # Each map that the adapter, the head or the whitening reads, with the name of its statistic.
        names = model.adapter_maps if model.features == "adapted" else model.head_maps or model.feature_maps
        self._read = [name.partition(".")[::2] for name in names]
        self._maps = {name for name, _ in self._read}
        from_maps = sum(self._widths_of_summary("feature_maps")[1:]) if model.feature_maps else 0
        self._num_whitened = self.backbone.num_features + from_maps
        self.whitening: nn.Module = nn.Identity()
        if model.whiten and model.features != "adapted":  # an adapter does its own whitening
            self.whitening = FeatureWhitening(self.backbone.num_features, model.whiten, from_maps)
        self.adapter = self._build_adapter() if model.features == "adapted" else None
        if model.head_maps:
            width = sum(self._widths_of_summary("head_maps"))
            self.head = nn.Sequential(nn.BatchNorm1d(width, affine=False), build_head(model, width))

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if len(self.tuned_on):
            destination[prefix + TUNED_ON] = self.tuned_on

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        self.tuned_on = state_dict.pop(prefix + TUNED_ON, NOT_TUNED).cpu().clone()
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _widths_of_summary(self, setting: str) -> list[int]:
        """Of the pooled vector, and of each map that this `model` setting names."""
        model, known = self.model, self.backbone.map_names()
        for given, (name, statistic) in zip(getattr(model, setting), self._read, strict=True):
            if name not in known or statistic not in STATISTICS:
                choices = f"Its maps, alone or with .max, .std or .grid: {', '.join(known)}" if known else "It has none"
                raise UsageError(f"model.{setting}: {model.backbone} has no feature map {given!r}. {choices}")
        with self._trying_size(self.image.size) as blank:
            maps = self.backbone.outputs(blank, {POOLED, *self._maps})
        return [maps[POOLED].shape[1], *(STATISTICS[kind](maps[name]).shape[1] for name, kind in self._read)]

    def _build_adapter(self) -> Adapter:
        model, widths, known = self.model, self._widths_of_summary("adapter_maps"), self.backbone.map_names()
        earlier = [place for place, (name, _) in enumerate(self._read, 1) if name != known[-1]]
        return Adapter(widths, model.hidden, model.dim, model.whiten, earlier)

    @classmethod
    def described_by(cls, about: Mapping[str, Any], image: Mapping[str, Any] | None = None) -> "Encoder":
        """A network to load weights into, from what `describe` says about them. `image` changes the preprocessing."""
        with torch.random.fork_rng(devices=[]):  # loading must not change what the caller draws next
            encoder = cls(*settings_in(about, image or {}))
        encoder.step = about["step"]
        return encoder

    @property
    def transform(self) -> Transform:
        return Transform(self.view)

    @property
    def view(self) -> CentreCrop | WholeImage:
        """What the network is shown of an image."""
        return WholeImage(self.image, *self._shapes) if self.image.framing == "whole" else CentreCrop(self.image)

    @cached_property
    def _shapes(self) -> tuple[int, int]:
        """The step in which a whole image's sides grow, and the fewest steps across that the network can take."""
        size, patch_size = self.image.size, self.backbone.patch_size
        if patch_size > 1:
            return patch_size, max(1, size // patch_size // 4)
        step = max(each for each in range(1, max(1, size // 14) + 1) if size % each == 0)
        steps = size // step
        # A network that flattens a grid of averages would stretch the image to that grid.
        if all(getattr(module, "output_size", 1) in (1, (1, 1)) for module in self.backbone.modules()):
            for fewest in (steps // 4, steps // 2):
                with suppress(UsageError):
                    for across in (fewest, steps - 1):
                        with self._trying_size(across * step, steps**2 // across * step) as blank:
                            self.backbone(blank)
                    return step, fewest
        return step, steps

    @property
    def num_features(self) -> int:
        joined = self.model.dim if self.model.features == "joined" else 0
        return self.adapter.num_features if self.adapter else self.backbone.num_features + joined

    def forward(self, images: Tensor) -> Tensor:
        return self.features_from(self.summarise(images))

    def embed(self, images: Tensor) -> Tensor:
        """[B, D] unit vectors in float32: what the bank holds."""
        return self._embedding(self.backbone(images) if self.model.feature_maps else self._summarise_once(images))

    def summarise(self, images: Tensor) -> Tensor:
        """[B, C] the backbone's pooled vector, and then the statistics of the maps that `model` names."""
        return self._with_mirror_image(self._summarise_once(images), images)

    def _with_mirror_image(self, summary: Tensor, images: Tensor) -> Tensor:
        return (summary + self._summarise_once(images.flip(3))) / 2 if self.model.mirrored else summary

    def _summarise_once(self, images: Tensor) -> Tensor:
        if not self._maps:
            return self.backbone(images)
        return self._summary(self.backbone.outputs(images, {POOLED, *self._maps}))

    def _summary(self, found: Mapping[str, Tensor]) -> Tensor:
        statistics = [STATISTICS[statistic](found[name].float()) for name, statistic in self._read]
        return torch.cat([found[POOLED].float(), *statistics], dim=1) if statistics else found[POOLED]

    def features_from(self, summary: Tensor) -> Tensor:
        """The rest of `forward`, after `summarise`."""
        if self.adapter:
            return self.adapter(summary)
        if self.model.features == "backbone":
            return self.whitening(summary)
        detail = F.normalize(self.whitening(self.to_whiten(summary)).float())
        return F.normalize(torch.cat([_JOINED_EMBEDDING * self._embedding(summary), detail], dim=1))

    def to_whiten(self, summary: Tensor) -> Tensor:
        """The part of a summary that the whitening reads."""
        return summary[:, : self._num_whitened]

    def _embedding(self, summary: Tensor) -> Tensor:
        if self.adapter:
            return self.adapter.embed(self.adapter.whiten(summary))
        read = summary if self.model.head_maps else summary[:, : self.backbone.num_features]
        return F.normalize(self.head(read).float())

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
        known = [*self.backbone.map_names(), *vector_layers(self.model)]
        if unknown := [layer for layer in layers if layer not in known]:
            raise UsageError(f"{self.model.backbone} has no layer {unknown[0]!r}. Its layers: {', '.join(known)}")

    def check_size(self, size: int) -> None:
        """Refuse a size that the network cannot take, before any work."""
        with self._trying_size(size) as blank:
            self(blank)

    @contextmanager
    def _trying_size(self, size: int, width: int | None = None) -> Iterator[Tensor]:
        try:
            with torch.no_grad(), self.evaluating():
                yield self.mean.new_zeros(1, 3, size, width or size)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, AssertionError, ValueError) as error:
            raise UsageError(f"{self.model.backbone} cannot take images of {size} px: {error}") from None

    def outputs(self, images: Tensor, layers: Collection[str]) -> dict[str, Tensor]:
        """Several layers from one pass: feature maps [B, C, H, W], `backbone`, `pooled` and `embedding`."""
        from_summary = {POOLED: self.features_from, EMBEDDING: self._embedding, SUMMARY: Tensor.float}
        needed = {POOLED if layer in (BACKBONE, EMBEDDING, SUMMARY) else layer for layer in layers}
        wanted = from_summary.keys() & layers
        found = self.backbone.outputs(images, needed.union(self._maps if wanted else ()))
        if POOLED in found:
            found[BACKBONE] = found[POOLED]
        if wanted:
            plain = self._summary(found)
            both = self._with_mirror_image(plain, images) if wanted != {EMBEDDING} else plain
            found |= {layer: from_summary[layer](plain if layer == EMBEDDING else both) for layer in wanted}
        return {layer: found[layer] for layer in layers}

    def take_weights(self, old: "Encoder", name: str) -> bool:
        """Copy the backbone of `old`, which is called `name`, and its head if that fits. Returns whether it did."""
        needed = [f"model.{key}={value}".replace(" ", "") for key, value in old.model.of_backbone().items()]
        misfit = UsageError(f"the weights of {name} do not fit this model; set {' '.join(needed)}")
        if not old.model.variant().items() <= self.model.variant().items():
            raise misfit
        try:
            self.backbone.load_state_dict(old.backbone.state_dict())
        except RuntimeError:
            raise misfit from None
        self.tuned_on = old.tuned_on
        if fits := all(
            getattr(old.model, key) == getattr(self.model, key) for key in ("head", "hidden", "dim", "head_maps")
        ):
            self.head.load_state_dict(old.head.state_dict())
        return fits

    def untrained(self) -> "Encoder":
        """The same architecture with random weights, on the same device: the baseline for training from nothing."""
        fresh = Encoder(self.model, self.image).place(self.mean.device)
        if fresh.backbone.starts_from_data:  # then the first stage is computed from the images, and not learned
            fresh.backbone.stages()[0].load_state_dict(self.backbone.stages()[0].state_dict())
        return fresh

    def fingerprint(self) -> str:
        """A short digest of all the weights."""
        return digest_of_weights(self.state_dict(), self.model)

    def describe(self) -> dict[str, Any]:
        """What `described_by` needs, which is stored beside the weights."""
        return description_of(self.model, self.image, self.step)

    def as_part(self) -> Part:
        return self.state_dict(), self.describe()

    def save(self, path: Path) -> None:
        """Write an export, which `load_encoder` reads."""
        tensors, about = self.as_part()
        files.write_tensors(path, tensors, **about)
