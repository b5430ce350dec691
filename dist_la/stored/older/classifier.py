"""A classifier's folder of format 1 or 2, read as one of today's."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from dist_la.classifiers import storage
from dist_la.errors import UsageError
from dist_la.storage import files, outputs
from dist_la.stored.examples import KnownExamples

_UNPREPARED = {"root": False, "head": False, "embedding_width": 0, "unit_length": False}


def read_older_state(path: Path, about: dict[str, Any], weights: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """What classifier.safetensors at `path` would hold today. `weights` is the fingerprint of the folder's encoder.

    Format 1 has only an estimator, of features that are not prepared, and no list of its examples. Neither format
    has shares, so all their classes get the average one, and predictions stay as they were.
    """
    if about["format"] == 1 and not path.exists():
        estimator = storage.load_estimator(path.with_name("estimator.safetensors"))
        tensors, state = storage.as_tensors(estimator)
        tensors |= KnownExamples.none(path.parent).as_tensors(estimator.classes_)
        state |= {"weights": weights, "layer": about["layer"], "preparing": None, "parts": [], "changes": 0}
        state["inherited"] = state["classes"]
    else:
        tensors, state = files.read_tensors(path)
    state["settings"]["shares"] = {}
    tensors = {name: tensor for name, tensor in tensors.items() if name not in ("examples_", "example_codes_")}
    tensors["example_groups"] = 0 * tensors["example_rows"]
    state |= {"measures_range": bool(state["preparing"]), "unlisted": state["inherited"], "only_fitted": False}
    with suppress(UsageError):  # a receipt told whether it was still as `fit` wrote it
        outputs.check(path, "classifier fit")
        state["only_fitted"] = path.exists()
    return tensors, state | {"preparing": state["preparing"] or _UNPREPARED}
