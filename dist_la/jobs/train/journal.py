"""Tell the user how training goes: the progress bar, the metrics, and a line of the log after each measurement."""

import logging
import time
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean

import torch

from dist_la.bank.clustering import Clustering
from dist_la.runtime.progress import Progress
from dist_la.runtime.world import World
from dist_la.storage.metrics import MetricsLog, Stopwatch

log = logging.getLogger(__name__)
_LOG_SECONDS = 5
_ENOUGH_TO_COMPARE = 8  # images in a step, for their cosines to say anything about the embedding
_CHECKUP = {
    "knn/top1": "kNN on a sample {:.1f}%",
    "features/view_agreement": "{:.1f}% of images are matched to another crop of themselves",
    "features/effective_rank": "effective rank {:.1f}",
}


class Journal:
    """Averages the steps' figures into records. It makes no collective call, and writes only on the main rank."""

    def __init__(self, folder: Path, step: int, last_step: int, steps_per_epoch: int, log_steps: int, world: World):
        self.timed = Stopwatch()
        self._metrics = MetricsLog(folder, step) if world.is_main else None
        self._progress = Progress("training", last_step, step)
        self._steps_per_epoch, self._log_steps = steps_per_epoch, log_steps
        self._step, self._images, self._since = step, 0, time.perf_counter()
        self._window: dict[str, list[float]] = defaultdict(list)
        self._latest: dict[str, float] = {}

    def record_step(self, step: int, figures: Mapping[str, float]) -> None:
        """`figures` are those of the objective, and the learning rate."""
        values = dict(figures)
        num_images, cosine, squared = (values.pop(name) for name in ("images", "mean_cosine", "mean_squared_cosine"))
        if num_images >= _ENOUGH_TO_COMPARE:
            # Vectors that fill n directions evenly have a mean squared cosine of 1 / n.
            values |= {"embedding/mean_cosine": cosine, "embedding/dimensions": 1 / max(squared, 1e-6)}
        self._step, self._images = step, self._images + int(num_images)
        for name, value in values.items() if num_images else ():
            self._window[name].append(value)
        if step % self._log_steps == 0 or time.perf_counter() - self._since > _LOG_SECONDS:
            self.flush()
        self._progress.advance()

    def flush(self) -> None:
        """Write the means of the steps since the last record, with the time that each phase took in all."""
        if not self._window:
            return
        seconds, phases = time.perf_counter() - self._since, self.timed.take()
        speed = {"images_per_second": self._images / seconds, "data_wait_share": phases["data"] / seconds}
        means = {name: fmean(values) for name, values in self._window.items()}
        self.record(means | speed | {f"seconds/{phase}": spent for phase, spent in phases.items()})
        self._progress.note(
            f"loss {self._latest.get('loss', float('nan')):.3f}, {speed['images_per_second']:.0f} images/s, "
            f"data wait {speed['data_wait_share']:.0%}"
        )
        self._window.clear()
        self._images, self._since = 0, time.perf_counter()

    def record(self, values: Mapping[str, float]) -> None:
        self._latest |= values
        if self._metrics and values:
            self._metrics.write(self._step, self._step / self._steps_per_epoch, values)

    def record_clustering(self, clustering: Clustering) -> None:
        sizes = torch.cat([each[:count] for each, count in zip(clustering.sizes, clustering.num_clusters, strict=True)])
        figures = {"min": sizes.min(), "median": sizes.median(), "max": sizes.max(), "empty": (sizes == 0).sum()}
        self.record({f"clusters/{name}": int(value) for name, value in figures.items()})

    def record_checkup(self, figures: Mapping[str, float]) -> None:
        self.record(figures)
        if words := [text.format(figures[name]) for name, text in _CHECKUP.items() if name in figures]:
            log.info("epoch %.4g: %s", self._step / self._steps_per_epoch, ", ".join(words))

    def __enter__(self) -> "Journal":
        return self

    def __exit__(self, *error: object) -> None:
        self._progress.__exit__()
        if self._metrics:
            self._metrics.close()
