"""`dist-la eval ncm`: the class-mean classifiers on an encoder, and the new-class protocol."""

import logging
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import Field, PositiveInt

from dist_la.classifiers.protocols import accuracy, new_class_protocol
from dist_la.classifiers.settings import EstimatorSettings, Method
from dist_la.config import Many
from dist_la.encoders.stored_features import StoredFeatures, store_features
from dist_la.errors import UsageError
from dist_la.jobs.evaluate.labelled import Data, LabelledSettings, Task
from dist_la.jobs.evaluate.results import SCRATCH, result_folder
from dist_la.runtime.context import Context
from dist_la.runtime.watchdog import enter_phase

log = logging.getLogger(__name__)


class NcmSettings(LabelledSettings):
    methods: Many[Method] = Field(("ncm", "ncmml"), min_length=1)
    """Of ncm, ncmml, ncmc and lmnn. The last gives `top1`."""
    layer: str = "pooled"
    """pooled, embedding, or a feature map (conv1, ...), which is averaged."""
    new_share: float = Field(0.2, ge=0, lt=1)
    """The share of the classes that the new-class protocol adds by their means. 0 skips it."""
    shots: Many[PositiveInt] = (1, 10, 100)
    """The numbers of images to add each new class from, beside all of them."""
    estimator: EstimatorSettings


def check(settings: NcmSettings, context: Context) -> Task:
    return Task.open(settings, [settings.layer], context.world)


def run(settings: NcmSettings, context: Context) -> dict[str, Any]:
    """All ranks extract features; the main rank fits on them, memory-mapped."""
    task, world = check(settings, context), context.world
    with result_folder("ncm", settings, task.subject, world) as folder:
        if earlier := folder.earlier_result():
            return earlier
        scratch = folder.path / SCRATCH
        train = _store(task, task.train, settings.layer, scratch / "train")
        val = _store(task, task.val, settings.layer, scratch / "val")
        enter_phase("fitting class means", unbounded=True)
        if not world.is_main:
            return folder.write({}, {})
        arrays = (*_labelled(train), *_labelled(val))
        by_method = {method: _measure(method, arrays, settings, world.device) for method in settings.methods}
        last = by_method[settings.methods[-1]]
        return folder.write({"top1": last["top1"], "top5": last["top5"]}, {"by_method": by_method})


def _store(task: Task, data: Data, layer: str, folder: Path) -> str:
    if isinstance(data, StoredFeatures):
        return data.source
    store_features(task.extractor, data, layer, folder)
    return str(folder)


def _labelled(source: str) -> tuple[np.ndarray, np.ndarray]:
    stored = StoredFeatures.open(source)
    return stored.vectors, stored.class_names()


def _measure(
    method: Method, arrays: tuple[np.ndarray, ...], settings: NcmSettings, device: torch.device
) -> dict[str, Any]:
    x, y, x_val, y_val = arrays
    start = time.perf_counter()
    estimator = settings.estimator.build(method, device, settings.seed).fit(x, y)
    figures: dict[str, Any] = {"fit_seconds": time.perf_counter() - start, **accuracy(estimator, x_val, y_val)}
    log.info("%s: top1 %.2f, fitted in %.1f s", method, figures["top1"], figures["fit_seconds"])
    if not settings.new_share:
        return figures
    try:
        shots = (*settings.shots, None)
        figures["new_classes"] = new_class_protocol(
            estimator, *arrays, shots=shots, new_fraction=settings.new_share, seed=settings.seed, seen=estimator
        )
    except UsageError as error:  # too few classes, which leaves the figures above as they are
        log.warning("skipping the new-class protocol: %s", error)
        return figures
    for added in figures["new_classes"]["added"]:
        log.info("  %(shots)s images per new class: old %(old).1f, new %(new).1f, added in %(add_seconds).3f s", added)
    return figures
