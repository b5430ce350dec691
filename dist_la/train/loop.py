"""The training loop: load, embed, loss, step, update the bank; recluster, evaluate, save."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from dist_la.bank.clustering import cluster
from dist_la.data.augment import augmented
from dist_la.data.index import Index
from dist_la.data.loader import Batch, load
from dist_la.data.plan import Leg, Plan, block_size, continued
from dist_la.data.views import RandomCrops
from dist_la.encoder import Encoder
from dist_la.errors import UsageError
from dist_la.features import Extractor
from dist_la.runtime.hardware import autocast
from dist_la.runtime.parallel import data_parallel
from dist_la.runtime.stop import stop_requested
from dist_la.runtime.world import World
from dist_la.train.journal import Journal
from dist_la.train.monitor import Monitor
from dist_la.train.objective import compute_loss
from dist_la.train.optimizer import rate_factor
from dist_la.train.settings import TrainSettings
from dist_la.train.state import State


class _Embedder(nn.Module):
    """DDP follows `forward` only, and an encoder's own stops at the backbone."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, images: Tensor) -> Tensor:
        return self.encoder.embed(images)


@dataclass
class Loop:
    settings: TrainSettings
    index: Index
    state: State
    world: World
    monitor: Monitor
    journal: Journal
    save: Callable[[], None]

    def __post_init__(self) -> None:
        self.steps_per_epoch = self.settings.steps_per_epoch(len(self.index))
        self.last_step = self.settings.last_step(len(self.index))
        self.network = data_parallel(_Embedder(self.state.encoder).train(), self.world)
        self.views = RandomCrops(self.settings.augment, self.settings.image, 1 + self.settings.second_view.enabled)

    def run(self) -> bool:
        """Train up to the last step and return True, or save on a stop signal and return False."""
        state, settings = self.state, self.settings
        if state.step == 0:
            self.evaluate()
        while state.step < self.last_step:
            epoch = state.step // self.steps_per_epoch
            if self.world.any(stop_requested()):  # all is saved between epochs, and clustering can take minutes
                return False
            if settings.aggregates_in(epoch) and not state.legs:
                self.recluster(epoch)
            if not self.train_epoch(epoch):
                return False
            self.journal.report_collapse()
            if (epoch + 1) % settings.monitor.every_epochs == 0 or state.step == self.last_step:
                self.evaluate()
        return True

    def train_epoch(self, epoch: int) -> bool:
        """What is left of the epoch. It ends with a checkpoint, and returns False if a signal cut it short."""
        state, settings, world = self.state, self.settings, self.world
        workers = settings.data.num_workers(world.device)
        leg = Leg(world.size, max(1, workers), block_size(self.index), settings.data.shuffle_buffer)
        state.legs = continued(state.legs, leg)
        key = (settings.seed, epoch)
        plan = Plan.of_epoch(self.index, settings.batch_size, state.legs, key)
        end = min(self.last_step, (epoch + 1) * self.steps_per_epoch)

        with load(plan, self.views, world, workers) as batches:
            while state.step < end:
                with self.journal.timed("data"):
                    batch = next(batches)
                self.train_step(batch, key)
                stopping = self.advance(batch)
                if stopping or state.step == end or state.step % settings.checkpoint.every_steps == 0:
                    self.journal.flush()
                    with self.journal.timed("checkpoint"):
                        self.save()
                if stopping:
                    return state.step == self.last_step
        return True

    def train_step(self, batch: Batch, key: tuple[int, ...]) -> None:
        state, settings, timed = self.state, self.settings, self.journal.timed
        rate = settings.optimizer.lr * rate_factor(settings.schedule, state.step, self.steps_per_epoch, settings.epochs)
        for group in state.optimizer.param_groups:
            group["lr"] = rate
        torch.manual_seed(hash((settings.seed, state.step, self.world.rank)))  # for backbones with dropout

        with timed("augment"):
            images = state.encoder.normalise(augmented(batch, settings.augment, key, self.world.device))
        with timed("forward"), autocast(self.world.device, settings.precision):
            embeddings = self.network(images).unflatten(0, (self.views.count, -1))
        with timed("loss"):
            outcome = compute_loss(embeddings, batch, state, settings)
            figures = {name: float(value) for name, value in outcome.figures.items()}
            if not math.isfinite(figures.get("loss", 0)):
                raise UsageError(f"the loss is not finite at step {state.step}. Lower optimizer.lr")
        with timed("backward"):
            state.optimizer.zero_grad()
            outcome.loss.backward()
            state.optimizer.step()
        with timed("bank"):
            state.bank.absorb(outcome.rows, settings.bank.mix)
        self.journal.record_step(state.step + 1, len(outcome.rows.ids), {**figures, "lr": rate})

    def advance(self, batch: Batch) -> bool:
        """Count the step, and say whether any rank has been told to stop."""
        state = self.state
        news = torch.tensor([stop_requested(), len(batch.unreadable)], device=self.world.device)
        stopping, unreadable = self.world.reduce(news).tolist()
        state.step += 1
        state.legs[-1] = replace(state.legs[-1], steps=state.legs[-1].steps + 1)
        state.unreadable += unreadable
        self.settings.data.check_unreadable(state.unreadable, self.index)
        if state.step % self.steps_per_epoch == 0:
            self.journal.record({"unreadable": state.unreadable})
            state.legs, state.unreadable = [], 0
        return bool(stopping)

    def recluster(self, epoch: int) -> None:
        wanted = self.settings.clustering
        with self.journal.timed("clustering", unbounded=True):
            seed = hash((self.settings.seed, epoch))
            clustering = cluster(self.state.bank, wanted.num_clusters, wanted.repeats, wanted.iterations, seed)
        self.state.labels = clustering.labels
        self.journal.record_clustering(clustering.sizes)

    def evaluate(self) -> None:
        with self.journal.timed("knn"):
            extractor = Extractor(self.state.encoder, self.world, self.settings.data)
            self.journal.record_knn(self.monitor.measure(extractor, self.state.bank))
