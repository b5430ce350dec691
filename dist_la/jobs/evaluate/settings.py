"""What all evaluations are given."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dist_la.config import Location
from dist_la.encoders.extractor import EncoderJobSettings
from dist_la.encoders.loading import Origin
from dist_la.encoders.saved import SavedEncoder
from dist_la.errors import UsageError
from dist_la.storage.run_folder import RunFolder

_NOT_PROTOCOL = {
    **dict.fromkeys(["encoder", "out", "recipe", "device", "hang_seconds", "checkpoint_steps"], True),
    "data": {"source"},
}


class EvalSettings(EncoderJobSettings):
    out: Location | None = None
    """The folder whose `eval/` gets the result; by default the encoder's run."""
    recipe: str | None = None
    """The name of a protocol that comes with this evaluation, or a YAML file of its settings."""

    def protocol(self) -> dict[str, Any]:
        """The settings that can change the result."""
        return self.model_dump(mode="json", exclude=_NOT_PROTOCOL)  # type: ignore[arg-type]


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
