"""Show a run's progress, and estimate how long it has left."""

from collections import deque
from collections.abc import Mapping
from statistics import fmean

from dist_la.config.train import TrainSettings
from dist_la.runtime.progress import Progress

_BETWEEN_STEPS = ("clustering", "knn", "whitening", "checkpoint")


def seconds_of_steps(seconds: Mapping[str, float]) -> float:
    """Of the `seconds` of all phases, those that the steps themselves took."""
    return sum(spent for phase, spent in seconds.items() if phase not in _BETWEEN_STEPS)


class Estimate:
    """The warm-up has a bar of its own, since its pace says nothing of the steps that search the bank."""

    def __init__(self, settings: TrainSettings, step: int, steps_per_epoch: int) -> None:
        self._steps_per_epoch, self._last_step = steps_per_epoch, settings.last_step(steps_per_epoch)
        self._warm_up_steps = settings.ir_epochs * steps_per_epoch if settings.method == "la" else 0
        self._begin(step)

    def _begin(self, step: int) -> None:
        warming_up = step < self._warm_up_steps < self._last_step
        self._end = self._warm_up_steps if warming_up else self._last_step
        self.progress = Progress("warming up" if warming_up else "training", self._end, step)
        self._paces: deque[float] = deque(maxlen=max(100, self._steps_per_epoch // 10))  # seconds of recent steps
        self._pauses: list[float] = []  # seconds between two epochs

    def count_step(self, step: int, seconds: Mapping[str, float]) -> None:
        """`seconds` are those of each phase since the step before."""
        if step > self._end:
            self.progress.close()
            self._begin(step - 1)
        self._paces.append(seconds_of_steps(seconds))
        if (step - 1) % self._steps_per_epoch == 0:
            self._pauses.append(sum(seconds.values()) - self._paces[-1])
        epochs_to_begin = (self._end - 1) // self._steps_per_epoch - (step - 1) // self._steps_per_epoch
        pauses = epochs_to_begin * fmean(self._pauses[-8:] or [0])
        self.progress.advance(seconds_left=(self._end - step) * sum(self._paces) / len(self._paces) + pauses)
