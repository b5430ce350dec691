"""A classifier's folder as an object."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from dist_la.api.calling import call
from dist_la.api.reference import with_settings_of

if TYPE_CHECKING:
    from dist_la.api import keywords
    from dist_la.api.keywords import StrPath


@dataclass(frozen=True)
class Classifier(os.PathLike[str]):
    """An encoder with the means of some classes, kept in a folder. It stands wherever that folder does."""

    folder: Path

    def __fspath__(self) -> str:
        return str(self.folder)

    @classmethod
    @with_settings_of("classifier fit")
    def fit(cls, encoder: StrPath, **settings: Unpack[keywords.ClassifierFit]) -> Classifier:
        """Make a classifier in the folder `out` from the labelled images `data`."""
        return cls(call("classifier fit", encoder=encoder, **settings).folder)
