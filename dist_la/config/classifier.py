"""The settings of the `classifier` commands and their estimators."""

import re
import unicodedata
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, PositiveInt, model_validator

from dist_la.config import Location, Settings, Share
from dist_la.config.data import SourceSettings
from dist_la.config.images import EncoderJobSettings, ExtractionSettings

Method = Literal["ncm", "ncmml", "ncmc", "lmnn"]


class EstimatorSettings(Settings):
    n_components: PositiveInt | None = None
    """The greatest rank of the learned metric. By default the features' width, or 128 for LMNN."""
    freeze_metric: bool = False
    """Leave the metric of NCMML and NCMC as the first fit made it when classes are added, as the paper does."""
    shrink_means: bool = True
    """In NCMML and NCMC, draw a small class's mean towards the others. Otherwise it is seldom predicted."""
    tilt: bool = True
    """Let NCMML learn a linear correction of each class's score, which gains up to a point of accuracy."""
    objective: Literal["full", "small-batch"] = "full"
    """What NCMML and NCMC train on. `small-batch` is quicker with thousands of classes."""
    n_centroids: PositiveInt = 3
    """The most centroids that NCMC keeps for a class."""
    metric: Literal["trained", "reused"] = "trained"
    """Whether NCMC trains its metric with the centroids, or reuses the one that NCMML learns with the means."""
    targets: Literal["fixed", "class", "dynamic"] = "dynamic"
    """LMNN pulls each example towards others of its class: those nearest at the start, any, or those nearest now."""


MIN_PROBABILITY = 0.7


def _not_one(folds: int) -> int:
    if folds == 1:
        raise ValueError("one fold leaves nothing to learn from. Use 2 or more, or 0 to skip the cross-validation")
    return folds


_FOLDS = "How many parts the cross-validation tests in turn. 0 skips it."
Folds = Annotated[int, Field(ge=0, description=_FOLDS), AfterValidator(_not_one)]
ClassifierFolder = Annotated[Location, Field(description="The folder that `classifier fit` wrote.")]


class FitSettings(EncoderJobSettings):
    sees_whole_images = True
    out: Location
    """The classifier's folder, which gets its own copy of the encoder."""
    method: Method = "ncmml"
    """How to classify: ncmml (class means in a learned metric), ncm (plain class means), ncmc (several centroids
    a class) or lmnn (a vote of the nearest examples)."""
    layer: str | None = None
    """Use only this layer's features: pooled, backbone, embedding, or a feature map (conv1, ...), which is averaged.
    By default the pooled features together with the trained embedding, or the layer that `embed` stored."""
    folds: Folds = 5
    data: SourceSettings
    estimator: EstimatorSettings


class UseSettings(ExtractionSettings):
    folder: ClassifierFolder
    data: SourceSettings


class AddSettings(UseSettings):
    label: str | None = Field(None, pattern=r"\S")
    """The class of all these images. By default each has its own label, and those without one are passed over."""
    refit: bool | None = None
    """Learn the metric again from all examples, or only update it, which is far quicker. By default it is learned
    again up to 5,000 examples, and beyond that once a tenth of them are new since it was last learned."""
    folds: Folds = 5


class RemoveSettings(Settings):
    folder: ClassifierFolder
    classes: str | tuple[str, ...] = Field(min_length=1)
    """The name of the class to forget, or several with commas between."""


class TestSettings(UseSettings):
    min_probability: Share = MIN_PROBABILITY
    """An image is marked `unsure` if its likeliest class has a lower probability than this."""


class ClassifierEvalSettings(TestSettings):
    out: Location | None = None
    """The CSV file that lists every wrong image; by default mistakes.csv in the classifier's folder."""


def _parse_recalls(given: str | dict[str, float]) -> dict[str, float]:
    if isinstance(given, str):
        one = r"(.+?):\s*(\d*\.?\d+)\s*(?:,|$)"  # a class's own name may have commas and colons in it
        if given != "none" and (len(given) > 2000 or re.sub(one, "", given)):
            raise ValueError("write a class and its recall as faulty:0.9, and several with commas between")
        given = {label: float(recall) for label, recall in re.findall(one, given)}
    if not all(0 < recall < 1 for recall in given.values()):
        raise ValueError("a recall lies between 0 and 1, such as 0.9. No sample can promise all of a class")
    return {unicodedata.normalize("NFC", label.strip()): recall for label, recall in given.items()}


class CalibrateSettings(UseSettings):
    recall: Annotated[str | dict[str, float], AfterValidator(_parse_recalls)] | None = None
    """The share of a class that must be predicted so or doubted, as faulty:0.9, or several with commas between.
    By default the classifier's earlier promises are renewed, and `none` withdraws them."""
    confidence: float = Field(0.95, ge=0.5, lt=1)
    """How likely it must be that a promised recall is kept, given that the sample is only one of many possible."""

    @model_validator(mode="after")
    def _confidence_has_a_promise(self) -> Self:
        if "confidence" in self.model_fields_set and not self.recall:
            raise ValueError("confidence belongs to a promise, so give it beside recall=CLASS:SHARE")
        return self

    @property
    def recalls(self) -> dict[str, float]:
        return _parse_recalls(self.recall or {})


class PredictSettings(TestSettings):
    out: Location | None = None
    """The CSV file to write. Without it, each image's likeliest class is printed."""
    top: PositiveInt = 3
    """How many classes to list for each image."""
