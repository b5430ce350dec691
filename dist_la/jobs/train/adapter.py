"""Train an encoder's adapter on features that are extracted once. That takes seconds, as the backbone is not run."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from dist_la.bank.clustering import cluster
from dist_la.bank.memory import MemoryBank
from dist_la.config.optimizer import ScheduleSettings
from dist_la.config.train import TrainSettings
from dist_la.data.index import Index
from dist_la.data.stream.plan import cheap_sample
from dist_la.encoders.calibration import random_crops_for, run_network
from dist_la.encoders.extractor import Extractor
from dist_la.losses.aggregation import local_aggregation
from dist_la.losses.instance import InstanceScores
from dist_la.models.adapter import Adapter
from dist_la.optim.optimizer import set_rate
from dist_la.runtime.watchdog import enter_phase
from dist_la.runtime.world import World

_BATCH_SIZE, _FEWEST_BATCHES = 256, 8
_SEARCHED_ROWS = 10_000  # in each step; the rows of a larger sample take turns
_KMEANS_ITERATIONS = 5


def fit_adapter(extractor: Extractor, index: Index, settings: TrainSettings) -> tuple[Tensor, Tensor]:
    """Train the adapter on a sample of the images. Returns their ids [n] and the adapter's embeddings [n, D].

    Every rank calls this. They share the extraction, and then each trains on the whole sample.
    """
    adapter, world = extractor.network.adapter, extractor.world
    assert adapter
    ids, summaries = stored_views(extractor, index, settings)
    adapter.calibrate(summaries[0])
    for _ in train_adapter(adapter, torch.stack([adapter.whiten(view) for view in summaries]), settings):
        enter_phase("training the adapter")
    world.broadcast_from_main(adapter.state_dict().values())  # on GPUs, the ranks' copies drift apart
    with torch.no_grad():
        return ids, adapter.embed(adapter.whiten(summaries[0]))


def stored_views(extractor: Extractor, index: Index, settings: TrainSettings) -> tuple[Tensor, list[Tensor]]:
    """A sample's ids [n], and the summaries [n, C] of its images and of each crop of them. Every rank calls this."""
    encoder, wanted = extractor.network, settings.adapter
    extractor.world.broadcast_from_main(encoder.buffers())
    sample = cheap_sample(index, wanted.images)
    ids, (uncropped,) = run_network(extractor, encoder.summarise, index, encoder.view, sample)
    if not (wanted.crops and wanted.epochs):
        return ids, [uncropped]
    # As large as the usual view, and milder than training's, since a frozen backbone cannot learn to bear those.
    mild = settings.augment.model_copy(update={"size": None, "min_area": max(settings.augment.min_area, 0.4)})
    crops = random_crops_for(encoder, mild, wanted.crops)
    cropped_ids, cropped = run_network(extractor, encoder.summarise, index, crops, ids.cpu().numpy())
    places = torch.searchsorted(ids, cropped_ids)  # an image that has become unreadable keeps its usual view
    return ids, [uncropped, *(uncropped.index_copy(0, places, each) for each in cropped)]


def train_adapter(adapter: Adapter, whitened: Tensor, settings: TrainSettings) -> Iterator[float]:
    """Take the steps of `settings.adapter` on the stored views `whitened` [V, n, C], and yield each one's loss.

    The loss is the run's own, against a bank of these n images alone. This makes no collective call.
    """
    wanted, la, num_rows = settings.adapter, settings.la, whitened.shape[1]
    if num_rows < 2 * _FEWEST_BATCHES:
        return
    world = World(device=whitened.device)
    with torch.no_grad():
        bank = MemoryBank(adapter.embed(whitened[0]), num_rows, world)
    optimizer = torch.optim.AdamW(adapter.parameters(), weight_decay=0, fused=True)
    steps_per_epoch = max(_FEWEST_BATCHES, math.ceil(num_rows / _BATCH_SIZE))
    schedule = ScheduleSettings(kind="linear", ramp_epochs=10 / steps_per_epoch)
    counts = [min(count, num_rows) for count in settings.clustering.cluster_counts(num_rows)]
    torch.manual_seed(settings.seed)

    for epoch in range(wanted.epochs):
        if settings.method == "la":
            seed = hash((settings.seed, epoch))
            labels = cluster(bank, counts, settings.clustering.repeats, _KMEANS_ITERATIONS, seed, "sharded").labels
        batches = torch.randperm(num_rows).to(world.device).tensor_split(steps_per_epoch)
        for step, ids in enumerate(batches, epoch * steps_per_epoch):
            views = torch.randint(len(whitened), ids.shape).to(world.device)
            embeddings = adapter.embed(whitened[views, ids])
            queries = bank.gather(embeddings[None], ids)
            if settings.method == "la":
                subset = bank.subset(_SEARCHED_ROWS / num_rows, step)
                terms, _ = local_aggregation(
                    queries, bank, labels, la.k, la.temperature, la.loss, la.agreement_power, subset
                )
            else:
                negatives = torch.randint(num_rows, (settings.ir.negatives,)).to(world.device)
                terms = InstanceScores(queries, bank, negatives, settings.ir.temperature).info_nce()
            set_rate(optimizer, wanted.lr * schedule.factor_at(step, steps_per_epoch, wanted.epochs))
            optimizer.zero_grad()
            embeddings.backward(terms.gradients[0] / len(ids))
            optimizer.step()
            bank.absorb(ids, queries.vectors[0], queries.weights != 0, settings.bank.mix)
            yield float(terms.values.mean())
    optimizer.zero_grad()
