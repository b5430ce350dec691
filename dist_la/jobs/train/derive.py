"""The `auto` and `adapt` recipes: choose the settings that nobody gave, from the number of images and the hardware."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from dist_la.config import build, flatten, nest
from dist_la.encoders.loading import load_encoder
from dist_la.errors import UsageError
from dist_la.jobs.train.settings import MIN_IMAGES_PER_RANK, TrainSettings
from dist_la.runtime.world import World
from dist_la.storage.checkpoints import latest_checkpoint
from dist_la.storage.run_folder import RunFolder

log = logging.getLogger(__name__)
_SIZES = (
    "batch_size",
    "epochs",
    "ir_epochs",
    "optimizer.lr",
    "schedule.ramp_epochs",
    "la.k",
    "clustering.num_clusters",
)
_NETWORK = ("model.backbone", "model.widths", "model.whiten", "augment.size")
_IMAGE = tuple(f"image.{name}" for name in ("size", "crop_fraction", "interpolation", "mean", "std"))


def derive(settings: TrainSettings, num_images: int, world: World) -> TrainSettings:
    """A run that resumes keeps what was chosen when it began. This makes no collective call."""
    if not settings.derive:
        return settings
    given = flatten(settings.model_dump(exclude_unset=True))
    latest = latest_checkpoint(RunFolder(settings.out).checkpoints)
    if stored := latest and flatten(latest.facts["settings"]):
        choices = {key: stored[key] for key in (*_SIZES, *_NETWORK, *_IMAGE) if key in stored}
    else:
        choices = (_to_adapt if settings.derive == "adapt" else _from_scratch)(given, num_images, world)
    choices = {key: value for key, value in choices.items() if key not in given}
    spelt = {
        key: ",".join(map(str, value)) if isinstance(value, list | tuple) else value for key, value in choices.items()
    }
    if choices:
        when = "when the run began" if stored else f"for {num_images} images on {world.size} × {world.device.type}"
        log.info("chosen %s: %s", when, " ".join(f"{key}={value}" for key, value in spelt.items() if value is not None))
    return build(TrainSettings, nest(choices.items()), nest(given.items()))


def _from_scratch(given: Mapping[str, Any], num_images: int, world: World) -> dict[str, Any]:
    on_gpus = world.device.type == "cuda"
    large = "resnet18" if num_images < 200_000 else "resnet50"
    backbone = given.get("model.backbone", large if on_gpus else "small-whitened")
    usual, view, crop_fraction = (
        (28, 20, 1) if backbone.startswith("small") or "32px" in backbone else (160, 128, 0.875)
    )
    size = given.get("image.size", usual)
    view = given.get("augment.size") or max(8, view * size // usual)
    network = {
        "model.backbone": backbone,
        "image.size": size,
        "image.crop_fraction": crop_fraction,
        "augment.size": view,
    }
    if on_gpus:  # a budget of images to see
        epochs = _within(10_000_000 * world.size / num_images, 20, 200)
    else:
        epochs = _within(350_000 * (20 / view) ** 2 * world.size / num_images, 3, 20)
    epochs, batch_size = given.get("epochs", epochs), given.get("batch_size", _batch_size(num_images, world))
    steps = epochs * math.ceil(num_images / batch_size)
    return network | {
        "batch_size": batch_size,
        "epochs": epochs,
        "ir_epochs": epochs * 3 // 5,
        "optimizer.lr": _rounded(0.03 * min(1, (3000 / steps) ** 0.25)),  # a longer run wants shorter steps
        "schedule.ramp_epochs": _rounded(epochs * max(0.01, min(0.1, 40 / steps))),
        "la.k": _within(num_images / 100, min(32, num_images // 2), 4096),
        "clustering.num_clusters": _within(num_images / 20, 2, 30_000),
    }


def _to_adapt(given: Mapping[str, Any], num_images: int, world: World) -> dict[str, Any]:
    if not given.get("init_from"):
        raise UsageError("derive=adapt needs an encoder to start from, such as init_from=timm:resnet18.a1_in1k")
    start = load_encoder(given["init_from"])
    # More whitening would raise kNN accuracy further, and cost classes of few examples.
    network = {"model.backbone": start.model.backbone, "model.whiten": start.model.whiten or 0.15}
    widths = {"model.widths": start.model.widths} if start.model.backbone.startswith("small") else {}
    budget = (1_000_000 if world.device.type == "cuda" else 50_000) * world.size  # images to see
    epochs = given.get("epochs", _within(budget / num_images, 1, 10))
    batch_size = given.get("batch_size", _batch_size(num_images, world))
    return (
        network
        | widths
        | flatten({"image": start.image.model_dump()})
        | {
            "batch_size": batch_size,
            "epochs": epochs,
            "optimizer.lr": _rounded(3e-4 * math.sqrt(min(batch_size, 512) / 128)),
            "schedule.ramp_epochs": _rounded(epochs / 10),
            "la.k": _within(num_images / 5, min(32, num_images // 2), 4096),
            "clustering.num_clusters": _within(num_images / 20, 2, 30_000),
        }
    )


def _batch_size(num_images: int, world: World) -> int:
    """About 128 on a CPU; on GPUs, 32 to 128 for each. With few images, enough steps in an epoch come first."""
    wanted = _within(num_images / 200, 32 * world.size, 128 * world.size) if world.device.type == "cuda" else 128
    return min(num_images, max(MIN_IMAGES_PER_RANK * world.size, min(wanted, num_images // 16) // 8 * 8))


def _within(value: float, least: int, most: int) -> int:
    return max(1, least, min(most, round(value)))


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")
