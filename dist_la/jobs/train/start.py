"""The encoder and the bank with which a new run begins."""

import torch
from torch import nn

from dist_la.bank.memory import MemoryBank
from dist_la.data.index import Index
from dist_la.encoders.encoder import EMBEDDING, Encoder
from dist_la.encoders.extractor import Extractor
from dist_la.encoders.loading import load_encoder
from dist_la.jobs.train.calibration import fit_whitening, start_head, start_stem
from dist_la.jobs.train.settings import TrainSettings
from dist_la.runtime.hardware import precision_of_training
from dist_la.runtime.world import World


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


def start(encoder: Encoder, bank: MemoryBank, settings: TrainSettings, index: Index) -> None:
    """Set what a new run takes from `init_from` or from its images. Every rank calls this."""
    world = bank.world
    extractor = Extractor(encoder, world, settings.data, precision_of_training(world.device, settings.precision))
    if settings.init_from:
        if not encoder.take_weights(load_encoder(settings.init_from), settings.init_from):
            start_head(extractor, index)
        for ids, vectors in extractor.batches(index, [EMBEDDING]):
            bank.update(ids, vectors[EMBEDDING], mix=1)
    else:
        start_stem(extractor, index)
    fit_whitening(extractor, index)
