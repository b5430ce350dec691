"""The `auto` and `adapt` recipes: choose the settings that nobody gave, from the images and the hardware."""

import logging
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from statistics import median_low
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from dist_la.config import build, flatten, nest
from dist_la.config.images import changed_image
from dist_la.config.model import TIMM, ModelSettings
from dist_la.config.train import TrainSettings
from dist_la.data.images.decode import FULL_SIZE, Unreadable, decode
from dist_la.data.images.depth import readable_files
from dist_la.data.index import Index
from dist_la.data.stream.plan import cheap_sample
from dist_la.encoders.encoder import Encoder
from dist_la.encoders.loading import load_encoder
from dist_la.jobs.train.fit import MIN_IMAGES_PER_RANK
from dist_la.jobs.train.verdict import MEASURED_IMAGES
from dist_la.models.backbone import Backbone
from dist_la.models.build import build_backbone, takes_any_size
from dist_la.runtime.world import World

log = logging.getLogger(__name__)

DEFAULT_START = "timm:vit_small_patch14_dinov2.lvd142m"
_TUNED_SHARE = 0.4
# The arithmetic that each rank may spend on tuning a backbone. On a CPU that is two to four minutes of one core.
_TUNING_FLOPS = {"cpu": 2e13, "cuda": 2e16}
_MOST_CLUSTERS = 30_000
_SEARCHED_ROWS = 160_000  # of a large bank, in each step
_SIZED_IMAGES = 15
_NOT_PRINTED = (
    "image.mean",
    "image.std",
    "image.interpolation",
    "image.reduce_jpeg",
    "image.reorder_rgb",
    "model.hidden",
    "keep_best",
)


@dataclass(frozen=True)
class Workload:
    """What the choices depend on."""

    num_images: int
    side: int | None  # the shorter side of a typical image, if that is known
    world: World

    @property
    def on_gpus(self) -> bool:
        return self.world.device.type == "cuda"


def derive(settings: TrainSettings, index: Index, world: World) -> TrainSettings:
    """The settings of a new run on `index`, completed as `settings.derive` says. This makes no collective call."""
    if not settings.derive:
        return settings
    side = _typical_side(index, settings) if settings.derive == "adapt" else None
    return complete(settings, Workload(len(index), side, world))


def complete(settings: TrainSettings, load: Workload) -> TrainSettings:
    """Choose and print the settings that were not given."""
    given = flatten(settings.model_dump(exclude_unset=True))
    choices = (_to_adapt if settings.derive == "adapt" else _from_scratch)(given, load)
    choices = {key: value for key, value in choices.items() if key not in given}
    spelt = [
        f"{key}={','.join(map(str, value)) if isinstance(value, list | tuple) else value}"
        for key, value in choices.items()
        if value is not None and key not in _NOT_PRINTED
    ]
    ranks = f"{load.world.size} × {load.world.device.type}"
    log.info("chosen for %d images on %s: %s", load.num_images, ranks, " ".join(spelt))
    return build(TrainSettings, nest(choices.items()), nest(given.items()))


def describe_duration(settings: TrainSettings, num_images: int, seconds_per_view: float) -> str:
    """Roughly how long a run from `init_from` takes, given the time to load one view and run the network over it."""
    steps = settings.last_step(steps_per_epoch := math.ceil(num_images / settings.batch_size))
    trained_views = steps / steps_per_epoch * num_images * settings.num_views
    measured_views = 2 * min(num_images, MEASURED_IMAGES) * (4 if steps else 2)
    stored_crops = min(num_images, settings.adapter.images) * settings.adapter.crops
    views = num_images + stored_crops + measured_views + trained_views * (1.3 + 2.5 * settings.tuned_share)
    adapter_seconds = 2e-4 * min(num_images, settings.adapter.images) * settings.adapter.epochs
    minutes = (views * seconds_per_view + adapter_seconds) / 60
    if minutes < 1.5:
        return "a minute or less"
    return f"about {minutes:.0f} minutes" if minutes < 120 else f"about {minutes / 60:.0f} hours"


