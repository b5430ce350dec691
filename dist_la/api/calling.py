"""From a verb's arguments to its job's settings, and from those to the job's result."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dist_la.config import (
    RECIPES,
    JobSettings,
    Settings,
    build,
    fields,
    flatten,
    is_run_config,
    merge,
    nest,
    read_recipe,
)
from dist_la.jobs.catalogue import JOBS, Job


def call(name: str, **given: Any) -> Any:
    """Run the job of that name, such as "eval knn"."""
    return run(job := JOBS[name], build(job.settings_class, settings_tree(job, given)))


def run(job: Job, settings: Settings) -> Any:
    from dist_la.runtime.context import job_context  # which imports torch

    common = settings if isinstance(settings, JobSettings) else JobSettings(device="cpu")
    with job_context(common, job.distributed) as context:
        return job.module.run(settings, context)


def settings_tree(job: Job, given: Mapping[str, Any]) -> dict[str, Any]:
    """The `given` settings, whose keys may have dots, laid over those of the recipe that they name."""
    kind, tree = job.settings_class, _spelt_out(job, given)
    if "recipe" in job.arguments.split():
        recipe = _spelt_out(job, read_recipe(name := str(tree.pop("recipe")), kind))
        if is_run_config(Path(name).expanduser()):
            recipe = merge(recipe, _sources_of_run(recipe, tree))
        return kind.overlay(recipe, tree)
    if job.name.startswith("eval ") and tree.get("recipe"):
        return merge(_spelt_out(job, read_recipe(tree["recipe"], kind, RECIPES / job.name.split()[1])), tree)
    return tree


def _sources_of_run(config: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A run folder may be someone else's, so the sources that its settings name must not reach a shell."""
    from dist_la.data.locations import from_storage

    stored, keys = flatten(config), {"data.train", "data.val", "data.gallery"} - flatten(given).keys()
    return nest((key, from_storage(str(stored[key]), key)) for key in sorted(keys) if stored.get(key))


def _spelt_out(job: Job, given: Mapping[str, Any]) -> dict[str, Any]:
    """As a tree, with paths as text, and with `data=` under the name that it is short for."""
    has_source = job.source in dict(fields(job.settings_class))
    return nest(
        (job.source if key == "data" and has_source and not isinstance(value, Mapping) else key, _as_text(value))
        for key, value in given.items()
    )


def _as_text(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _as_text(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_as_text(each) for each in value]
    if hasattr(value, "tolist"):  # NumPy's and torch's numbers and arrays
        return value.tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else value
