"""`dist-la eval knn`."""

from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt, model_validator

from dist_la.bank.storage import load_bank
from dist_la.config import Many
from dist_la.encoders import knn
from dist_la.encoders.encoder import EMBEDDING
from dist_la.errors import UsageError
from dist_la.jobs.evaluate.labelled import LabelledSettings, Task
from dist_la.jobs.evaluate.results import result_folder
from dist_la.runtime.context import Context
from dist_la.runtime.world import World
from dist_la.storage import files
from dist_la.storage.checkpoints import STATE, require_sound


class KnnSettings(LabelledSettings):
    k: Many[PositiveInt] = Field((knn.DEFAULT_K,), min_length=1)
    """How many neighbours vote. Several values share one search, and the first gives `top1`."""
    temperature: float = Field(knn.DEFAULT_TEMPERATURE, ge=0.003)
    """A vote weighs exp(cosine / temperature)."""
    layer: str = "pooled"
    """pooled, embedding, or a feature map (conv1, ...), which is averaged."""
    gallery: Literal["images", "bank"] = "images"
    """Embed the training images now, or take the checkpoint's bank, which needs layer=embedding."""

    @model_validator(mode="after")
    def _bank_holds_embeddings(self) -> Self:
        if self.gallery == "bank" and self.layer != EMBEDDING:
            raise ValueError("gallery=bank needs layer=embedding; recipe=paper sets both")
        return self


def check(settings: KnnSettings, context: Context) -> Task:
    return Task.open(settings, [settings.layer], context.world)


def run(settings: KnnSettings, context: Context) -> dict[str, Any]:
    task, world = check(settings, context), context.world
    bank = _saved_bank(task, world) if settings.gallery == "bank" else None
    with result_folder("knn", settings, task.subject, world) as folder:
        if earlier := folder.earlier_result():
            return earlier
        gallery = bank or task.train_points([settings.layer])[settings.layer]
        F.normalize(gallery.vectors, out=gallery.vectors)
        queries = task.val_points([settings.layer])[settings.layer]
        same_set = task.train.fingerprint == task.val.fingerprint
        scores = knn.accuracy(gallery, queries, task.num_classes, world, settings.k, settings.temperature, same_set)
        by_k = {str(k): figures for k, figures in scores.items()}
        used = world.reduce(torch.tensor([len(gallery.ids), len(queries.ids)], device=world.device)).tolist()
        counts = {"gallery_size": used[0], "queries": used[1], "leave_one_out": same_set}
        return folder.write(scores[settings.k[0]], {"by_k": by_k, **counts})


def _saved_bank(task: Task, world: World) -> knn.Points:
    if not (checkpoint := task.subject.origin.checkpoint):
        raise UsageError("gallery=bank needs a run folder or a checkpoint; an export holds no bank")
    if files.read_json(checkpoint / STATE).get("fingerprint") != task.train.fingerprint:
        raise UsageError(f"the bank does not hold the images of {task.train.source}. Use gallery=images")
    require_sound(checkpoint, "bank", world)
    return knn.Points.of_bank(load_bank(checkpoint, world)[0], task.train.labels)
