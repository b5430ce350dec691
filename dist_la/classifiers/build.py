"""The class-mean estimators, as the commands choose and set them."""

import torch

from dist_la.classifiers import LMNN, NCM, NCMC, NCMML
from dist_la.classifiers.base import MeanClassifier
from dist_la.config.classifier import EstimatorSettings, Method


def build_estimator(settings: EstimatorSettings, method: Method, device: torch.device, seed: int) -> MeanClassifier:
    estimator: MeanClassifier = {"ncm": NCM, "ncmml": NCMML, "ncmc": NCMC, "lmnn": LMNN}[method]()
    known = estimator.get_params()
    given = {name: value for name, value in settings if value is not None and name in known}
    estimator.set_params(**given, device=str(device), random_state=seed)
    return estimator
