"""`eval/<name>/results.json`. A result names its own metrics, so whatever shows results needs no list of them."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dist_la.config import flatten
from dist_la.storage import files
from dist_la.storage.metrics import write_events
from dist_la.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

RESULTS = "results.json"
_METRICS_OF_FORMAT_1 = ("top1", "top5", "ap50")


def write_results(folder: Path, metrics: Mapping[str, float], details: Mapping[str, Any], step: int) -> dict[str, Any]:
    """Write a result, and return what its file holds.

    The `metrics` reach the log, `status`, the report and TensorBoard, which also gets the details of the same names.
    """
    results = {**metrics, "metrics": list(metrics), **details}
    curve = re.sub(r"-step-\d+", "", folder.name)  # one curve over all checkpoints
    points = {
        f"{curve}/{key}": value
        for key, value in flatten(results).items()
        if key.rpartition(".")[2] in metrics and isinstance(value, int | float)
    }
    write_events(folder.parents[1] / "tensorboard" / "eval", step, points)
    files.write_json(folder / RESULTS, results)
    return read_and_log(folder)


def read_and_log(folder: Path) -> dict[str, Any]:
    results = files.read_json(folder / RESULTS)
    log.info("%s: %s (%s)", folder.name, in_words(results), folder / RESULTS)
    return results


def results_of(run: RunFolder) -> dict[str, dict[str, Any]]:
    """All results of a run, by the names of their folders."""
    return {path.parent.name: files.read_json(path) for path in sorted(run.evaluations.glob(f"*/{RESULTS}"))}


def metrics_of(results: Mapping[str, Any]) -> dict[str, float]:
    return {name: results[name] for name in results.get("metrics", _METRICS_OF_FORMAT_1) if name in results}


def in_words(results: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {value:.2f}" for name, value in metrics_of(results).items())
