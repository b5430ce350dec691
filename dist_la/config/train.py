"""The settings of `train`. The defaults are the paper's, for ResNet-50 on ImageNet."""

import shlex
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from dist_la.config import Compile, JobSettings, Location, MaxSteps, Settings, flatten, merge
from dist_la.config.catalogue import EVALUATIONS
from dist_la.config.data import StreamSettings
from dist_la.config.images import AugmentSettings, ImageSettings
from dist_la.config.locations import Source, for_storage, redact_line
from dist_la.config.method import (
    AggregationSettings,
    BankSettings,
    ClusteringSettings,
    InstanceSettings,
    LabelSettings,
    MonitorSettings,
    SavingSettings,
    SecondViewSettings,
)
from dist_la.config.model import ModelSettings
from dist_la.config.optimizer import LayerwiseOptimizerSettings, ScheduleSettings


def _split_jobs(given: Any) -> Any:
    """A comma separates two jobs, unless it lies in a job's own list, as in `linear layers=conv1,pooled`."""
    pieces = given.removeprefix("[").removesuffix("]").split(",") if isinstance(given, str) else given
    if not isinstance(pieces, list | tuple):
        return given
    jobs: list[str] = []
    for piece in filter(None, (str(piece).strip() for piece in pieces)):
        key, has_value, _ = jobs[-1].split()[-1].partition("=") if jobs else ("", "", "")
        # `ncm` is an evaluation, and also one of that evaluation's methods.
        is_method = isinstance(given, str) and key == "methods"
        if jobs and (piece.split()[0] not in EVALUATIONS or (is_method and piece.split()[0] == "ncm")) and has_value:
            jobs[-1] += f",{piece}"
        else:
            jobs.append(piece)
    return [shlex.join(shlex.split(job)) for job in jobs]


class ChainedEvaluations(Settings):
    jobs: Annotated[tuple[str, ...], BeforeValidator(_split_jobs)] = ("knn", "linear", "ncm")
    """The evaluations that `submit` runs after training, each with any settings, such as `linear recipe=paper`."""
    every_epochs: PositiveInt | None = None
    """Keep the checkpoint of every n-th epoch for good. Under `submit`, the evaluations run on those too."""

    def is_due(self, step: int, steps_per_epoch: int) -> bool:
        return bool(self.every_epochs and step and step % (self.every_epochs * steps_per_epoch) == 0)


class TrainingData(StreamSettings):
    train: Source
    """The images to learn from. Without `labels.enabled`, their labels only serve the kNN accuracy."""
    val: Source | None = None
    """Labelled images to measure kNN accuracy on."""
    gallery: Source | None = None
    """Labelled images that vote in kNN and train the probes, where `train` has no labels."""


class AdapterSettings(Settings):
    """How the adapter of `model.features=adapted` is trained on stored features. Its loss is the run's."""

    epochs: NonNegativeInt = 6
    """Passes over the stored features that train the adapter. With 0 it only whitens them."""
    images: PositiveInt = 20_000
    """The most images whose features train the adapter."""
    crops: int = Field(0, ge=0, le=16)
    """How many random crops of each image also train the adapter. Each costs one more pass through the backbone."""
    lr: PositiveFloat = 0.003
    """The adapter's peak learning rate, under AdamW."""


class TrainSettings(JobSettings):
    out: Location
    """The run folder."""
    method: Literal["la", "ir"] = "la"
    """`la` is Local Aggregation, and `ir` the baseline that only learns to tell each image from the others."""
    epochs: NonNegativeInt = 200
    """Passes over the images, in all. Raise it to continue a finished run. With 0, `adapt` trains only its adapter."""
    ir_epochs: NonNegativeInt = 10
    """Epochs of warm-up at the start, without Local Aggregation."""
    max_steps: MaxSteps = None
    batch_size: PositiveInt = 128
    """Images in each step, over all ranks."""
    micro_batches: PositiveInt = 1
    """Accumulate the gradient over this many parts of a rank's images, which divides the activations' memory by as
    much. The loss still sees the whole batch, so all parts but one pass forward twice. BatchNorm sees one part."""
    recompute: bool = False
    """Activation checkpointing: compute the backbone's activations again in the backward pass, to save memory."""
    own_views: bool = False
    """Whether a function of yours makes the training views. `views=` of Python's `dist_la.train` sets this."""
    sync_batchnorm: bool = False
    """Take BatchNorm statistics over all ranks. GPUs only."""
    compile: Compile = False
    freeze_batchnorm: bool = False
    """Keep the backbone's BatchNorm statistics as `init_from` has them."""
    init_from: str | None = None
    """An encoder whose weights a new run starts from. The bank then starts from its embeddings."""
    tuned_share: float = Field(1.0, gt=0, le=1)
    """The share of the backbone's layers that is trained, counted from its output. The others stay as they are."""
    keep_best: bool = False
    """Compare the trained encoder with `init_from`. The run and its export give the earlier one if training did
    harm, or under `labels.enabled` unless held-out labels show a gain."""
    baseline: str | None = None
    """The encoder that `tune` has to beat, and gives otherwise, if that is not `init_from`."""
    derive: Literal["auto", "adapt", "tune"] | None = None
    """Choose the settings that are not given from the images and the hardware: `auto` to train from scratch,
    `adapt` to fit a pretrained encoder to the images, and `tune` to teach one their labels."""
    data: TrainingData
    image: ImageSettings
    augment: AugmentSettings
    model: ModelSettings
    adapter: AdapterSettings
    bank: BankSettings
    ir: InstanceSettings
    la: AggregationSettings
    clustering: ClusteringSettings
    second_view: SecondViewSettings
    labels: LabelSettings
    optimizer: LayerwiseOptimizerSettings
    schedule: ScheduleSettings
    checkpoint: SavingSettings
    monitor: MonitorSettings
    evaluate: ChainedEvaluations

    @classmethod
    def overlay(cls, recipe: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
        """A number of clusters that the user gives takes the place of the recipe's cluster sizes."""
        replaced = "clustering.num_clusters" in flatten(changes) and flatten(recipe).get("clustering.sizes")
        return merge(recipe, {"clustering": {"sizes": []}} if replaced else {}, changes)

    def last_step(self, steps_per_epoch: int) -> int:
        planned = self.epochs * steps_per_epoch
        return planned if self.max_steps is None else min(planned, self.max_steps)

    @property
    def num_views(self) -> int:
        return self.second_view.views if self.second_view.enabled else 1

    def aggregates_in(self, epoch: int) -> bool:
        return self.method == "la" and epoch >= self.ir_epochs

    def stored(self) -> dict[str, Any]:
        """The settings as a run folder keeps them, without the secrets in their sources."""
        tree = self.model_dump(mode="json")
        for name in ("train", "val", "gallery"):
            tree["data"][name] = tree["data"][name] and for_storage(tree["data"][name])
        tree["evaluate"]["jobs"] = [redact_line(shlex.split(job)) for job in self.evaluate.jobs]
        return tree
