"""The `auto` and `adapt` recipes: choose the settings that nobody gave, from the number of images and the hardware."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from dist_la.config import build, flatten, nest
from dist_la.encoder import load_encoder
from dist_la.errors import UsageError
from dist_la.runtime import files
from dist_la.runtime.checkpoints import STATE, list_checkpoints, step_of
from dist_la.runtime.run_folder import RunFolder
from dist_la.runtime.world import World
from dist_la.train.settings import MIN_IMAGES_PER_RANK, TrainSettings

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
_NETWORK = ("model.backbone", "model.widths", "augment.size")
_IMAGE = tuple(f"image.{name}" for name in ("size", "crop_fraction", "interpolation", "mean", "std"))


def derive(settings: TrainSettings, num_images: int, world: World) -> TrainSettings:
    """A run that resumes keeps what was chosen when it began. This makes no collective call."""
    if not settings.derive:
        return settings
    given = flatten(settings.model_dump(exclude_unset=True))
    if stored := _stored(settings):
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


def _stored(settings: TrainSettings) -> dict[str, Any] | None:
    """A run that has not saved a step starts afresh, and the newest checkpoint may be a damaged one."""
    for checkpoint in filter(step_of, reversed(list_checkpoints(RunFolder(settings.out).checkpoints))):
        try:
            return flatten(files.read_json(checkpoint / STATE)["settings"])
        except UsageError:
            continue
    return None


def _from_scratch(given: Mapping[str, Any], num_images: int, world: World) -> dict[str, Any]:
    if world.device.type == "cuda":
        network = {"model.backbone": "resnet18" if num_images < 200_000 else "resnet50", "augment.size": 128}
        network |= {"image.size": 160, "image.crop_fraction": 0.875}
        epochs = _within(10_000_000 * world.size / num_images, 20, 200)
    else:
        network = {"model.backbone": "small-whitened", "augment.size": 20, "image.size": 28, "image.crop_fraction": 1}
        epochs = _within(400_000 * world.size / num_images, 3, 20)
    if given.get("model.backbone", network["model.backbone"]) != network["model.backbone"] or "image.size" in given:
        network = {key: value for key, value in network.items() if key == "model.backbone"}  # the sizes went with it
    epochs, batch_size = given.get("epochs", epochs), given.get("batch_size", _batch_size(num_images, world))
    steps = epochs * math.ceil(num_images / batch_size)
    return network | {
        "batch_size": batch_size,
        "epochs": epochs,
        "ir_epochs": epochs * 2 // 3,
        "optimizer.lr": _rounded(0.03 * min(1, (4000 / steps) ** 0.25)),  # a longer run wants shorter steps
        "schedule.ramp_epochs": _rounded(epochs * max(0.01, min(0.1, 40 / steps))),
        "la.k": _within(num_images / 100, min(32, num_images // 2), 4096),
        "clustering.num_clusters": _within(num_images / 17, 2, 30_000),
    }


def _to_adapt(given: Mapping[str, Any], num_images: int, world: World) -> dict[str, Any]:
    if not given.get("init_from"):
        raise UsageError("derive=adapt needs an encoder to start from, such as init_from=timm:resnet18.a1_in1k")
    start = load_encoder(given["init_from"])
    network = {"model.backbone": start.model.backbone, "model.widths": start.model.widths}
    budget = (1_000_000 if world.device.type == "cuda" else 100_000) * world.size  # images to see
    epochs = given.get("epochs", _within(budget / num_images, 2, 10))
    batch_size = given.get("batch_size", _batch_size(num_images, world))
    return (
        network
        | flatten({"image": start.image.model_dump()})
        | {
            "batch_size": batch_size,
            "epochs": epochs,
            "optimizer.lr": _rounded(3e-4 * math.sqrt(min(batch_size, 512) / 128)),
            "schedule.ramp_epochs": _rounded(epochs / 10),
            "la.k": _within(num_images / 10, min(32, num_images // 2), 4096),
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
