"""Everything that a run needs in order to continue."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dist_la.bank.memory import MemoryBank
from dist_la.bank.storage import bank_parts, load_bank
from dist_la.data.cursor import Cursor
from dist_la.data.index import Index
from dist_la.encoders.encoder import EMBEDDING, Encoder, load_encoder
from dist_la.encoders.extractor import Extractor
from dist_la.errors import UsageError
from dist_la.jobs.train.calibration import fit_whitening, start_head, start_stem
from dist_la.jobs.train.settings import TrainSettings
from dist_la.optim.optimizer import build_optimizer, optimizer_tensors, restore_optimizer
from dist_la.runtime.hardware import precision_of_training
from dist_la.runtime.world import World
from dist_la.storage import files
from dist_la.storage.checkpoints import STATE, Part
from dist_la.storage.run_folder import MODEL

_OPTIMIZER = "optimizer.safetensors"


@dataclass
class State:
    encoder: Encoder
    optimizer: torch.optim.Optimizer
    bank: MemoryBank
    cursor: Cursor
    labels: Tensor | None = None  # [H, this rank's rows] of the current epoch's clustering
    log_partition: float | None = None  # NCE's log Z, fixed by the first batch

    @property
    def step(self) -> int:
        return self.cursor.step

    @classmethod
    def start(cls, settings: TrainSettings, index: Index, world: World) -> "State":
        encoder = build_encoder(settings, world)
        bank = MemoryBank.random(len(index), settings.model.dim, world, settings.seed)
        extractor = Extractor(encoder, world, settings.data, precision_of_training(world.device, settings.precision))
        if settings.init_from:
            if not encoder.take_weights(load_encoder(settings.init_from), settings.init_from):
                start_head(extractor, index)
            for ids, vectors in extractor.batches(index, [EMBEDDING]):
                bank.update(ids, vectors[EMBEDDING], mix=1)
        else:
            start_stem(extractor, index)
        fit_whitening(extractor, index)
        return cls(encoder, build_optimizer(encoder, settings.optimizer), bank, _build_cursor(settings, index, world))

    @classmethod
    def restore(cls, checkpoint: Path, settings: TrainSettings, index: Index, world: World) -> "State":
        encoder = build_encoder(settings, world)
        encoder.load_state_dict(files.read_tensors(checkpoint / MODEL)[0])
        optimizer = build_optimizer(encoder, settings.optimizer)
        restore_optimizer(optimizer, files.read_tensors(checkpoint / _OPTIMIZER)[0])
        bank, labels = load_bank(checkpoint, world)
        saved = files.read_json(checkpoint / STATE)
        cursor = _build_cursor(settings, index, world)
        cursor.restore(saved)
        return cls(encoder, optimizer, bank, cursor, labels, saved["log_partition"])

    def as_parts(self) -> tuple[dict[str, Part], dict[str, Any]]:
        """This rank's files of a checkpoint, and the rest of the state. Every rank calls this."""
        world = self.bank.world
        self.encoder.step = self.step
        parts = bank_parts(self.bank, self.labels)
        if world.is_main:
            parts |= {MODEL: self.encoder.as_part(), _OPTIMIZER: (optimizer_tensors(self.optimizer), {})}
        tensors = [tensor for tensors, _ in parts.values() for tensor in tensors.values()]
        if world.any(not all(tensor.isfinite().all() for tensor in tensors)):
            raise UsageError(f"training has diverged by step {self.step}, which is not saved. Lower optimizer.lr")
        return parts, {**self.cursor.saved(), "log_partition": self.log_partition}


def _build_cursor(settings: TrainSettings, index: Index, world: World) -> Cursor:
    return Cursor(index, settings.batch_size, settings.seed, settings.data, world)


def build_encoder(settings: TrainSettings, world: World) -> Encoder:
    torch.manual_seed(settings.seed)
    encoder = Encoder(settings.model, settings.image)
    if settings.sync_batchnorm and world.size > 1:
        encoder.backbone.synchronise_batchnorm()
        nn.SyncBatchNorm.convert_sync_batchnorm(encoder.head)
    encoder.place(world.device)
    for size in {settings.image.size, settings.augment.size or settings.image.size}:
        encoder.check_size(size)
    return encoder
