"""The sections of `train`'s settings that shape a step and an epoch. The defaults are the paper's."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from dist_la.bank.clustering import Backend
from dist_la.config import Settings, Share
from dist_la.losses.aggregation import MIN_TEMPERATURE
from dist_la.storage.checkpoints import CheckpointSettings

Temperature = Annotated[float, Field(ge=MIN_TEMPERATURE)]


class BankSettings(Settings):
    mix: Share = 0.5
    """How far a row moves towards its new embedding: the paper's t."""


class InstanceSettings(Settings):
    loss: Literal["nce", "infonce"] = "nce"
    """Of instance recognition against the bank."""
    negatives: PositiveInt = 4096
    """Rows drawn uniformly in each step."""
    temperature: Temperature = 0.07
    """τ."""


class AggregationSettings(Settings):
    k: PositiveInt = 4096
    """Background neighbours."""
    temperature: Temperature = 0.07
    """τ."""
    weight: PositiveFloat = 1.0
    """Of the LA loss; it matters beside a second view's term."""


class ClusteringSettings(Settings):
    num_clusters: PositiveInt = 30_000
    """m."""
    repeats: PositiveInt = 10
    """H."""
    iterations: PositiveInt = 20
    """Of k-means. `sharded` stops sooner when it has converged."""
    backend: Backend = "faiss"
    """`faiss` gathers the rows, and `sharded` leaves them on their ranks."""
    warm_start: bool = False
    """Start from the previous epoch's clusters instead of random rows. Each repeat starts afresh every fourth epoch."""


class SecondViewSettings(Settings):
    enabled: bool = False
    """Contrast several views of each image. This replaces instance recognition, and stays beside the LA loss."""
    views: int = Field(2, ge=2, le=64)
    """How many, with the first. The bank's row moves towards their mean."""
    temperature: Temperature = 0.2
    """τ."""


class SavingSettings(CheckpointSettings):
    background: bool | None = None
    """Write checkpoints while training goes on. By default on GPUs."""


class MonitorSettings(Settings):
    every_epochs: PositiveInt = 1
    """How often kNN accuracy, the agreement between views and the effective rank are measured."""
    images: NonNegativeInt = 10_000
    """The most queries, and gallery images to embed, for kNN. 0 turns all three off."""
    log_steps: PositiveInt = 20
    """The loss is logged this often, and at least every five seconds."""
