"""Save a run's state, in the background where that pays."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from dist_la.jobs.train.settings import TrainSettings
from dist_la.jobs.train.state import State
from dist_la.runtime.world import World
from dist_la.storage.checkpoints import Save, prune_checkpoints, snapshot


@dataclass
class Saver:
    """Every rank makes each call. The main rank calls `after_saving` when a checkpoint is whole."""

    folder: Path
    settings: TrainSettings
    fingerprint: str  # of the training images
    world: World
    after_saving: Callable[[], None] | None = None
    _pending: Save | None = None

    def begin(self, state: State) -> None:
        self.finish()
        parts, about = state.as_parts()
        about |= {"settings": self.settings.stored(), "fingerprint": self.fingerprint}
        keep = self.settings.evaluate.is_due(state.step, state.cursor.steps_per_epoch)
        self._pending = Save(self.folder, state.step, about, snapshot(parts), self.world, keep)
        wanted = self.settings.checkpoint.background
        if not (self.world.device.type == "cuda" if wanted is None else wanted):  # a CPU has no core to spare
            self.finish()

    def finish_if_written(self) -> None:
        if self._pending and self._pending.is_written():
            self.finish()

    def finish(self) -> None:
        if not self._pending:
            return
        self._pending.commit()
        self._pending = None
        if self.world.is_main:
            prune_checkpoints(self.folder, self.settings.checkpoint.keep)
            if self.after_saving:
                self.after_saving()
