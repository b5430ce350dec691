"""Start or resume a run, and export its encoder at the end."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from dist_la.data.index import Index, open_index
from dist_la.errors import UsageError
from dist_la.jobs.train.derive import derive
from dist_la.jobs.train.journal import Journal
from dist_la.jobs.train.loop import Loop
from dist_la.jobs.train.monitor import Monitor
from dist_la.jobs.train.saver import Saver
from dist_la.jobs.train.settings import FREE_TO_CHANGE, FREE_UNTIL_AGGREGATION, TrainSettings, check_fit
from dist_la.jobs.train.state import State
from dist_la.runtime.launch import join
from dist_la.runtime.stop import Stopped, catch_stop_signals
from dist_la.runtime.watchdog import enter_phase
from dist_la.runtime.world import World
from dist_la.storage import files
from dist_la.storage.checkpoints import STATE, find_resumable, step_of
from dist_la.storage.run_folder import RunFolder, find_changes, refuse_changes

log = logging.getLogger(__name__)


def train(settings: TrainSettings, after_saving: Callable[[], None] | None = None) -> None:
    """Run as one rank of the job. Raises `Stopped`, after saving, on a stop signal.

    The main rank calls `after_saving` when a checkpoint is whole.
    """
    run = RunFolder(settings.out)
    with join(settings, run.error) as world, run.claimed(world):
        index = open_index(settings.data.train, world)
        settings = world.share(derive(settings, len(index), world) if world.is_main else None)
        check_fit(settings, len(index), world)
        monitor = Monitor(settings, index, world)
        state, saved = _start_or_resume(settings, index, run, world)
        steps_per_epoch = state.cursor.steps_per_epoch
        last_step = settings.last_step(steps_per_epoch)
        if world.is_main:
            data = {"fingerprint": index.fingerprint, "images": len(index), "classes": len(index.classes)}
            run.start(settings.stored(), world, data=data, last_step=last_step)
        log.info("%d images, %d steps per epoch, %d × %s", len(index), steps_per_epoch, world.size, world.device.type)

        saver = Saver(run.checkpoints, settings, index.fingerprint, world, after_saving)
        journal = Journal(run.path, state.step, last_step, steps_per_epoch, settings.monitor.log_steps, world)
        with catch_stop_signals(), journal:
            if not saved:
                saver.begin(state)
            finished = Loop(settings, state, world, monitor, journal, saver).run()
            saver.finish()
            enter_phase("exporting")
            if world.is_main:
                if finished:
                    state.encoder.step = state.step
                    state.encoder.save(run.export)
                run.update(state="done" if finished else "stopped")
        if not finished:
            raise Stopped
    log.info("done at step %d; the encoder is %s", state.step, run.export)


def _start_or_resume(settings: TrainSettings, index: Index, run: RunFolder, world: World) -> tuple[State, bool]:
    """The state, and whether a checkpoint holds it."""
    checkpoint = find_resumable(run.checkpoints, world)
    if checkpoint and step_of(checkpoint):
        check_resumable(files.read_json(checkpoint / STATE), settings, index)
        log.info("resuming from %s", checkpoint)
        return State.restore(checkpoint, settings, index, world), True
    if not checkpoint:
        run.refuse_to_lose_export()
    state = State.start(settings, index, world)
    # A run that never saved a step has nothing to lose, so it may start again with other settings.
    if checkpoint and world.is_main:
        files.remove(run.export)
        files.remove(checkpoint.rename(checkpoint.with_name(".replaced.partial")))
    return state, False


def check_resumable(saved: Mapping[str, Any], settings: TrainSettings, index: Index) -> None:
    """`saved` is a checkpoint's state."""
    before, now = saved["settings"], settings.stored()
    if "fingerprint" not in saved:
        raise UsageError(f"{settings.out} is a run of `online`. Choose another `out`")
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
    refuse_changes(settings.out, before, now, free)
    for change in find_changes(before, now, FREE_TO_CHANGE):
        log.warning("%s", change)
