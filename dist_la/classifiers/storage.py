"""A fitted estimator as one safetensors file: arrays as tensors, the rest as JSON, and no pickle."""

import json
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file
from sklearn.utils.validation import check_is_fitted

from dist_la.classifiers.base import MeanClassifier
from dist_la.classifiers.checks import check_device
from dist_la.classifiers.lmnn import LMNN
from dist_la.classifiers.ncm import NCM
from dist_la.classifiers.ncmc import NCMC
from dist_la.classifiers.ncmml import NCMML
from dist_la.errors import UsageError

FORMAT_VERSION = 1
METADATA_KEY = "dist_la.classifier"

# Each array's axes by letter: C classes, D features, d components, k centroids, N examples.
_MEANS = {"center_": "D", "counts_": "C", "means_": "CD"}
_LEARNED = _MEANS | {"components_": "dD"}
_ARRAYS: dict[type[MeanClassifier], dict[str, str]] = {
    NCM: _MEANS | {"components_": ""},
    NCMML: _LEARNED,
    NCMC: _LEARNED | {"centroids_": "CkD", "centroid_counts_": "Ck"},
    LMNN: _LEARNED | {"gallery_": "Nd", "gallery_codes_": "N"},
}
_CLASSES = {kind.__name__: kind for kind in _ARRAYS}


def save_estimator(estimator: MeanClassifier, path: str | PathLike[str]) -> None:
    """Write a fitted NCM, NCMML, NCMC or LMNN to `path`. The device is not saved."""
    kind = type(estimator)
    if kind not in _ARRAYS:
        raise UsageError(f"Only {', '.join(_CLASSES)} can be saved, not {kind.__name__}.")
    check_is_fitted(estimator)
    settings = estimator.get_params()
    del settings["device"]
    if isinstance(settings["random_state"], np.random.RandomState):
        settings["random_state"] = None
    header = {
        "version": FORMAT_VERSION,
        "estimator": kind.__name__,
        "settings": settings,
        "classes": estimator.classes_,
        "classes_dtype": "str" if estimator.classes_.dtype.kind == "U" else estimator.classes_.dtype.name,
        "feature_names": getattr(estimator, "feature_names_in_", None),
        "numbers": {name: getattr(estimator, name) for name in _numbers(kind)},
    }
    arrays = {name: np.asarray(getattr(estimator, name), order="C") for name in _ARRAYS[kind]}
    try:
        save_file(arrays, path, metadata={METADATA_KEY: json.dumps(header, default=lambda value: value.tolist())})
    except (OSError, SafetensorError) as error:
        raise UsageError(f"Cannot write {path}: {error}") from error


def load_estimator(path: str | PathLike[str], device: str | torch.device = "cpu") -> MeanClassifier:
    """Read what `save_estimator` wrote, to compute on `device`."""
    check_device(device)
    if not Path(path).is_file():
        raise UsageError(f"There is no classifier file at {path}.")
    try:
        with safe_open(path, framework="numpy") as file:
            header = _read_header(file.metadata() or {})
            arrays = {name: file.get_tensor(name) for name in _ARRAYS[_CLASSES[header["estimator"]]]}
        return _restore(header, arrays, device)
    except KeyError as error:
        raise UsageError(f"Cannot load {path} as a classifier: it lacks {error}.") from error
    except (OSError, SafetensorError, TypeError, ValueError) as error:
        raise UsageError(f"Cannot load {path} as a classifier: {error}") from error


def _numbers(kind: type[MeanClassifier]) -> dict[str, type]:
    numbers: dict[str, type] = {"radius_": float, "seed_": int}
    if kind is not NCM:
        numbers |= {"shrinkage_": float, "n_steps_": int}
    if kind is LMNN:
        numbers["sharpness_"] = float
    return numbers


def _read_header(metadata: dict[str, str]) -> dict[str, Any]:
    if METADATA_KEY not in metadata:
        raise ValueError("it holds other tensors, such as a network's weights.")
    header = json.loads(metadata[METADATA_KEY])
    if header["version"] != FORMAT_VERSION:
        raise ValueError(f"its format version is {header['version']!r}, and this program reads {FORMAT_VERSION}.")
    if header["estimator"] not in _CLASSES:
        raise ValueError(f"its estimator {header['estimator']!r} is none of {', '.join(_CLASSES)}.")
    return header


def _restore(header: dict[str, Any], arrays: dict[str, np.ndarray], device: str | torch.device) -> MeanClassifier:
    kind = _CLASSES[header["estimator"]]
    estimator = kind().set_params(**header["settings"], device=device)
    estimator._check_settings()
    estimator.classes_ = np.array(header["classes"], dtype=header["classes_dtype"])
    if not np.array_equal(estimator.classes_, np.unique(estimator.classes_)):
        raise ValueError("its classes are not sorted and distinct.")
    sizes = {"C": len(estimator.classes_)}
    for name, axes in _ARRAYS[kind].items():
        array = arrays[name]
        expected = tuple(sizes.setdefault(axis, size) for axis, size in zip(axes, array.shape, strict=False))
        if array.ndim != len(axes) or array.shape != expected:
            raise ValueError(f"the shape {array.shape} of {name} does not fit the rest.")
        if not np.isfinite(array).all():
            raise ValueError(f"{name} contains NaN or infinity.")
        setattr(estimator, name, array)
    for name, convert in _numbers(kind).items():
        setattr(estimator, name, convert(header["numbers"][name]))
    estimator.n_features_in_ = sizes["D"]
    if header["feature_names"] is not None:
        estimator.feature_names_in_ = np.array(header["feature_names"], dtype=object)
    return estimator
