"""A fitted estimator as one safetensors file: its arrays as tensors, and the rest as JSON."""

import json
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from dist_la.classifiers.base import DEFAULT_REACH, MeanClassifier
from dist_la.classifiers.checks import check_device
from dist_la.classifiers.lmnn import LMNN
from dist_la.classifiers.ncm import NCM
from dist_la.classifiers.ncmc import NCMC
from dist_la.classifiers.ncmml import NCMML
from dist_la.errors import UsageError
from dist_la.storage import files

_FORMAT_1_KEY = "dist_la.classifier"  # where the metadata of format 1 is

# Each array's axes by letter: C classes, D features, d components, k centroids, N examples.
_MEANS = {"center_": "D", "counts_": "C", "means_": "CD"}
_LEARNED = _MEANS | {"components_": "dD"}
_OPTIONAL = {
    "scatter_": "DD",
    "mixing_": "dD",
    "examples_": "ND",
    "example_codes_": "N",
    "tilts_": "Cd",
    "biases_": "C",
}
_ARRAYS: dict[type[MeanClassifier], dict[str, str]] = {
    NCM: _MEANS | {"components_": ""},
    NCMML: _LEARNED | _OPTIONAL,
    NCMC: _LEARNED | _OPTIONAL | {"centroids_": "CkD", "centroid_counts_": "Ck"},
    LMNN: _LEARNED | {"scatter_": "DD", "mixing_": "dD", "gallery_": "Nd", "gallery_codes_": "N"},
}
_KINDS = {kind.__name__: kind for kind in _ARRAYS}


def save_estimator(estimator: MeanClassifier, path: str | PathLike[str]) -> None:
    """Write a fitted NCM, NCMML, NCMC or LMNN to `path`. The device is not saved."""
    tensors, about = as_tensors(estimator)
    files.write_tensors(Path(path), tensors, **about)


def load_estimator(path: str | PathLike[str], device: str | torch.device = "cpu") -> MeanClassifier:
    """Read what `save_estimator` wrote, to compute on `device`."""
    if not Path(path).is_file():
        raise UsageError(f"There is no estimator file at {path}.")
    tensors, about = _read_format_1(Path(path)) or files.read_tensors(Path(path))
    return from_tensors(tensors, about, Path(path), device)


def as_tensors(estimator: MeanClassifier) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The arrays of a fitted estimator, and the rest of it in JSON's types."""
    kind = type(estimator)
    if kind not in _ARRAYS:
        raise UsageError(f"Only {', '.join(_KINDS)} can be saved, not {kind.__name__}.")
    check_is_fitted(estimator)
    settings = estimator.get_params()
    del settings["device"]
    if isinstance(settings["random_state"], np.random.RandomState):
        settings["random_state"] = None
    about = {
        "estimator": kind.__name__,
        "settings": settings,
        "classes": estimator.classes_,
        "classes_dtype": "str" if estimator.classes_.dtype.kind == "U" else estimator.classes_.dtype.name,
        "feature_names": getattr(estimator, "feature_names_in_", None),
        "numbers": {name: getattr(estimator, name) for name in _numbers(kind)},
    }
    arrays = {name: getattr(estimator, name) for name in _ARRAYS[kind]}
    tensors = {name: torch.tensor(array) for name, array in arrays.items() if array is not None}
    return tensors, json.loads(json.dumps(about, default=lambda value: value.tolist()))


def from_tensors(
    tensors: Mapping[str, Tensor], about: Mapping[str, Any], path: Path, device: str | torch.device = "cpu"
) -> MeanClassifier:
    """The inverse of `as_tensors`. `path` is the file to name if they are damaged."""
    check_device(device)
    if "estimator" not in about:
        raise UsageError(f"{path} holds no estimator but other tensors, such as a network's weights.")
    try:
        return _restore(about, {name: tensor.numpy() for name, tensor in tensors.items()}, device)
    except KeyError as error:
        raise UsageError(f"Cannot load {path} as an estimator: it lacks {error}.") from error
    except (TypeError, ValueError) as error:
        raise UsageError(f"Cannot load {path} as an estimator: {error}") from error


def _read_format_1(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
    """Such an estimator has no covariance to update and does not shrink its means. None for any other file."""
    try:
        with safe_open(path, "pt") as file:
            about = json.loads((file.metadata() or {})[_FORMAT_1_KEY])
        about["numbers"] |= {"reach_": DEFAULT_REACH, "prior_count_": 0}
        if about["estimator"] in ("NCMML", "NCMC"):
            about["settings"] |= {"freeze_metric": True, "shrink_means": False}
        if about["estimator"] == "NCMML":
            about["settings"]["tilt"] = False
    except (OSError, SafetensorError, KeyError, TypeError, ValueError):
        return None
    return load_file(path), about


def _numbers(kind: type[MeanClassifier]) -> dict[str, type]:
    numbers: dict[str, type] = {"radius_": float, "reach_": float, "prior_count_": float, "seed_": int}
    if kind is not NCM:
        numbers |= {"shrinkage_": float, "n_steps_": int}
    if kind is LMNN:
        numbers["sharpness_"] = float
    return numbers


def _restore(about: Mapping[str, Any], arrays: dict[str, np.ndarray], device: str | torch.device) -> MeanClassifier:
    if (kind := _KINDS.get(about["estimator"])) is None:
        raise ValueError(f"{about['estimator']!r} is none of {', '.join(_KINDS)}.")
    estimator = kind().set_params(**about["settings"], device=device)
    with estimator._changing():
        estimator.classes_ = np.array(about["classes"], dtype=about["classes_dtype"])
        if not np.array_equal(estimator.classes_, np.unique(estimator.classes_)):
            raise ValueError("its classes are not sorted and distinct.")
        sizes = {"C": len(estimator.classes_)}
        for name, axes in _ARRAYS[kind].items():
            array = arrays.get(name) if name in _OPTIONAL else arrays[name]
            if array is not None:
                _check_array(name, array, axes, sizes)
            setattr(estimator, name, array)
        for name, convert in _numbers(kind).items():
            setattr(estimator, name, convert(about["numbers"][name]))
        estimator.n_features_in_ = sizes["D"]
        if about["feature_names"] is not None:
            estimator.feature_names_in_ = np.array(about["feature_names"], dtype=object)
    return estimator


def _check_array(name: str, array: np.ndarray, axes: str, sizes: dict[str, int]) -> None:
    """Each letter of `axes` must have its size in `sizes`, to which the new letters are added."""
    expected = tuple(sizes.setdefault(axis, size) for axis, size in zip(axes, array.shape, strict=False))
    if array.ndim != len(axes) or array.shape != expected:
        raise ValueError(f"the shape {array.shape} of {name} does not fit the rest.")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} contains NaN or infinity.")
