"""The nearest class mean in the Euclidean metric."""

from typing import Any

import torch

from dist_la.classifiers.base import MeanClassifier


class NCM(MeanClassifier):
    """Predicts the class with the nearest mean. Only the temperature of the probabilities is learned.

    Args:
        device: where distances are computed.
        random_state: picks the examples on which the temperature is calibrated.
    """

    def __init__(self, *, device: str | torch.device = "cpu", random_state: Any = 0) -> None:
        self.device = device
        self.random_state = random_state
