"""Everything that a run needs in order to continue."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from dist_la.bank.memory import MemoryBank
from dist_la.bank.storage import bank_parts, load_bank
from dist_la.config.train import TrainSettings
from dist_la.data.index import Index
from dist_la.data.stream.cursor import Cursor
from dist_la.encoders.encoder import Encoder
from dist_la.jobs.train.collapse import CollapseWatch
from dist_la.jobs.train.split import LabelSplit
from dist_la.optim.optimizer import OptimizerState, build_optimizer
from dist_la.runtime.world import World
from dist_la.storage.checkpointer import Draft, Stateful, Weights
from dist_la.storage.checkpoints import Checkpoint


@dataclass
class State:
    encoder: Encoder
    optimizer: torch.optim.Optimizer
    settings: TrainSettings
    world: World
    cursor: Cursor
    log_partition: Tensor  # [] NCE's log Z in float64, or NaN before its first step
    split: LabelSplit | None = None  # if the run learns from labels
    labels: Tensor | None = None  # [H, this rank's rows] of the current epoch's clustering
    collapse: CollapseWatch = field(default_factory=CollapseWatch)

    @property
    def step(self) -> int:
        return self.cursor.step

    @cached_property
    def bank(self) -> MemoryBank:
        """Random at first. It is drawn when first used, so a run that resumes never holds two."""
        size, settings = len(self.split.trained if self.split else self.cursor.index), self.settings
        return MemoryBank.random(size, settings.model.dim, self.world, settings.seed, settings.la.search)

    @cached_property
    def classes(self) -> Tensor | None:
        """[rows of the whole bank] each one's class, or a negative number, if the run learns from labels."""
        return torch.tensor(self.split.labels[self.split.trained], device=self.world.device) if self.split else None

    def rows_of(self, ids: Tensor) -> np.ndarray:
        """The bank's rows for these ids."""
        return np.searchsorted(self.split.trained, np.asarray(ids)) if self.split else np.asarray(ids)

    @classmethod
    def around(
        cls, encoder: Encoder, settings: TrainSettings, index: Index, world: World, split: LabelSplit | None = None
    ) -> "State":
        """At step 0."""
        cursor = Cursor(
            index, settings.batch_size, settings.seed, settings.data, world, split.trained if split else None
        )
        log_partition = torch.full((), math.nan, dtype=torch.float64, device=world.device)
        return cls(encoder, build_optimizer(encoder, settings.optimizer), settings, world, cursor, log_partition, split)

    def by_name(self) -> dict[str, Stateful]:
        """For the checkpointer. The model's file is also an export."""
        model = Weights(self.encoder, lambda: {**self.encoder.describe(), "step": self.step})
        optimizer = OptimizerState(self.optimizer)
        return {"model": model, "optimizer": optimizer, "cursor": self.cursor, "collapse": self.collapse, "bank": self}

    def save(self, name: str, draft: Draft) -> None:
        draft.parts |= bank_parts(self.bank, self.labels)
        draft.facts["log_partition"] = None if self.log_partition.isnan() else float(self.log_partition)

    def restore(self, name: str, checkpoint: Checkpoint) -> None:
        self.bank, self.labels = load_bank(checkpoint.path, self.world, self.settings.la.search)
        if (log_partition := checkpoint.facts["log_partition"]) is not None:
            self.log_partition.fill_(log_partition)
