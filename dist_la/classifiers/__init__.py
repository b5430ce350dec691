"""Classifiers by class means in a learned metric (Mensink et al.), with scikit-learn's conventions."""

from dist_la.classifiers.lmnn import LMNN
from dist_la.classifiers.ncm import NCM
from dist_la.classifiers.ncmc import NCMC
from dist_la.classifiers.ncmml import NCMML
from dist_la.classifiers.storage import load_estimator, save_estimator

__all__ = ["LMNN", "NCM", "NCMC", "NCMML", "load_estimator", "save_estimator"]
