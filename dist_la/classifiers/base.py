"""What all four estimators share: running class means, a projection, and scikit-learn's methods."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from dist_la.classifiers import checks
from dist_la.classifiers.calibration import calibrate, num_scored_rows
from dist_la.classifiers.features import Features, sample_rows
from dist_la.classifiers.objectives import squared_distances
from dist_la.classifiers.readouts import Readout, mean_readout
from dist_la.errors import UsageError


class Examples(NamedTuple):
    """Features [N, D] with each row's position in `classes_` [N]."""

    x: Features
    codes: np.ndarray

    def select(self, rows: np.ndarray) -> "Examples":
        return Examples(self.x[rows], self.codes[rows])


class MeanClassifier(ClassNamePrefixFeaturesOutMixin, ClassifierMixin, TransformerMixin, BaseEstimator):
    """A classifier by distances after the projection `(x - center_) @ components_.T`.

    Fitted attributes, all NumPy, so that an estimator moves freely between devices:
        classes_ [C]: the labels, sorted.
        counts_ [C], means_ [C, D]: each class's examples so far, and their mean in the input space.
        center_ [D]: subtracted first, to keep float32 distances exact for features far from the origin.
        components_ [d, D]: W, scaled so that the probabilities are calibrated. For NCM, one number.
        radius_: the root mean square distance of an unseen example from its own class's mean.
    """

    device: str | torch.device
    random_state: Any
    classes_: np.ndarray
    counts_: np.ndarray
    means_: np.ndarray
    components_: np.ndarray

    _per_class: ClassVar[tuple[str, ...]] = ("counts_", "means_")

    def fit(self, X: Any, y: Any) -> Self:
        """Learn the metric and the means from features `X` [N, D] and labels `y` [N], forgetting any earlier fit."""
        # The caller may have switched autograd off to compute the features.
        with checks.all_or_nothing(self), torch.inference_mode(False), torch.no_grad():
            self._check_settings()
            x = checks.check_features(X, self, reset=True)
            self.classes_, codes = np.unique(checks.check_labels(y, len(x)), return_inverse=True)
            with checks.as_usage_error():
                self.seed_ = int(check_random_state(self.random_state).randint(2**31 - 1))
            rng = np.random.default_rng(self.seed_)
            self._reset(x[sample_rows(len(x), 2000, rng)])
            self._fit(Examples(x, codes), rng)
        return self

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Add examples [N, D] of new or known classes, leaving the metric alone. The first call is `fit`.

        `classes` is accepted for scikit-learn's sake and ignored: no class need be announced.
        """
        if not hasattr(self, "classes_"):
            return self.fit(X, y)
        with checks.all_or_nothing(self):
            self._check_settings()
            x = checks.check_features(X, self)
            labels = checks.check_labels(y, len(x))
            checks.check_same_kind(labels, self.classes_)
            self._set_classes(np.union1d(self.classes_, labels))
            self._add(Examples(x, np.searchsorted(self.classes_, labels)))
        return self

    def remove_classes(self, labels: Any) -> Self:
        """Forget one label or several, leaving the metric alone."""
        check_is_fitted(self)
        several = np.iterable(labels) and not isinstance(labels, str)
        unwanted = {label.item() if hasattr(label, "item") else label for label in (labels if several else [labels])}
        known = self.classes_.tolist()
        if unknown := unwanted.difference(known):
            raise UsageError(f"There is no class {', '.join(sorted(map(repr, unknown)))} to remove.")
        if len(unwanted) == len(known):
            raise UsageError("Cannot remove every class: at least one must remain.")
        with checks.all_or_nothing(self):
            self._set_classes(self.classes_[[label not in unwanted for label in known]])
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The most probable label [N]."""
        codes = [logits.argmax(1).cpu().numpy() for logits in self._logits(X)]
        return self.classes_[np.concatenate(codes)]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Probabilities [N, C] in the order of `classes_`, with the same prior for every class."""
        return np.concatenate([logits.softmax(1).cpu().numpy() for logits in self._logits(X)])

    def predict_top(self, X: Any, k: int = 5) -> tuple[np.ndarray, np.ndarray]:
        """Labels and probabilities [N, min(k, C)] of the most probable classes, best first, without holding [N, C]."""
        checks.check_integer("k", k, 1)
        codes, probabilities = [], []
        for logits in self._logits(X):
            top = logits.topk(min(k, logits.shape[1])).indices
            codes.append(top.cpu().numpy())
            probabilities.append(logits.softmax(1).gather(1, top).cpu().numpy())
        return self.classes_[np.concatenate(codes)], np.concatenate(probabilities)

    def transform(self, X: Any) -> np.ndarray:
        """Projections [N, d], between which the Euclidean distance is the learned one."""
        return self._transform(self._queries(X))

    def nearest_mean_distance(self, X: Any) -> np.ndarray:
        """The learned distance [N] to the nearest class mean, where 1 is typical of a member of a known class."""
        x = self._queries(X)
        means = self._project(self.means_, x.dtype)
        nearest = [
            (z - means[squared_distances(z, means).argmin(1)]).norm(dim=1).cpu().numpy()
            for z in self._projections(x, len(means))
        ]
        return np.concatenate(nearest) / self.radius_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @property
    def _n_features_out(self) -> int:
        return len(self.components_) if self.components_.ndim else len(self.center_)

    def _check_settings(self) -> None:
        checks.check_device(self.device)

    def _reset(self, sample: Features) -> None:
        """Start with no examples and the Euclidean metric, in a unit taken from the data."""
        values = sample.read().astype(np.float64)
        self.center_ = values[0] + (values - values[0]).mean(0)  # exact in a constant column
        variance = np.square(values - self.center_).sum(1).mean() or np.square(self.center_).sum() or 1.0
        # This guess is the final temperature if there is nothing to calibrate on.
        self.components_ = np.array(math.sqrt(2 * math.sqrt(sample.width) / variance))
        self.radius_ = math.sqrt(variance) * float(self.components_)
        self.counts_ = np.zeros(len(self.classes_), np.int64)
        self.means_ = np.zeros((len(self.classes_), sample.width))

    def _fit(self, examples: Examples, rng: np.random.Generator) -> None:
        self._add(examples)
        self._calibrate_leaving_one_out(examples, rng)

    def _set_classes(self, classes: np.ndarray) -> None:
        """Make `classes` the classes: known ones keep their rows, and new ones start empty."""
        source = np.searchsorted(self.classes_, classes).clip(max=len(self.classes_) - 1)
        new = self.classes_[source] != classes
        for name in self._per_class:
            values = getattr(self, name).take(source, axis=0)
            values[new] = 0
            setattr(self, name, values)
        self.classes_ = classes

    def _add(self, examples: Examples) -> None:
        """Update the running means. This edits the arrays that `_reset` or `_set_classes` has just made."""
        present, codes = np.unique(examples.codes, return_inverse=True)
        center = torch.tensor(self.center_)
        sums = torch.zeros(len(present), len(center), dtype=torch.float64)
        for span, values in examples.x.chunks():
            sums.index_add_(0, torch.from_numpy(codes[span]), torch.from_numpy(values).double().sub_(center))
        totals = sums.numpy() + self.counts_[present, None] * (self.means_[present] - self.center_)
        self.counts_[present] += np.bincount(codes)
        self.means_[present] = self.center_ + totals / self.counts_[present, None]

    def _calibrate_leaving_one_out(self, examples: Examples, rng: np.random.Generator) -> None:
        """Calibrate on training examples, each measured against its class's mean without itself."""
        usable = np.flatnonzero(self.counts_[examples.codes] > 1)
        if not len(usable):
            return
        sample = examples.select(usable[sample_rows(len(usable), num_scored_rows(len(self.classes_)), rng)])
        z, means = self._project(sample.x.read(), np.float64), self._project(self.means_, np.float64)
        codes, counts = self._tensor(sample.codes), self._tensor(self.counts_[sample.codes]).double()
        own = (z - means[codes]).square().sum(1) * (counts / (counts - 1)).square()
        self._set_radius(own)
        if len(means) > 1:
            distances = squared_distances(z, means).scatter_(1, codes[:, None], own[:, None]).float()
            self._rescale(math.sqrt(calibrate(lambda precision: -0.5 * precision * distances, codes).precision))

    def _set_radius(self, squared: Tensor) -> None:
        """Keep the first guess if the examples are copies of each other, up to rounding."""
        radius = math.sqrt(squared.mean())
        if radius > 1e-6 * self.radius_:
            self.radius_ = radius

    def _rescale(self, factor: float) -> None:
        self.components_ = np.asarray(self.components_ * factor)
        self.radius_ *= factor

    def _readout(self, dtype: type[np.floating]) -> Readout:
        return mean_readout(self._project(self.means_, dtype))

    def _row_cost(self) -> int:
        """How many distances the read-out holds per example."""
        return len(self.classes_)

    def _queries(self, X: Any) -> Features:
        check_is_fitted(self)
        self._check_settings()
        return checks.check_features(X, self)

    def _logits(self, X: Any) -> Iterator[Tensor]:
        x = self._queries(X)
        readout = self._readout(x.dtype)
        return (readout(z)(1.0) for z in self._projections(x, self._row_cost()))

    def _transform(self, x: Features, dtype: type[np.floating] | None = None) -> np.ndarray:
        out = np.empty((len(x), self._n_features_out), dtype or x.dtype)
        start = 0
        for z in self._projections(x):
            out[start : start + len(z)] = z.cpu().numpy()
            start += len(z)
        return out

    def _projections(self, x: Features, row_cost: int = 0) -> Iterator[Tensor]:
        weight = self._tensor(self.components_.astype(x.dtype))
        return (_apply(weight, self._centered(values, x.dtype)) for _, values in x.chunks(row_cost))

    def _project(self, values: np.ndarray, dtype: type[np.floating] = np.float32) -> Tensor:
        return _apply(self._tensor(self.components_.astype(dtype)), self._centered(values, dtype))

    def _centered(self, values: np.ndarray, dtype: type[np.floating] = np.float32) -> Tensor:
        return self._tensor(np.subtract(values, self.center_, out=np.empty(values.shape, dtype)))

    def _tensor(self, values: np.ndarray) -> Tensor:
        # torch cannot share a read-only array, which is what joblib's memory-mapped loading gives.
        return torch.as_tensor(values if values.flags.writeable else values.copy(), device=self.device)


def _apply(weight: Tensor, x: Tensor) -> Tensor:
    return x @ weight.T if weight.ndim else x * weight
