"""Feed the learner a stream of tasks, and test it after each."""

import logging
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np
import torch

from dist_la.errors import UsageError
from dist_la.jobs.online.learner import OnlineLearner
from dist_la.jobs.online.scores import Test, score_test, summarise
from dist_la.jobs.online.settings import FREE_TO_CHANGE, LearnerSettings, OnlineSettings
from dist_la.jobs.online.stream import Stream, real_images
from dist_la.runtime.launch import alone
from dist_la.runtime.progress import Progress
from dist_la.runtime.stop import Stopped, catch_stop_signals, stop_requested
from dist_la.runtime.watchdog import enter_phase
from dist_la.runtime.world import World
from dist_la.storage import files
from dist_la.storage.checkpoints import (
    STATE,
    Part,
    find_resumable,
    latest_state,
    prune_checkpoints,
    save_checkpoint,
)
from dist_la.storage.metrics import MetricsLog
from dist_la.storage.run_folder import LEARNER, MODEL, PREDICTIONS, RunFolder, refuse_changes

log = logging.getLogger(__name__)
_LOG_STEPS = 10


def online(settings: OnlineSettings) -> None:
    """The first seed's run is `out` itself, and the others are run folders in `out/repeats`."""
    folder, runs = RunFolder(settings.out), []
    with alone(settings, folder.error) as world, folder.claimed(world), catch_stop_signals():
        more = settings.out / "repeats"
        if (more / f"seed-{settings.seed + settings.repeats}").exists():
            count = 1 + len(list(more.glob("seed-*")))
            raise UsageError(f"{settings.out} has {count} seeds, whose result this would replace. Add repeats={count}")
        runs.append(_run(settings, folder, world))
        _write_results(runs)
        for seed in range(settings.seed + 1, settings.seed + settings.repeats):
            out = more / f"seed-{seed}"
            with RunFolder(out).claimed(world):
                runs.append(_run(settings.model_copy(update={"seed": seed, "out": out, "repeats": 1}), folder, world))
                _write_results(runs[-1:])
                RunFolder(out).update(state="done")
            _write_results(runs)
        folder.update(state="done")


@dataclass
class Run:
    """One seed's pass over the stream."""

    stream: Stream
    learner: OnlineLearner
    step: int = 0
    unreadable: int = 0
    tests: list[dict[str, Test]] = field(default_factory=list)  # after each finished task, by read-out
    predictions: dict[str, torch.Tensor] = field(default_factory=dict)  # of the latest test, and its `labels`

    def __post_init__(self) -> None:
        self.settings = self.stream.settings
        self.folder = RunFolder(self.settings.out)
        planned = self.stream.steps_before(self.settings.tasks)
        self.last_step = planned if self.settings.max_steps is None else min(planned, self.settings.max_steps)

    @property
    def is_finished(self) -> bool:
        return len(self.tests) == self.settings.tasks

    def learn_task(self, metrics: MetricsLog, progress: Progress) -> None:
        """What is left of the current task, ending with a checkpoint."""
        task, train, losses = len(self.tests), self.stream.train, []
        end, total = self.stream.steps_before(task + 1), self.stream.steps_before(self.settings.tasks)
        with self.stream.task(task, self.step) as batches:
            for batch in batches:
                enter_phase("learning")
                self.unreadable += len(batch.unreadable)
                self.settings.data.check_unreadable(self.unreadable, train)
                pixels, ids = real_images(batch)
                losses.append(self.learner.learn(pixels, [train.classes[label] for label in train.labels[ids]]))
                self.step += 1
                progress.advance()
                leaving = self.step in (end, self.last_step) or stop_requested()
                if leaving or self.step % _LOG_STEPS == 0:
                    metrics.write(self.step, self.step / total, {"loss": fmean(losses), "task": task + 1})
                    losses.clear()
                if leaving:
                    break
                if self.step % self.settings.checkpoint.every_steps == 0:
                    self.save()
        if self.step == end:
            if self.settings.reviews:
                enter_phase("reviewing", unbounded=True)
                self.learner.review()
            self.tests.append(self.test(task))
            means = {name: fmean(test["accuracy"]) for name, test in self.tests[-1].items()}
            metrics.write(self.step, self.step / total, {f"{name}/top1": mean for name, mean in means.items()})
            log.info("after task %d: %s", task + 1, ", ".join(f"{mean:.1f}% by {name}" for name, mean in means.items()))
        self.save()

    def test(self, task: int) -> dict[str, Test]:
        stream, learner, unreadable = self.stream, self.learner, 0
        position = {name: number for number, name in enumerate(stream.train.classes)}
        label_of_code = np.array([position[str(name)] for name in learner.classes])
        columns: dict[str, list[np.ndarray]] = {name: [] for name in ("labels", *learner.readouts)}
        with stream.tests(task) as batches:
            for batch in batches:
                enter_phase("testing")
                self.settings.data.check_unreadable(unreadable := unreadable + len(batch.unreadable), stream.val)
                pixels, ids = real_images(batch)
                features = learner.features(pixels)
                columns["labels"].append(stream.val_labels[ids])
                for name in learner.readouts:
                    columns[name].append(label_of_code[learner.read_out(features, name)])
        found = {name: np.concatenate(parts) for name, parts in columns.items()}
        self.predictions = {name: torch.from_numpy(column) for name, column in found.items()}
        return {name: score_test(found[name], found["labels"], stream.task_of_class, task) for name in learner.readouts}

    def save(self) -> None:
        self.learner.encoder.step = self.step
        parts: dict[str, Part] = {LEARNER: self.learner.as_part(), MODEL: self.learner.encoder.as_part()}
        parts[PREDICTIONS] = self.predictions, {"classes": self.stream.train.classes}
        state = {"settings": self.settings.stored(), "data": _fingerprints(self.stream), "tests": self.tests}
        save_checkpoint(self.folder.checkpoints, self.step, state | {"unreadable": self.unreadable}, parts, World())
        prune_checkpoints(self.folder.checkpoints, self.settings.checkpoint.keep)


