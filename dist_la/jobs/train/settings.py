"""The settings of `train`. The defaults are the paper's, for ResNet-50 on ImageNet."""

import shlex
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from dist_la.config import JobSettings, Location, Settings, flatten, merge
from dist_la.data.cursor import StreamSettings
from dist_la.data.locations import Source, for_storage, redact_line
from dist_la.data.views import AugmentSettings, ImageSettings
from dist_la.errors import UsageError
from dist_la.jobs.train.follow_up import EvaluateSettings
from dist_la.jobs.train.method import (
    AggregationSettings,
    BankSettings,
    ClusteringSettings,
    InstanceSettings,
    MonitorSettings,
    SavingSettings,
    SecondViewSettings,
)
from dist_la.models.build import ModelSettings
from dist_la.optim.optimizer import LayerwiseOptimizerSettings, ScheduleSettings
from dist_la.runtime.world import World

MIN_IMAGES_PER_RANK = 8


class DataSettings(StreamSettings):
    train: Source
    """The images to learn from. Their labels, if any, only serve the kNN accuracy."""
    val: Source | None = None
    """Labelled images to measure kNN accuracy on."""
    gallery: Source | None = None
    """Labelled images that vote in kNN and train the probes, where `train` has no labels."""


class AdapterSettings(Settings):
    """How the adapter of `model.features=adapted` is trained on stored features. Its loss is the run's."""

    epochs: NonNegativeInt = 6
    """Passes over the stored features that train the adapter. With 0 it only whitens them."""
    images: PositiveInt = 20_000
    """The most images whose features are stored to train the adapter."""
    crops: int = Field(1, ge=0, le=16)
    """How many random crops of each image are stored beside its centre. Each costs one pass through the backbone."""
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
    max_steps: NonNegativeInt | None = None
    """Stop after this step, without changing the schedule."""
    batch_size: PositiveInt = 128
    """Images in each step, over all ranks."""
    sync_batchnorm: bool = False
    """Take BatchNorm statistics over all ranks. GPUs only."""
    compile: bool = False
    """Run the network and the loss through torch.compile, which needs a C++ compiler."""
    freeze_batchnorm: bool = False
    """Keep the backbone's BatchNorm statistics as `init_from` has them."""
    init_from: str | None = None
    """An encoder whose weights a new run starts from. The bank then starts from its embeddings."""
    tuned_share: float = Field(1.0, gt=0, le=1)
    """The share of the backbone's layers that is trained, counted from its output. The others stay as they are."""
    keep_best: bool = False
    """Measure `init_from` and the trained encoder without labels, and let the run stand for no worse an encoder than
    it started from."""
    derive: Literal["auto", "adapt"] | None = None
    """Choose the settings that are not given from the images and the hardware: `auto` to train from scratch, and
    `adapt` to fit a pretrained encoder to the images."""
    data: DataSettings
    image: ImageSettings
    augment: AugmentSettings
    model: ModelSettings
    adapter: AdapterSettings
    bank: BankSettings
    ir: InstanceSettings
    la: AggregationSettings
    clustering: ClusteringSettings
    second_view: SecondViewSettings
    optimizer: LayerwiseOptimizerSettings
    schedule: ScheduleSettings
    checkpoint: SavingSettings
    monitor: MonitorSettings
    evaluate: EvaluateSettings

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
        """As the run folder keeps them."""
        tree = self.model_dump(mode="json")
        for name in ("train", "val", "gallery"):
            tree["data"][name] = tree["data"][name] and for_storage(tree["data"][name])
        tree["evaluate"]["jobs"] = [redact_line(shlex.split(job)) for job in self.evaluate.jobs]
        return tree


def check_fit(settings: TrainSettings, num_images: int, world: World) -> None:
    """Refuse settings that cannot work on this data or these ranks, with values that would."""
    problems, batch_size = [], settings.batch_size
    if settings.method == "la" and max(settings.clustering.cluster_counts(num_images)) > num_images:
        problems.append(
            f"clustering.num_clusters={settings.clustering.num_clusters} is more than the {num_images} images; "
            f"try clustering.num_clusters={max(1, num_images // 40)} "
            f"la.k={max(2, min(settings.la.k, num_images // 10))}"
        )
    if settings.method == "la" and 0 < settings.epochs <= settings.ir_epochs:
        problems.append(
            f"ir_epochs={settings.ir_epochs} leaves none of epochs={settings.epochs} to Local Aggregation; "
            f"try ir_epochs={settings.epochs * 2 // 3}, or method=ir"
        )
    if batch_size > num_images:
        problems.append(f"batch_size={batch_size} is more than the {num_images} images; try batch_size={num_images}")
    synchronised = settings.sync_batchnorm and world.size > 1
    if synchronised and world.device.type != "cuda":
        problems.append("sync_batchnorm needs GPUs; set sync_batchnorm=false")
    if batch_size // world.size < (1 if synchronised else MIN_IMAGES_PER_RANK):
        enough = 32 * world.size
        rate = settings.optimizer.lr * enough / batch_size
        larger = f"batch_size={enough} optimizer.lr={rate:g} schedule.ramp_epochs=5, " * (enough <= num_images)
        problems.append(
            f"batch_size={batch_size} leaves {batch_size // world.size} images per rank, and BatchNorm needs "
            f"{MIN_IMAGES_PER_RANK}; try {larger}fewer ranks, or on GPUs sync_batchnorm=true"
        )
    needing_a_start = {
        "freeze_batchnorm": settings.freeze_batchnorm,
        "keep_best": settings.keep_best,
        "tuned_share": settings.tuned_share < 1,
        "model.head=adapter": settings.model.head == "adapter",
    }
    if not settings.init_from and (names := [name for name, used in needing_a_start.items() if used]):
        problems.append(f"{' and '.join(names)}: only for a run that starts from an encoder; add init_from=...")
    if settings.model.head == "none":
        problems.append("training needs a head, such as model.head=linear")
    if problems:
        raise UsageError("\n  ".join(["these settings do not fit:", *problems]))
