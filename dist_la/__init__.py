"""Distributed Local Aggregation. The names below load on first use, so that `dist-la --help` is quick."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dist_la.bank.clustering import cluster
    from dist_la.bank.memory import MemoryBank
    from dist_la.classifiers import LMNN, NCM, NCMC, NCMML
    from dist_la.encoders.encoder import load_encoder
    from dist_la.jobs.online.learner import OnlineLearner
    from dist_la.losses.aggregation import local_aggregation_loss

__version__ = "0.1.0"
__all__ = [
    "LMNN",
    "NCM",
    "NCMC",
    "NCMML",
    "MemoryBank",
    "OnlineLearner",
    "cluster",
    "load_encoder",
    "local_aggregation_loss",
]

_MODULES = {
    "MemoryBank": "bank.memory",
    "OnlineLearner": "jobs.online.learner",
    "cluster": "bank.clustering",
    "load_encoder": "encoders.encoder",
    "local_aggregation_loss": "losses.aggregation",
    **dict.fromkeys(["LMNN", "NCM", "NCMC", "NCMML"], "classifiers"),
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'dist_la' has no attribute {name!r}")
    return getattr(import_module(f"dist_la.{_MODULES[name]}"), name)
