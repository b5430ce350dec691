"""`dist-la status RUN`"""

import textwrap
from collections.abc import Iterator

from dist_la.cli.submit.job import JobFolder, jobs_folder
from dist_la.config import Location, Settings
from dist_la.errors import UsageError
from dist_la.storage import files
from dist_la.storage.metrics import read_metrics
from dist_la.storage.run_folder import RunFolder


class StatusSettings(Settings):
    run: Location
    """A run folder, or the `out` of any other submitted job."""


def status(settings: StatusSettings) -> None:
    if not (lines := list(_describe(RunFolder(settings.run)))):
        raise UsageError(f"{settings.run} holds no run and no submitted job")
    for name, text in lines:
        print(f"{name + ':':10}", textwrap.indent(text, " " * 11).lstrip())


def _describe(run: RunFolder) -> Iterator[tuple[str, str]]:
    found = [path for is_run in (True, False) for path in sorted(jobs_folder(run.path, is_run).glob("*/job.json"))]
    jobs = {path.parent.name: JobFolder(path.parent) for path in found}
    training, record = jobs.pop("train", None) or jobs.pop("online", None), run.read_record()
    if training or record or run.error.exists():
        state, error = _training_state(run, training)
        yield "state", state + (f" (job {training.submission()['id']})" if training else "")
        if error:
            yield "error", error
        yield "restarts", str(record.get("restarts", 0))
    if latest := {name: value for each in read_metrics(run.path) for name, value in each.items()}:
        figures = [f"{name} {latest[name]:.4g}" for name in ("epoch", "loss", "knn/top1", "ncm/top1") if name in latest]
        yield "progress", ", ".join([f"step {latest['step']} of {record.get('last_step')}", *figures])
    for name, job in jobs.items():
        state = str(job.state())
        yield "job", f"{name} ({job.submission()['id']}) {state}" + (f": {job.error()}" if state == "failed" else "")
    for path in sorted(run.evaluations.glob("*/results.json")):
        results = files.read_json(path)
        figures = [f"{name} {results[name]:.2f}" for name in ("top1", "top5", "ap50") if name in results]
        yield "result", f"{path.parent.name}: {', '.join(figures)}"


def _training_state(run: RunFolder, job: JobFolder | None) -> tuple[str, str | None]:
    """queued, running, done, stopped or failed, and the first error if it has failed."""
    if files.is_locked(run.path):
        return "running", None
    if (submitted := job and job.state()) in ("queued", "running"):
        return str(submitted), None
    recorded = run.read_record().get("state")
    if submitted != "failed" and recorded in ("done", "stopped"):
        return str(recorded), None
    error = (files.read_json(run.error)["error"] if run.error.exists() else None) or (job and job.error())
    if submitted == "stopped" and not error:
        return "stopped", None
    return "failed", error or "the job ended without a word: it was killed, or its node was lost"
