"""What `classifier calibrate` has learned from a fair sample, and the sample itself."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dist_la.stored.examples import KnownExamples

_PREFIX = "sample_"


class Promise(NamedTuple):
    """With this `confidence`, a share `recall` of the class's images give it a probability of `threshold` or more."""

    label: str
    recall: float
    confidence: float
    threshold: float = 0.0


@dataclass(frozen=True)
class Correction:
    """The estimator's log-probabilities are multiplied by `sharpness`, and `offsets` [C] are added."""

    sample: KnownExamples  # kept, so that a classifier that has learned more can be calibrated again
    sharpness: float
    offsets: Sequence[float]
    promises: Sequence[Promise] = ()

    def as_module(self) -> nn.Module:
        """From the estimator's log-probabilities [B, C] to the corrected probabilities."""
        return _Corrected(self.sharpness, torch.tensor(self.offsets))

    def as_stored(self, classes: np.ndarray) -> tuple[dict[str, Tensor], dict[str, Any]]:
        tensors = {_PREFIX + name: tensor for name, tensor in self.sample.as_tensors(classes).items()}
        about = {"parts": self.sample.parts, "sharpness": self.sharpness, "offsets": self.offsets}
        return tensors, about | {"promises": [promise._asdict() for promise in self.promises]}

    @classmethod
    def from_stored(
        cls, folder: Path, tensors: Mapping[str, Tensor], about: Mapping[str, Any], classes: np.ndarray
    ) -> "Correction":
        own = {name.removeprefix(_PREFIX): tensor for name, tensor in tensors.items() if name.startswith(_PREFIX)}
        sample = KnownExamples.from_tensors(folder, own, classes, about["parts"])
        return cls(sample, about["sharpness"], about["offsets"], [Promise(**each) for each in about["promises"]])


class _Corrected(nn.Module):
    def __init__(self, sharpness: float, offsets: Tensor) -> None:
        super().__init__()
        self.sharpness, self.offsets = sharpness, nn.Buffer(offsets)

    def forward(self, log_probabilities: Tensor) -> Tensor:
        return (self.sharpness * log_probabilities + self.offsets).softmax(1)
