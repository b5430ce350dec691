"""The places that an encoder is loaded from."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dist_la.config import build
from dist_la.data.views import ImageSettings
from dist_la.encoders.encoder import Encoder
from dist_la.errors import UsageError
from dist_la.models.build import ModelSettings
from dist_la.models.convert import import_weights
from dist_la.models.from_timm import PREFIX, default_image_settings
from dist_la.runtime.world import World
from dist_la.storage import files
from dist_la.storage.checkpoints import STATE, list_checkpoints, require_sound
from dist_la.storage.run_folder import MODEL, RunFolder


@dataclass(frozen=True)
class Origin:
    """Where an encoder's name leads."""

    weights: Path | None  # None for timm's
    run: RunFolder | None = None
    checkpoint: Path | None = None  # that goes with the weights


def locate(name: str | Path) -> Origin:
    """A run folder stands for its newest weights."""
    if str(name).startswith(PREFIX):
        return Origin(None)
    path = Path(name).expanduser().absolute()
    if (run := RunFolder(path)).record.exists():
        if checkpoints := list_checkpoints(run.checkpoints):
            return Origin(checkpoints[-1] / MODEL, run, checkpoints[-1])
        if not run.export.exists():
            raise UsageError(f"the run {path} has saved no weights yet")
        return Origin(run.export, run)
    weights = path / MODEL if path.is_dir() else path
    if not weights.is_file():
        raise UsageError(f"{name} is not a run folder, a checkpoint, an export or {PREFIX}<name>")
    if weights.with_name(STATE).exists():
        run = RunFolder(weights.parents[2])
        return Origin(weights, run if run.record.exists() else None, weights.parent)
    run = RunFolder(weights.parent.parent)
    return Origin(weights, run if weights == run.export and run.record.exists() else None)


def load_encoder(name: str | Path, image: Mapping[str, Any] | None = None) -> Encoder:
    """Load a run folder, a checkpoint, an export or `timm:<name>`, on the CPU and in eval mode.

    `image` changes the preprocessing, for example `{"size": 96}`.
    """
    origin = locate(name)
    if (weights := origin.weights) is None:
        settings = build(ImageSettings, default_image_settings(str(name).removeprefix(PREFIX)), image or {})
        return Encoder(ModelSettings(backbone=str(name), head="none"), settings, pretrained=True).eval()
    if origin.checkpoint:
        require_sound(origin.checkpoint, MODEL, World())
    tensors, about = files.read_tensors(weights)
    if "model" not in about:
        raise UsageError(f"{weights} does not hold an encoder")
    encoder = Encoder.described_by(about, image)
    try:
        if "library" in about:
            import_weights(encoder.backbone, about["library"], tensors)
        else:
            encoder.load_state_dict(tensors)
    except RuntimeError as error:
        raise UsageError(f"{weights} does not fit {encoder.model.backbone} at this image size: {error}") from None
    return encoder.eval()


def load_shared(name: str, image: Mapping[str, Any], world: World) -> tuple[Encoder, Origin]:
    """The same weights on every rank's device, even from a run that is still saving. Every rank calls this."""
    origin: Origin = world.share(locate(name) if world.is_main else None)
    encoder = load_encoder(origin.weights or name, image).place(world.device)
    encoder.check_size(encoder.image.size)
    return encoder, origin
