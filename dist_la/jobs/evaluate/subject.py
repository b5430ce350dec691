"""What all evaluations are given."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dist_la.config.evaluate import EvalSettings
from dist_la.encoders.loading import Origin
from dist_la.encoders.saved import SavedEncoder
from dist_la.errors import UsageError
from dist_la.storage.run_folder import RunFolder


@dataclass(frozen=True)
class Subject:
    """What is evaluated, and on what."""

    encoder: SavedEncoder
    origin: Origin
    data: Mapping[str, Any]  # the source, fingerprint and size of each set
    data_name: str | None  # None for the run's own data


def run_of(settings: EvalSettings, origin: Origin) -> RunFolder:
    """The folder whose `eval/` gets the result."""
    if run := RunFolder(settings.out) if settings.out else origin.run:
        return run
    raise UsageError(f"{settings.encoder} belongs to no run, so say where the result goes: out=FOLDER")
