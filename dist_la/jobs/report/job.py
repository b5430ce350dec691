"""Put the page together. A part that a run cannot supply is replaced by the reason."""

import logging
import os
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import matplotlib
from pydantic import Field

from dist_la.config import JobSettings, Location, Many
from dist_la.data.labels import some
from dist_la.encoders.stored_run import MovedData, StoredRun
from dist_la.errors import UsageError
from dist_la.jobs.report import bank, records, stream
from dist_la.jobs.report.drawing import COLOURS, STYLE
from dist_la.jobs.report.page import Block, Page
from dist_la.runtime.context import Context
from dist_la.storage import files
from dist_la.storage.run_folder import PREDICTIONS, RunFolder

log = logging.getLogger(__name__)


class ReportSettings(JobSettings):
    run: tuple[Location, ...]
    """Run folders, of `train`, `online` or evaluations."""
    out: Location | None = None
    """The page, or a folder for report.html; by default the first run. The figures go beside it."""
    classes: Many[str] = Field((), max_length=len(COLOURS))
    """Up to eight for the maps; by default five."""
    data: MovedData


def check(settings: ReportSettings, context: Context) -> list[Path]:
    paths = list(dict.fromkeys(Path(os.path.normpath(path)) for path in settings.run))
    for path in paths:
        if not (RunFolder(path).record.exists() or RunFolder(path).evaluations.is_dir()):
            raise UsageError(f"{path} is not a run folder")
    if not paths:
        raise UsageError("name at least one run folder")
    return paths


def run(settings: ReportSettings, context: Context) -> Path:
    paths, world = check(settings, context), context.world
    above = os.path.commonpath([path.parent for path in paths])
    alike = len({path.name for path in paths}) < len(paths)
    runs = [records.Records(str(path.relative_to(above)) if alike else path.name, RunFolder(path)) for path in paths]
    out = settings.out or paths[0]
    out = out if out.suffix.lower() in (".html", ".htm") else out / "report.html"
    classes = [unicodedata.normalize("NFC", name) for name in settings.classes]

    with matplotlib.rc_context(STYLE):
        stored = [(run, StoredRun(run.folder.path, settings.data, world)) for run in runs if run.facts]
        _check_classes(classes, stored)
        page = Page(out, ", ".join(run.name for run in runs))
        page.add_section("Runs", records.overview(runs))
        page.add_section("Evaluations", records.evaluations(runs))
        page.add_section("Training", [*records.curves(runs), *records.phases(runs)])
        page.add_section("Density", _density({run.name: each for run, each in stored if not _is_online(run)}, runs))
        for number, (run, each) in enumerate(stored, 1):
            prefix = f"run-{number}-" if len(stored) > 1 else ""
            if _is_online(run):
                parts = [
                    stream.accuracy_by_task(each, prefix),
                    stream.confusions(each, prefix),
                    stream.buffer_map(each, prefix, classes),
                ]
            else:
                parts = [
                    bank.nearest_images(each, prefix),
                    bank.class_map(each, prefix, classes),
                    bank.cluster_images(each, prefix),
                ]
            page.add_section(f"Inside {run.name}", _as_far_as_possible(parts))
        page.write()
    log.info("the report is %s, and its figures are in %s", out, page.figures)
    return out


def _is_online(run: records.Records) -> bool:
    return run.folder.kind == "online"


def _check_classes(wanted: Sequence[str], runs: Sequence[tuple[records.Records, StoredRun]]) -> None:
    known: list[str] = []
    for run, each in runs if wanted else ():
        known += (
            files.read_tensors(each.checkpoint / PREDICTIONS)[1]["classes"]
            if _is_online(run)
            else (each.labelled or each.train).classes
        )
    if unknown := [name for name in wanted if name not in known]:
        raise UsageError(f"there is no class {some(unknown)}. The classes: {some(known) or 'none'}")


def _density(banks: dict[str, StoredRun], runs: Sequence[records.Records]) -> Iterator[Block]:
    measured = {}
    for name, run in banks.items():
        try:
            measured[name] = bank.measure_density(run)
        except UsageError as error:
            yield f"Left out: {error}."
    yield from bank.density(measured, [run.name for run in runs])


def _as_far_as_possible(parts: Iterable[Iterator[Block]]) -> Iterator[Block]:
    reasons: dict[str, None] = {}
    for part in parts:
        try:
            yield from part
        except UsageError as error:
            reasons[str(error)] = None
    for reason in reasons:
        log.warning("the report leaves out some pictures: %s", reason)
        yield f"Left out: {reason}. If the images have moved, data.train= and data.val= say where they are."
