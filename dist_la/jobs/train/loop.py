"""The training loop: load, embed, loss, step, update the bank; recluster, evaluate, save."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dist_la.bank.clustering import cluster, warm_starts
from dist_la.data.augment import augmented
from dist_la.data.loader import Batch
from dist_la.data.views import RandomCrops
from dist_la.encoders.encoder import Encoder
from dist_la.encoders.extractor import Extractor
from dist_la.jobs.train.calibration import fit_whitening
from dist_la.jobs.train.journal import Journal
from dist_la.jobs.train.monitor import Monitor
from dist_la.jobs.train.objective import compute_loss
from dist_la.jobs.train.settings import TrainSettings
from dist_la.jobs.train.state import State
from dist_la.optim.optimizer import set_rate
from dist_la.runtime.context import Context
from dist_la.runtime.hardware import autocast
from dist_la.runtime.parallel import data_parallel
from dist_la.storage.checkpointer import Checkpointer, require_finite_loss


class _Embedder(nn.Module):
    """DDP follows `forward` only, and an encoder's own stops at the backbone."""

    def __init__(self, encoder: Encoder, freeze_batchnorm: bool) -> None:
        super().__init__()
        self.encoder = encoder.train()
        for module in encoder.backbone.modules() if freeze_batchnorm else ():
            if hasattr(module, "running_mean"):
                module.eval()

    def forward(self, images: Tensor) -> Tensor:
        return self.encoder.embed(images)


@dataclass
class Loop:
    settings: TrainSettings
    state: State
    context: Context
    monitor: Monitor
    journal: Journal
    checkpointer: Checkpointer

    def __post_init__(self) -> None:
        self.cursor, self.world = self.state.cursor, self.context.world
        self.last_step = self.settings.last_step(self.cursor.steps_per_epoch)
        self.network = data_parallel(_Embedder(self.state.encoder, self.settings.freeze_batchnorm), self.world)
        if self.settings.compile:
            self.network.compile()
        self.extractor = Extractor(self.state.encoder, self.world, self.settings.data)
        self.views = RandomCrops(self.settings.augment, self.settings.image, self.settings.num_views)

    def run(self) -> bool:
        """Train up to the last step and return True, or save on a stop signal and return False."""
        cursor, settings = self.cursor, self.settings
        if cursor.step == 0:
            self.evaluate()
        while cursor.step < self.last_step:
            if self.context.should_stop():  # all is saved at this point, and clustering can take minutes
                return False
            if settings.aggregates_in(cursor.epoch) and cursor.between_epochs:
                self.recluster()
            if self.train_epoch() and cursor.step < self.last_step:
                return False
            with self.journal.timed("checkpoint"):
                self.checkpointer.finish()  # a failure in what follows must not cost the epoch
            self.journal.record({"unreadable": cursor.unreadable})
            if cursor.between_epochs:  # any network starts out collapsed
                self.journal.report_collapse()
            if cursor.epoch % settings.monitor.every_epochs == 0 or cursor.step == self.last_step:
                self.evaluate()
        return True

    def train_epoch(self) -> bool:
        """What is left of the epoch, ending with a checkpoint. Returns whether a signal has come."""
        cursor = self.cursor
        with cursor.rest_of_epoch(self.views) as batches:
            while True:
                with self.journal.timed("data"):
                    batch = next(batches)
                stopping = self.train_step(batch)
                leaving = stopping or cursor.between_epochs or cursor.step == self.last_step
                if leaving or cursor.step % self.settings.checkpoint.every_steps == 0:
                    self.save()
                if leaving:
                    return stopping

    def save(self) -> None:
        """Any checkpoint may be used as an encoder, so each has a whitening that fits its weights."""
        cursor = self.cursor
        with self.journal.timed("whitening"):
            fit_whitening(self.extractor, cursor.index)
        self.journal.flush()
        with self.journal.timed("checkpoint"):
            self.checkpointer.save(cursor.step, self.settings.evaluate.is_due(cursor.step, cursor.steps_per_epoch))

    def train_step(self, batch: Batch) -> bool:
        """Returns whether a signal has come.

        All that the host must read from a GPU lies between the forward and the backward pass. So it waits there
        alone, and queues the backward pass, the update and the next batch's forward pass without a break.
        """
        state, settings, cursor, timed = self.state, self.settings, self.cursor, self.journal.timed
        rate = settings.optimizer.lr * settings.schedule.factor_at(cursor.step, cursor.steps_per_epoch, settings.epochs)
        set_rate(state.optimizer, rate)
        torch.manual_seed(hash((settings.seed, cursor.step, self.world.rank)))  # for backbones with dropout

        with timed("augment"):
            images = augmented(batch, settings.augment, cursor.key, self.world.device, state.encoder.normalise)
        with timed("forward"), autocast(self.world.device, settings.precision):
            embeddings = self.network(images).unflatten(0, (self.views.count, -1))
        with timed("loss"):
            outcome = compute_loss(embeddings, batch, state, settings)
            figures = outcome.read_figures()
            require_finite_loss(figures.get("loss", 0), cursor.step)
        with timed("bank"):
            state.bank.absorb(outcome.rows, settings.bank.mix)
            stopping = cursor.advance(batch, self.context.stop.requested)
        with timed("checkpoint"):
            self.checkpointer.finish_if_written()
        with timed("backward"):
            state.optimizer.zero_grad()
            outcome.loss.backward()
            state.optimizer.step()
        self.journal.record_step(cursor.step, len(outcome.rows.ids), {**figures, "lr": rate})
        return stopping

    def recluster(self) -> None:
        wanted, state = self.settings.clustering, self.state
        with self.journal.timed("clustering", unbounded=True):
            sizes = wanted.num_clusters, wanted.repeats, wanted.iterations
            start = (
                warm_starts(state.labels, self.cursor.epoch) if wanted.warm_start and state.labels is not None else None
            )
            clustering = cluster(state.bank, *sizes, hash(self.cursor.key), wanted.backend, start)
        state.labels = clustering.labels
        self.journal.record_clustering(clustering.sizes)

    def evaluate(self) -> None:
        with self.journal.timed("knn"):
            self.journal.record_checkup(self.monitor.measure(self.extractor, self.state.bank))
