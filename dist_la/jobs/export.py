"""`dist-la export`: an encoder's weights in one file, for this package, torchvision or timm."""

import logging
from pathlib import Path
from typing import Literal

from dist_la.config import Location, Settings
from dist_la.encoders.encoder import Encoder
from dist_la.encoders.loading import load_encoder, locate
from dist_la.errors import UsageError
from dist_la.models.convert import export_weights, foreign_name
from dist_la.runtime.context import Context
from dist_la.storage import files

log = logging.getLogger(__name__)


class ExportSettings(Settings):
    encoder: str
    """A run folder, one of its checkpoints, an export, or timm:<name>."""
    out: Location
    """The .safetensors file to write."""
    format: Literal["dist_la", "torchvision", "timm"] = "dist_la"
    """`dist_la` keeps the head too. The others hold the backbone under that library's names."""


def check(settings: ExportSettings, context: Context) -> Encoder:
    if settings.out.suffix != ".safetensors":
        raise UsageError(f"out={settings.out} must end in .safetensors")
    if (weights := locate(settings.encoder).weights) and weights.resolve() == settings.out.resolve():
        raise UsageError(f"out={settings.out} is the encoder itself")
    return load_encoder(settings.encoder)


def run(settings: ExportSettings, context: Context) -> Path:
    encoder = check(settings, context)
    if settings.format == "dist_la":
        encoder.save(settings.out)
        log.info("wrote %s", settings.out)
        return settings.out
    name = foreign_name(encoder.model.backbone, settings.format)
    _, about = encoder.as_part()
    about = {
        **about,
        "model": {**about["model"], "head": "none", "whiten": 0},
        "library": settings.format,
        "name": name,
    }
    files.write_tensors(settings.out, export_weights(encoder.backbone, settings.format), **about)
    log.info(
        "wrote %s, for %s's %s with strict=False: only the classifier is left out", settings.out, settings.format, name
    )
    return settings.out
