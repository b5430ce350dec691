"""Classifiers by class means in a learned metric (Mensink et al.), with scikit-learn's conventions.

The names below load on first use, since scikit-learn takes a second to import and `features` does without it.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dist_la.classifiers.lmnn import LMNN
    from dist_la.classifiers.ncm import NCM
    from dist_la.classifiers.ncmc import NCMC
    from dist_la.classifiers.ncmml import NCMML
    from dist_la.classifiers.storage import load_estimator, save_estimator

__all__ = ["LMNN", "NCM", "NCMC", "NCMML", "load_estimator", "save_estimator"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'dist_la.classifiers' has no attribute {name!r}")
    return getattr(import_module("dist_la.classifiers.storage"), name)  # which knows every estimator
