"""Start or resume a run, and export its encoder at the end."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dist_la.data.index import Index, open_index
from dist_la.encoders.encoder import Encoder
from dist_la.encoders.loading import load_encoder
from dist_la.errors import UsageError
from dist_la.jobs.train.derive import derive
from dist_la.jobs.train.journal import Journal
from dist_la.jobs.train.loop import Loop
from dist_la.jobs.train.monitor import Monitor
from dist_la.jobs.train.settings import FREE_TO_CHANGE, FREE_UNTIL_AGGREGATION, TrainSettings, check_fit
from dist_la.jobs.train.start import build_encoder, start
from dist_la.jobs.train.state import State
from dist_la.runtime.context import Context
from dist_la.runtime.stop import Stopped
from dist_la.runtime.watchdog import enter_phase
from dist_la.storage import files
from dist_la.storage.checkpointer import Checkpointer
from dist_la.storage.checkpoints import Checkpoint, find_resumable, step_of
from dist_la.storage.run_folder import RunFolder, find_changes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prepared:
    settings: TrainSettings  # with what `derive` has chosen
    index: Index
    monitor: Monitor
    encoder: Encoder  # untrained


def check(settings: TrainSettings, context: Context) -> Prepared:
    """Refuse, before any long work, what cannot run. It writes nothing in the run folder. Every rank calls this."""
    world, planned = context.world, context.planned_world
    latest = RunFolder(settings.out).check_usable("train")
    index = open_index(settings.data.train, world, settings.data)
    settings = world.share(derive(settings, len(index), planned) if world.is_main else None)
    check_fit(settings, len(index), planned)
    monitor, encoder = Monitor(settings, index, world), build_encoder(settings, world)
    if latest:
        _check_resumable(latest.facts, settings, index)
    elif settings.init_from:
        encoder.take_weights(load_encoder(settings.init_from), settings.init_from)
    return Prepared(settings, index, monitor, encoder)


def run(settings: TrainSettings, context: Context) -> RunFolder:
    """Run as one rank of the job. Raises `Stopped`, after saving, on a stop signal."""
    folder, world = RunFolder(settings.out), context.world
    with folder.claimed("train", context):
        prepared = check(settings, context)
        settings, index = prepared.settings, prepared.index
        state = State.around(prepared.encoder, settings, index, world)
        checkpointer = _checkpointer(state, settings, context)
        resumed = _resume_or_start(state, checkpointer, settings, folder)
        steps_per_epoch = state.cursor.steps_per_epoch
        last_step = settings.last_step(steps_per_epoch)
        if world.is_main:
            data = {"fingerprint": index.fingerprint, "images": len(index), "classes": len(index.classes)}
            folder.start("train", settings.stored(), world, data=data, last_step=last_step)
        log.info("%d images, %d steps per epoch, %d × %s", len(index), steps_per_epoch, world.size, world.device.type)

        journal = Journal(folder.path, state.step, last_step, steps_per_epoch, settings.monitor.log_steps, world)
        with context.stop.catching_signals(), journal:
            if not resumed:
                checkpointer.save(0)
            finished = Loop(settings, state, context, prepared.monitor, journal, checkpointer).run()
            checkpointer.finish()
            enter_phase("exporting")
            if world.is_main:
                if finished:
                    state.encoder.step = state.step
                    state.encoder.save(folder.export)
                folder.update(state="done" if finished else "stopped")
        if not finished:
            raise Stopped
    log.info("done at step %d; the encoder is %s", state.step, folder.export)
    return folder


def _checkpointer(state: State, settings: TrainSettings, context: Context) -> Checkpointer:
    facts = {"settings": settings.stored(), "fingerprint": state.cursor.index.fingerprint}
    wanted, on_gpu = settings.checkpoint.background, context.world.device.type == "cuda"
    background = on_gpu if wanted is None else wanted  # a CPU has no core to spare
    folder = RunFolder(settings.out).checkpoints
    return Checkpointer(folder, "train", state.by_name(), context, facts, settings.checkpoint.keep, background)


def _resume_or_start(state: State, checkpointer: Checkpointer, settings: TrainSettings, folder: RunFolder) -> bool:
    """Returns whether the state has come from a checkpoint."""
    world = state.bank.world
    path = find_resumable(folder.checkpoints, world)
    if path and step_of(path):
        checkpointer.restore(Checkpoint(path))
        return True
    if not path:
        folder.refuse_to_lose_export()
    start(state.encoder, state.bank, settings, state.cursor.index)
    # A run that never saved a step has nothing to lose, so it may start again with other settings.
    if path and world.is_main:
        files.remove(folder.export)
        files.remove(path.rename(path.with_name(".replaced.partial")))
    return False


def _check_resumable(saved: Mapping[str, Any], settings: TrainSettings, index: Index) -> None:
    """`saved` are a checkpoint's facts."""
    before, now = saved["settings"], settings.stored()
    if saved["fingerprint"] != index.fingerprint:
        raise UsageError(
            f"data.train has changed: {index.source} does not hold the images, in the order and with the labels, that "
            f"{settings.out} was trained on ({before['data']['train']}). "
            "To carry its weights over to new data, use init_from with another `out`"
        )
    free = FREE_TO_CHANGE + (("epochs",) if settings.epochs > before["epochs"] else ())
    epoch = (saved["step"] - 1) // -(-len(index) // before["batch_size"])  # of the latest step
    if not settings.aggregates_in(epoch) and (before["method"] == "ir" or epoch < before["ir_epochs"]):
        # Forgetting to repeat method=ir must not turn a baseline into LA.
        free += FREE_UNTIL_AGGREGATION + (("method",) if "method" in settings.model_fields_set else ())
    RunFolder(settings.out).refuse_changes(find_changes(TrainSettings, before, now, free))
    for change in find_changes(TrainSettings, before, now, FREE_TO_CHANGE):
        log.warning("%s", change)
