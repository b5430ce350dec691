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
    """The rank of W; by default the estimator's own."""
    objective: Literal["full", "small-batch"] = "full"
    """Of NCMML and NCMC."""
    n_centroids: PositiveInt = 3
    """Per class, of NCMC."""
    metric: Literal["trained", "reused"] = "trained"
    """Whether NCMC trains W on its own likelihood or reuses NCMML's."""
    targets: Literal["fixed", "class", "dynamic"] = "dynamic"
    """Of LMNN."""

    def build(self, method: Method, device: torch.device, seed: int) -> MeanClassifier:
        estimator: MeanClassifier = {"ncm": NCM, "ncmml": NCMML, "ncmc": NCMC, "lmnn": LMNN}[method]()
        known = estimator.get_params()
        given = {name: value for name, value in self if value is not None and name in known}
        estimator.set_params(**given, device=str(device), random_state=seed)
        return estimator
