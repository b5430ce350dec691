"""`dist-la eval knn`: a weighted vote among the nearest labelled images."""

from typing import Any, Literal, Self

import torch.nn.functional as F
from pydantic import Field, PositiveInt, model_validator

from dist_la.bank.storage import load_bank
from dist_la.config import Many
from dist_la.encoders import knn
from dist_la.encoders.encoder import EMBEDDING
from dist_la.errors import UsageError
from dist_la.jobs.evaluate.labelled import LayerSettings, Task
from dist_la.jobs.evaluate.results import Findings
from dist_la.runtime.context import Context
from dist_la.storage.checkpoints import require_sound


class KnnSettings(LayerSettings):
    k: Many[PositiveInt] = Field((knn.DEFAULT_K,), min_length=1)
    """How many neighbours vote. Several values share one search, and the first gives `top1`."""
    temperature: float = Field(knn.DEFAULT_TEMPERATURE, ge=0.003)
    """A neighbour's vote weighs exp(cosine / temperature)."""
    gallery: Literal["images", "bank"] = "images"
    """Who votes: `images` embeds the training images now, and `bank` takes the checkpoint's (with layer=embedding)."""

    @model_validator(mode="after")
    def _bank_holds_embeddings(self) -> Self:
        if self.gallery == "bank" and self.layer != EMBEDDING:
            raise ValueError("gallery=bank needs layer=embedding; recipe=paper sets both")
        return self


def check(settings: KnnSettings, context: Context) -> Task:
    return Task.open(settings, [settings.layer], context.world, bank=settings.gallery == "bank")


def run(settings: KnnSettings, context: Context) -> dict[str, Any]:
    task = check(settings, context)
    if settings.gallery == "bank" and not task.subject.origin.checkpoint:
        raise UsageError("gallery=bank needs a run folder or a checkpoint; an export holds no bank")
    return task.evaluate("knn", lambda scratch: _measure(task, settings))


def _measure(task: Task, settings: KnnSettings) -> Findings:
    world, checkpoint, images = task.world, task.subject.origin.checkpoint, task.copies.train
    if settings.gallery == "bank" and checkpoint:
        require_sound(checkpoint, "bank", world)
        gallery = knn.Points.of_bank(load_bank(checkpoint, world)[0], images.labels, images.contents).only(images.ids)
    else:
        gallery = task.train_points()[settings.layer]
        F.normalize(gallery.vectors, out=gallery.vectors)
    queries = task.val_points()[settings.layer]
    scores = knn.accuracy(gallery, queries, task.num_classes, world, settings.k, settings.temperature)
    return Findings.of_accuracies(
        scores[settings.k[0]],
        queries.count(world),
        by_k={str(k): figures for k, figures in scores.items()},
        gallery_size=gallery.count(world),
        leave_one_out=bool(len(task.copies.shared)),
    )