def _run(settings: OnlineSettings, top: RunFolder, world: World) -> Run:
    """Start or resume a run, and take it to its last step. `top` is the first seed's folder, which speaks for all."""
    stream, folder = Stream.open(settings, world.device), RunFolder(settings.out)
    if checkpoint := find_resumable(folder.checkpoints, world):
        _check_resumable(saved := files.read_json(checkpoint / STATE), stream)
        log.info("resuming from %s", checkpoint)
        learner = OnlineLearner.load(checkpoint, **settings.model_dump(include={"device", "precision", "compile"}))
        run = Run(stream, learner, saved["step"], saved["unreadable"], saved["tests"])
        run.predictions = files.read_tensors(checkpoint / PREDICTIONS)[0]
    else:
        folder.refuse_to_lose_export()
        run = Run(stream, _new_learner(settings))
    data = {"fingerprint": stream.train.fingerprint, "images": len(stream.train), "classes": len(stream.train.classes)}
    folder.start(settings.stored(), world, job="online", data=data, last_step=run.last_step)
    with MetricsLog(folder.path, run.step) as metrics, Progress("stream", run.last_step, run.step) as progress:
        while run.step < run.last_step:
            if stop_requested():
                for each in {folder, top}:
                    each.update(state="stopped")
                raise Stopped
            run.learn_task(metrics, progress)
    if run.step:
        run.learner.encoder.step = run.step
        run.learner.encoder.save(folder.export)
    return run


def check_stream(settings: OnlineSettings) -> None:
    """Refuse what the job would refuse, without starting it."""
    stream = Stream.open(settings, torch.device("cpu"))
    if saved := latest_state(RunFolder(settings.out).checkpoints):
        _check_resumable(saved, stream)
    else:
        _new_learner(settings.model_copy(update={"device": "cpu"}))


def _new_learner(settings: OnlineSettings) -> OnlineLearner:
    return OnlineLearner(**settings.model_dump(include=set(LearnerSettings.model_fields)))


def _check_resumable(saved: dict[str, Any], stream: Stream) -> None:
    """`saved` is a checkpoint's state."""
    out = stream.settings.out
    if "tests" not in saved:
        raise UsageError(f"{out} is a run of `train`. Choose another `out`; init_from={out} starts from its weights")
    if changed := [name for name, now in _fingerprints(stream).items() if now != saved["data"][name]]:
        raise UsageError(f"data.{changed[0]} does not hold the images that {out} began with. Choose another `out`")
    refuse_changes(out, saved["settings"], stream.settings.stored(), FREE_TO_CHANGE)


def _fingerprints(stream: Stream) -> dict[str, str]:
    return {"train": stream.train.fingerprint, "val": stream.val.fingerprint}


def _write_results(runs: list[Run]) -> None:
    if not all(run.is_finished for run in runs):
        return
    first, stream, run_name = runs[0], runs[0].stream, runs[0].folder.path.name
    readouts = {name: summarise([[test[name] for test in run.tests] for run in runs]) for name in first.tests[0]}
    classes = np.array(stream.train.classes)
    about = {
        "by_readout": readouts,
        "seeds": [run.settings.seed for run in runs],
        "tasks": [classes[stream.task_of_class == task].tolist() for task in range(first.settings.tasks)],
        "protocol": {key: value for key, value in first.settings.stored().items() if key not in FREE_TO_CHANGE},
    }
    files.write_json(path := first.folder.evaluations / "online" / "results.json", readouts["ncm"] | about)
    for name, figures in readouts.items():
        spread = f" ± {figures['top1_interval']:.1f}" if len(runs) > 1 else ""
        words = "%s by %s: top1 %.2f%s, forgetting %.1f, %.1f%% of the predictions go to the last task"
        log.info(words, run_name, name, figures["top1"], spread, figures["forgetting"], figures["recency_bias"])
    log.info("the results are in %s", path)
