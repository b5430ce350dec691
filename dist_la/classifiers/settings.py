"""The class-mean estimators, as the commands choose and set them."""

from typing import Literal

import torch
from pydantic import PositiveInt

from dist_la.classifiers import LMNN, NCM, NCMC, NCMML
from dist_la.classifiers.base import MeanClassifier
from dist_la.config import Settings

Method = Literal["ncm", "ncmml", "ncmc", "lmnn"]


class EstimatorSettings(Settings):
    n_components: PositiveInt | None = None
    """The greatest rank of the learned metric. By default the features' width, or 128 for LMNN."""
    freeze_metric: bool = False
    """Leave the metric of NCMML and NCMC as the first fit made it when classes are added, as the paper does."""
    shrink_means: bool = True
    """Draw the mean of a small class towards the other means, in NCMML and NCMC. Without this it seldom wins."""
    tilt: bool = True
    """Let NCMML learn a linear correction of each class's score, which gains up to a point of accuracy."""
    objective: Literal["full", "small-batch"] = "full"
    """What NCMML and NCMC train on. `small-batch` is quicker with thousands of classes."""
    n_centroids: PositiveInt = 3
    """The most centroids that NCMC keeps for a class."""
    metric: Literal["trained", "reused"] = "trained"
    """Whether NCMC trains its metric with the centroids, or reuses the one that NCMML learns with the means."""
    targets: Literal["fixed", "class", "dynamic"] = "dynamic"
    """The examples that LMNN pulls each one towards: its class's nearest at the start, any, or the nearest by now."""

    def build(self, method: Method, device: torch.device, seed: int) -> MeanClassifier:
        estimator: MeanClassifier = {"ncm": NCM, "ncmml": NCMML, "ncmc": NCMC, "lmnn": LMNN}[method]()
        known = estimator.get_params()
        given = {name: value for name, value in self if value is not None and name in known}
        estimator.set_params(**given, device=str(device), random_state=seed)
        return estimator