def _from_scratch(given: Mapping[str, Any], load: Workload) -> dict[str, Any]:
    num_images, ranks = load.num_images, load.world.size
    large = "resnet18" if num_images < 200_000 else "resnet50"
    backbone = given.get("model.backbone", large if load.on_gpus else "small-whitened")
    is_small = backbone.startswith("small") or "32px" in backbone
    usual_size, usual_view, crop_fraction = (28, 20, 1) if is_small else (160, 128, 0.875)
    size = given.get("image.size", usual_size)
    view = max(8, size * usual_view // usual_size)
    if (patch_size := _patch_size(backbone, size)) > 1:
        view = min(size, max(2, round(view / patch_size)) * patch_size)
    view = given.get("augment.size") or (view if takes_any_size(backbone) else size)

    if load.on_gpus:  # a budget of images to see
        epochs = _within(10_000_000 * ranks / num_images, 20, 200)
    else:
        epochs = _within(350_000 * (20 / view) ** 2 * ranks / num_images, 3, 20)
    epochs, batch_size = given.get("epochs", epochs), given.get("batch_size", _batch_size(load, 128))
    steps = max(1, epochs * math.ceil(num_images / batch_size))
    sizes = [size * min(1, max(0.1, num_images / 50_000)) for size in (50, 200, 800)]
    return _neighbours(given, num_images, sizes) | {
        "la.k": _within(num_images / 6, min(32, num_images // 2), 8192),
        "la.search_share": _search_share(num_images, _within(num_images / 16, 3000, _SEARCHED_ROWS)),
        "la.views": "all",
        "la.temperature": 0.15,
        "la.weight": 2,
        "model.backbone": backbone,
        "model.features": "joined",
        "image.size": size,
        "image.crop_fraction": crop_fraction,
        "augment.size": view,
        "batch_size": batch_size,
        "epochs": epochs,
        "ir_epochs": epochs * 3 // 5,
        "optimizer.lr": _rounded(0.03 * min(1, (3000 / steps) ** 0.25)),  # a longer run wants shorter steps
        "schedule.ramp_epochs": _rounded(epochs * max(0.01, min(0.1, 40 / steps))),
    }


def _to_adapt(given: Mapping[str, Any], load: Workload) -> dict[str, Any]:
    name = given.get("init_from", DEFAULT_START)
    if not name:
        return {"keep_best": True}  # which `check_fit` refuses without a start
    start = load_encoder(name, {"size": given["image.size"]} if "image.size" in given else None)
    image = start.image.model_dump(exclude={"value_range"})
    if "image.size" not in given and takes_any_size(start.model.backbone):
        image["size"] = _size_to_adapt(start, load.side)
    asked = {name: given[f"image.{name}"] for name in ("framing", "crop_fraction", "bands") if f"image.{name}" in given}
    image = changed_image(image if "framing" in asked else changed_image(image, {"framing": "whole"}), asked)

    has_adapter = given.get("model.features", "adapted") == "adapted"
    head = given.get("model.head", "adapter" if has_adapter else "linear")
    tuned_share = given.get("tuned_share", _TUNED_SHARE)
    flops_per_view = _flops(start, given.get("augment.size") or image["size"]) * (1 + 2 * tuned_share)
    paid_for = _TUNING_FLOPS[load.world.device.type] * load.world.size / load.num_images / flops_per_view
    affordable = max(math.floor(paid_for), int(paid_for >= 0.5))  # the first epoch gains most, and may cost double
    epochs = given.get("epochs", min(10 if load.on_gpus else 4, max(affordable, 0 if head == "adapter" else 1)))
    batch_size = given.get("batch_size", _batch_size(load, 64))
    # Networks without BatchNorm, such as transformers, are ruined by the rate that suits the others.
    rate = 3e-4 if any(hasattr(module, "running_mean") for module in start.backbone.modules()) else 5e-5
    sizes = [size * min(1, load.num_images / 1600) for size in (6, 20, 60)]  # well under the size of a class
    return (
        _neighbours(given, load.num_images, sizes)
        | flatten({"image": image, "model": start.model.of_backbone()})
        | {
            "init_from": name,
            "keep_best": True,
            "model.features": "adapted" if head == "adapter" else "backbone",
            "model.adapter_maps": _maps_to_read(start.backbone),
            "model.head": head,
            "model.dim": 256,
            "model.hidden": 512,
            "model.whiten": 0.15,
            "adapter.images": 100_000 if load.on_gpus else 20_000,
            "la.agreement_power": 2,
            "la.k": min(load.num_images, 4096),
            "la.search_share": _search_share(load.num_images, _SEARCHED_ROWS),
            "clustering.repeats": 2,
            "tuned_share": tuned_share,
            "batch_size": batch_size,
            "epochs": epochs,
            "optimizer.lr": _rounded(rate * math.sqrt(min(batch_size, 512) / 64)),
            "optimizer.first_layer_rate": 0.3 if given.get("optimizer.kind") != "muon" else 1,
            "schedule.ramp_epochs": _rounded(epochs / 10),
        }
    )


def _neighbours(given: Mapping[str, Any], num_images: int, sizes: list[float]) -> dict[str, Any]:
    """The loss, and clusterings of about these `sizes`, enlarged where they would have too many clusters."""
    scale = max(1, num_images / sizes[0] / _MOST_CLUSTERS)
    whole_sizes = sorted({max(2, round(size * scale)) for size in sizes})
    return {"la.loss": "neighbours", "clustering.sizes": () if "clustering.num_clusters" in given else whole_sizes}


def _search_share(num_images: int, rows: int) -> float:
    """The share of the bank that makes about so many `rows`, but no less than was seen to keep the accuracy."""
    return max(1 / 128, _rounded(min(1, rows / num_images), digits=3))


def _size_to_adapt(start: Encoder, side: int | None) -> int:
    """The images' own size in whole patches, between the least that a network needs and the encoder's own size."""
    patch_size, is_ours = start.backbone.patch_size, start.step is not None
    most = start.image.size if is_ours or patch_size == 1 else min(start.image.size, 224)
    wanted = max(side or most, 64, 6 * patch_size)
    return min(most, math.ceil(wanted / patch_size) * patch_size)


def _typical_side(index: Index, settings: TrainSettings) -> int | None:
    sides = []
    for content in readable_files(index, cheap_sample(index, _SIZED_IMAGES)):
        with suppress(Unreadable):  # the loader names it
            picture = decode(content, 8, settings.image)
            sides.append(min(picture.info.get(FULL_SIZE, picture.size)))
    return median_low(sides) if sides else None


def _maps_to_read(backbone: Backbone) -> tuple[str, ...]:
    """The feature maps that tell an adapter most beyond the pooled vector.

    For a transformer that is its last block's patches, and else the two stages before the last, which hold the
    textures that matter in images unlike the backbone's own.
    """
    names = backbone.map_names()
    return tuple(names[-1:] if backbone.patch_size > 1 else names[-3:-1])


def _patch_size(backbone: str, size: int) -> int:
    if not backbone.startswith(TIMM):
        return 1
    with torch.random.fork_rng(devices=[]):
        return build_backbone(ModelSettings(backbone=backbone), size).patch_size


def _flops(encoder: Encoder, size: int) -> int:
    """The arithmetic of a forward pass over one image, which unlike its time is the same on every machine."""
    encoder.requires_grad_(False)  # or the counter fails on a parameter that is passed to a module as its input
    with FlopCounterMode(display=False) as counter:
        encoder.check_size(size)
    return max(1, counter.get_total_flops())


def _batch_size(load: Workload, on_cpu: int) -> int:
    """On GPUs, 32 to 128 for each. With few images, enough steps in an epoch come first."""
    num_images, ranks = load.num_images, load.world.size
    wanted = _within(num_images / 200, 32 * ranks, 128 * ranks) if load.on_gpus else on_cpu
    return min(num_images, max(MIN_IMAGES_PER_RANK * ranks, min(wanted, num_images // 16) // 8 * 8))


def _within(value: float, least: int, most: int) -> int:
    return max(1, least, min(most, round(value)))


def _rounded(value: float, digits: int = 2) -> float:
    return float(f"{value:.{digits}g}")
