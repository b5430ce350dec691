"""The settings of the `classifier` commands and their estimators."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, PositiveInt

from dist_la.config import JobSettings, Location, Settings, Share
from dist_la.config.data import SourceSettings
from dist_la.config.images import EncoderJobSettings

Method = Literal["ncm", "ncmml", "ncmc", "lmnn"]


class EstimatorSettings(Settings):
    n_components: PositiveInt | None = None
    """The greatest rank of the learned metric. By default the features' width, or 128 for LMNN."""
    freeze_metric: bool = False
    """Leave the metric of NCMML and NCMC as the first fit made it when classes are added, as the paper does."""
    shrink_means: bool = True
    """Draw the mean of a small class towards the other means, in NCMML and NCMC. Without this it seldom wins."""
    tilt: bool = True
    """Let NCMML learn a linear correction of each class's score, which gains up to a point of accuracy."""
    objective: Literal["full", "small-batch"] = "full"
    """What NCMML and NCMC train on. `small-batch` is quicker with thousands of classes."""
    n_centroids: PositiveInt = 3
    """The most centroids that NCMC keeps for a class."""
    metric: Literal["trained", "reused"] = "trained"
    """Whether NCMC trains its metric with the centroids, or reuses the one that NCMML learns with the means."""
    targets: Literal["fixed", "class", "dynamic"] = "dynamic"
    """The examples that LMNN pulls each one towards: its class's nearest at the start, any, or the nearest by now."""


MIN_PROBABILITY = 0.7


def _not_one(folds: int) -> int:
    if folds == 1:
        raise ValueError("one fold leaves nothing to learn from. Use 2 or more, or 0 to skip the cross-validation")
    return folds


Folds = Annotated[int, Field(ge=0), AfterValidator(_not_one)]


class FitSettings(EncoderJobSettings):
    out: Location
    """The classifier's folder, which gets its own copy of the encoder."""
    method: Method = "ncmml"
    """How to classify: ncmml (class means in a learned metric), ncm (plain class means), ncmc (several centroids
    a class) or lmnn (a vote of the nearest examples)."""
    layer: str | None = None
    """Use only this layer's features: pooled, backbone, embedding, or a feature map (conv1, ...), which is averaged.
    By default the pooled features together with the trained embedding, or the layer that `embed` stored."""
    folds: Folds = 5
    """How many parts the cross-validation tests in turn. 0 skips it."""
    data: SourceSettings
    estimator: EstimatorSettings


class UseSettings(JobSettings):
    folder: Location
    """The folder that `classifier fit` wrote."""
    batch_size: PositiveInt | None = None
    """Images in one pass through the network; by default what suits the device and the image size."""
    data: SourceSettings


class AddSettings(UseSettings):
    label: str | None = Field(None, pattern=r"\S")
    """The class of all these images. By default each has its own label, and those without one are passed over."""
    refit: bool | None = None
    """Learn the metric again from all examples, or only update it, which is far quicker. By default it is learned
    again up to 5,000 examples, and when a tenth of them are new to it."""
    folds: Folds = 5
    """How many parts the cross-validation tests in turn. 0 skips it."""


class RemoveSettings(Settings):
    folder: Location
    """The folder that `classifier fit` wrote."""
    classes: str | tuple[str, ...] = Field(min_length=1)
    """The name of the class to forget, or several with commas between."""


class TestSettings(UseSettings):
    min_probability: Share = MIN_PROBABILITY
    """An image counts as doubtful if its likeliest class has a lower probability than this."""


class PredictSettings(UseSettings):
    out: Location | None = None
    """The CSV file to write. Without it, each image's likeliest class is printed."""
    top: PositiveInt = 3
    """How many classes to list for each image."""
    min_probability: Share = MIN_PROBABILITY
    """An image is marked `unsure` if its likeliest class has a lower probability than this."""
