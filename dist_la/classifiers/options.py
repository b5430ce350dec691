"""The estimators' settings, checked. They say which parts a model has, and when it is fitted again."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from dist_la.config import Settings

Targets = Literal["fixed", "class", "dynamic"]

MAX_ALWAYS_REFITTED, MAX_SHARE_CHANGED = 5000, 0.1


def _with_text_keys(shares: Any) -> dict[str, Any]:
    return {str(label): share for label, share in dict(shares).items()}


class EstimatorOptions(Settings):
    """What `estimators` describes, for all four at once. A setting that an estimator lacks leaves its part out."""

    device: Any
    random_state: Any
    shares: Annotated[dict[str, PositiveFloat], BeforeValidator(_with_text_keys)] | None
    learning_rate: PositiveFloat = 0  # without one, the metric stays Euclidean
    n_components: PositiveInt | None = None
    shrinkage: Annotated[float, Field(gt=0, le=1)] | None = None
    batch_size: PositiveInt = 0
    max_steps: NonNegativeInt = 0
    validation_fraction: float = Field(0, ge=0, le=0.5)
    patience: PositiveInt = 0
    objective: Literal["full", "small-batch"] = "full"
    noise: NonNegativeFloat = 0
    freeze_metric: bool = True
    shrink_means: bool = False
    tilt: bool = False
    n_centroids: PositiveInt = 0  # with some, they stand for a class in the place of its mean
    metric: Literal["trained", "reused"] = "reused"
    n_neighbors: PositiveInt = 0  # with some, the nearest examples vote
    targets: Targets = "dynamic"
    n_targets: PositiveInt = 0

    @model_validator(mode="after")
    def _centroids_need_the_full_objective(self) -> Self:
        if self.metric == "trained" and self.objective != "full":
            raise ValueError("objective='small-batch' needs metric='reused'")
        return self


def refit_is_due(num_examples: int, num_changed: int, freeze_metric: bool) -> bool:
    """Whether whoever holds all the examples should fit afresh, where an update would be quicker and less accurate.

    That is so while a fit takes only seconds, and when a tenth of the examples have changed since the last one.
    """
    is_quick, is_overdue = num_examples <= MAX_ALWAYS_REFITTED, num_changed > MAX_SHARE_CHANGED * num_examples
    return (is_quick or is_overdue) and not freeze_metric
