"""Every job by name. Listing them imports none, so that `dist-la --help` is quick."""

from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import get_type_hints

from dist_la.config import Settings
from dist_la.runtime.importing import importing


@dataclass(frozen=True)
class Job:
    name: str  # as on the command line
    arguments: str  # the settings that are given by position; `...` lets the last take several values
    module_name: str  # below dist_la. It has `check(settings, context)` and `run(settings, context)`.
    summary: str
    distributed: bool = False  # whether several ranks share the work
    source: str = "data.source"  # the setting that `data=` is short for

    @property
    def usage(self) -> str:
        return f"{self.name} {self.arguments.upper()}".strip()

    @property
    def module(self) -> ModuleType:
        with importing():
            return import_module(f"dist_la.{self.module_name}")

    @property
    def settings_class(self) -> type[Settings]:
        kind: type[Settings] = get_type_hints(self.module.run)["settings"]
        return kind


def _evaluation(kind: str, module: str, summary: str) -> Job:
    return Job(f"eval {kind}", "encoder", f"jobs.evaluate.{module}", summary, distributed=True)


def _classifier(verb: str, arguments: str, module: str, summary: str) -> Job:
    return Job(f"classifier {verb}", arguments, f"jobs.classifier.{module}", summary)


def _exploring(verb: str, arguments: str, summary: str) -> Job:
    return Job(verb, arguments, f"jobs.explore.{verb}", summary)


_JOBS = [
    Job("pack", "data out", "jobs.pack", "Write images as shuffled webdataset shards.", source="source"),
    Job("train", "recipe", "jobs.train.job", "Learn an encoder; run it again to resume.", True, "data.train"),
    _evaluation("knn", "knn", "Accuracy of a vote among the nearest labelled images."),
    _evaluation("fewshot", "few_shot", "Accuracy from a few labelled images of each class."),
    _evaluation("clustering", "clustering", "How well k-means clusters match the classes."),
    _evaluation("linear", "linear", "Accuracy of a linear classifier on frozen features."),
    _evaluation("ncm", "ncm", "Accuracy of the nearest class mean, also for added classes."),
    _evaluation("detect", "detection.job", "Precision of a Faster R-CNN detector, after fine-tuning."),
    Job("compare", "encoder ...", "jobs.evaluate.compare", "Measure several encoders on the same labels.", True),
    Job("embed", "encoder", "jobs.embed", "Write each image's features to a folder.", distributed=True),
    Job("export", "encoder", "jobs.export", "Write an encoder as one file, also for other libraries."),
    _exploring("suggest", "encoder", "Choose the images most worth labelling, and write a page to label them on."),
    _classifier("fit", "encoder", "fit", "Make a classifier from labelled images."),
    _classifier("add", "folder", "add", "Give a classifier more images or classes, or correct its labels."),
    _classifier("remove", "folder", "remove", "Make a classifier forget classes."),
    _classifier("eval", "folder", "evaluate", "Test a classifier on labelled images that are new to it."),
    _classifier("predict", "folder", "predict", "Write each image's likeliest classes to a CSV file."),
    Job("online", "recipe", "jobs.online.job", "Learn classes from a stream that is seen once."),
    Job("report", "run ...", "jobs.report.job", "Draw what runs have learned, as one HTML page."),
    _exploring("neighbours", "encoder query ...", "List the images that are most like the given ones."),
    _exploring("clusters", "encoder", "Group similar images, and write the groups to a CSV file."),
    _exploring("duplicates", "encoder", "Find exact and near copies, within a source or between two."),
]
JOBS = {job.name: job for job in _JOBS}
EVALUATIONS = [name.removeprefix("eval ") for name in JOBS if name.startswith("eval ")]
