"""What all four estimators share: running class means, a projection, and scikit-learn's methods."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

from dist_la.classifiers import checks
from dist_la.classifiers.calibration import calibrate, guess_precision, num_scored_rows
from dist_la.classifiers.features import Examples, Features, sample_rows
from dist_la.classifiers.objectives import squared_distances
from dist_la.classifiers.readouts import Probabilities, Readout, mean_readout, project
from dist_la.errors import UsageError
from dist_la.runtime.hardware import plain_arithmetic

DEFAULT_REACH, MIN_ROWS_FOR_REACH = 1.5, 10
MAX_LEFT_OUT = 2000


class MeanClassifier(ClassNamePrefixFeaturesOutMixin, ClassifierMixin, TransformerMixin, BaseEstimator):
    """A classifier by distances after the projection `(x - center_) @ components_.T`.

    Fitted attributes, all NumPy, so that an estimator moves freely between devices:
        classes_ [C]: the labels, sorted.
        counts_ [C], means_ [C, D]: each class's examples so far, and their mean in the input space.
        center_ [D]: subtracted first, to keep float32 distances exact for features far from the origin.
        components_ [d, D]: W, scaled so that the probabilities are calibrated. For NCM, one number.
        prior_count_: the mean of n examples is moved prior_count_ / (n + prior_count_) of the way to the mean of all
            means before distances to it are measured. It is 0 for NCM and LMNN.
        radius_: the root mean square distance of an unseen example from its own class's mean.
        reach_: the `nearest_mean_distance` within which about 99% of the known classes' examples lie.
    """

    device: str | torch.device
    random_state: Any
    classes_: np.ndarray
    counts_: np.ndarray
    means_: np.ndarray
    components_: np.ndarray
    _projected: dict[object, Tensor]

    _per_class: ClassVar[tuple[str, ...]] = ("counts_", "means_")

    def fit(self, X: Any, y: Any) -> Self:
        """Learn the metric and the means from features `X` [N, D] and labels `y` [N], forgetting any earlier fit."""
        with self._changing():
            x = checks.check_features(X, self, reset=True)
            labels = checks.check_labels(y, len(x))
            with checks.as_usage_error():
                self.seed_ = int(check_random_state(self.random_state).randint(2**31 - 1))
            self._start_over(x, labels)
        return self

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Add examples [N, D] of new or known classes, with no need for the earlier ones. The first call is `fit`.

        `classes` is accepted for scikit-learn's sake and ignored: no class need be announced.
        """
        if not hasattr(self, "classes_"):
            return self.fit(X, y)
        with self._changing():
            x = checks.check_features(X, self)
            labels = checks.check_labels(y, len(x))
            checks.check_same_kind(labels, self.classes_)
            self._extend(x, labels)
        return self

    def remove_classes(self, labels: Any) -> Self:
        """Forget one label or several."""
        check_is_fitted(self)
        several = np.iterable(labels) and not isinstance(labels, str)
        unwanted = {label.item() if hasattr(label, "item") else label for label in (labels if several else [labels])}
        known = self.classes_.tolist()
        if unknown := unwanted.difference(known):
            raise UsageError(f"There is no class {', '.join(sorted(map(repr, unknown)))} to remove.")
        if len(unwanted) == len(known):
            raise UsageError("Cannot remove every class: at least one must remain.")
        with self._changing():
            self._keep_classes(self.classes_[[label not in unwanted for label in known]])
        return self

    @plain_arithmetic()
    def predict(self, X: Any) -> np.ndarray:
        """The most probable label [N]."""
        codes = [logits.argmax(1).cpu().numpy() for logits in self._logits(X)]
        return self.classes_[np.concatenate(codes)]

    @plain_arithmetic()
    def predict_proba(self, X: Any) -> np.ndarray:
        """Probabilities [N, C] in the order of `classes_`, with the same prior for every class."""
        return np.concatenate([logits.softmax(1).cpu().numpy() for logits in self._logits(X)])

    @plain_arithmetic()
    def predict_top(self, X: Any, k: int = 5) -> tuple[np.ndarray, np.ndarray]:
        """Labels and probabilities [N, min(k, C)] of the most probable classes, best first, without holding [N, C]."""
        checks.check_integer("k", k, 1)
        codes, probabilities = [], []
        for logits in self._logits(X):
            top = logits.topk(min(k, logits.shape[1])).indices
            codes.append(top.cpu().numpy())
            probabilities.append(logits.softmax(1).gather(1, top).cpu().numpy())
        return self.classes_[np.concatenate(codes)], np.concatenate(probabilities)

    @plain_arithmetic()
    def transform(self, X: Any) -> np.ndarray:
        """Projections [N, d], between which the Euclidean distance is the learned one."""
        return self._transform(self._queries(X))

    @plain_arithmetic()
    def nearest_mean_distance(self, X: Any) -> np.ndarray:
        """The learned distance [N] to the nearest class mean, where 1 is typical of a member of a known class."""
        x = self._queries(X)
        means = self._kept("classes", x.dtype, lambda dtype: self._project(self._class_points(), dtype))
        nearest = [
            (z - means[squared_distances(z, means).argmin(1)]).norm(dim=1).cpu().numpy()
            for z in self._projections(x, len(means))
        ]
        return np.concatenate(nearest) / self.radius_

    @plain_arithmetic()
    def as_module(self) -> nn.Module:
        """A torch module from float32 features [B, D] to the probabilities [B, C], on this estimator's device."""
        check_is_fitted(self)
        weight, center = self._tensor(self.components_).float(), self._tensor(self.center_).float()
        return Probabilities(center, weight, self._readout(self._points(np.float32)))

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        return state | {"_projected": {}} if "_projected" in state else state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @property
    def _n_features_out(self) -> int:
        return len(self.components_) if self.components_.ndim else len(self.center_)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Undo a failed or interrupted call. A shallow copy is enough: fitted arrays are replaced, never edited."""
        before = dict(vars(self))
        try:
            # The caller may have switched autograd off, or autocast on, to compute the features.
            with torch.inference_mode(False), torch.no_grad(), plain_arithmetic():
                self._check_settings()
                yield
            self._projected = {}
        except BaseException:
            self.__dict__ = before
            raise

    def _check_settings(self) -> None:
        checks.check_device(self.device)

    def _start_over(self, x: Features, labels: np.ndarray) -> None:
        self.classes_, codes = np.unique(labels, return_inverse=True)
        rng = np.random.default_rng(self.seed_)
        self._reset(x[sample_rows(len(x), 2000, rng)])
        self._fit(Examples(x, codes), rng)

    def _reset(self, sample: Features) -> None:
        """Start with no examples and the Euclidean metric, in a unit taken from the data."""
        values = sample.read().astype(np.float64)
        self.center_ = values[0] + (values - values[0]).mean(0)  # exact in a constant column
        variance = np.square(values - self.center_).sum(1).mean() or np.square(self.center_).sum() or 1.0
        self.components_ = np.array(1 / math.sqrt(variance))
        self.radius_, self.reach_, self.prior_count_ = 1.0, DEFAULT_REACH, 0.0
        self.counts_ = np.zeros(len(self.classes_), np.int64)
        self.means_ = np.zeros((len(self.classes_), sample.width))

    def _fit(self, examples: Examples, rng: np.random.Generator) -> None:
        self._add(examples)
        self._calibrate_leaving_one_out(examples, rng)

    def _extend(self, x: Features, labels: np.ndarray) -> None:
        self._set_classes(np.union1d(self.classes_, labels))
        self._add(Examples(x, np.searchsorted(self.classes_, labels)))

    def _keep_classes(self, classes: np.ndarray) -> None:
        self._set_classes(classes)

    def _set_classes(self, classes: np.ndarray) -> None:
        """Make `classes` the classes: known ones keep their rows, and new ones start empty."""
        source = np.searchsorted(self.classes_, classes).clip(max=len(self.classes_) - 1)
        new = self.classes_[source] != classes
        for name in self._per_class:
            if (values := getattr(self, name)) is not None:
                setattr(self, name, values := values.take(source, axis=0))
                values[new] = 0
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

    def _sample_to_leave_out(self, examples: Examples, rng: np.random.Generator) -> Examples:
        usable = np.flatnonzero(self.counts_[examples.codes] > 1)
        limit = min(MAX_LEFT_OUT, num_scored_rows(len(self.classes_)))
        return examples.select(usable[sample_rows(len(usable), limit, rng)])

    def _calibrate_leaving_one_out(self, examples: Examples, rng: np.random.Generator) -> None:
        """Calibrate on training examples, each put as far from its class's mean as a new example would be."""
        sample, means = self._sample_to_leave_out(examples, rng), self._project(self.means_, np.float64)
        precision = guess_precision(means)
        if len(sample.x):
            z, codes = self._project(sample.x.read(), np.float64), self._tensor(sample.codes)
            counts = self._tensor(self.counts_[sample.codes]).double()
            own = (z - means[codes]).square().sum(1) * (counts + 1) / (counts - 1)
            self._set_radius(own)
            if len(means) > 1:
                distances = squared_distances(z, means).scatter_(1, codes[:, None], own[:, None]).float()
                precision = calibrate(lambda factor: -0.5 * factor * distances, codes, precision).precision
        self._rescale(math.sqrt(precision))

    def _set_radius(self, squared: Tensor) -> None:
        """From unseen examples' `squared` distances [n] to their classes. Copies of each other measure nothing."""
        radius = math.sqrt(squared.mean())
        if radius > 1e-6 * self.radius_:
            self.radius_ = radius
            if len(squared) >= MIN_ROWS_FOR_REACH:
                distances = squared.sqrt() / radius
                self.reach_ = float(distances.mean() + 3 * distances.std())

    def _rescale(self, factor: float) -> None:
        self.components_ = np.asarray(self.components_ * factor)
        self.radius_ *= factor

    def _class_points(self) -> np.ndarray:
        """The means [C, D], with those of few examples drawn towards the others, since much of them is noise."""
        if not self.prior_count_:
            return self.means_
        centre = self.means_.mean(0)
        return centre + (self.means_ - centre) * (self.counts_ / (self.counts_ + self.prior_count_))[:, None]

    def _prototypes(self) -> np.ndarray:
        """The points [P, D] that the read-out measures distances to."""
        return self._class_points()

    def _points(self, dtype: type[np.floating]) -> Tensor:
        return self._project(self._prototypes(), dtype)

    def _kept(self, name: str, dtype: type[np.floating], project: Callable[[type[np.floating]], Tensor]) -> Tensor:
        """What `project(dtype)` gives, computed once after each change: with many classes it outweighs a query."""
        key = (name, dtype, str(self.device))
        if key not in self._projected:
            self._projected[key] = project(dtype)
        return self._projected[key]

    def _readout(self, points: Tensor) -> Readout:
        """`points` are the projected prototypes."""
        return mean_readout(points)

    def _row_cost(self) -> int:
        """How many distances the read-out holds per example."""
        return len(self.classes_)

    def _queries(self, X: Any) -> Features:
        check_is_fitted(self)
        self._check_settings()
        return checks.check_features(X, self)

    def _logits(self, X: Any) -> Iterator[Tensor]:
        x = self._queries(X)
        readout = self._readout(self._kept("points", x.dtype, self._points))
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
        return (project(weight, self._centered(values, x.dtype)) for _, values in x.chunks(row_cost))

    def _project(self, values: np.ndarray, dtype: type[np.floating] = np.float32) -> Tensor:
        return project(self._tensor(self.components_.astype(dtype)), self._centered(values, dtype))

    def _centered(self, values: np.ndarray, dtype: type[np.floating] = np.float32) -> Tensor:
        return self._tensor(np.subtract(values, self.center_, out=np.empty(values.shape, dtype)))

    def _tensor(self, values: np.ndarray) -> Tensor:
        # torch cannot share a read-only array, which is what joblib's memory-mapped loading gives.
        return torch.as_tensor(values if values.flags.writeable else values.copy(), device=self.device)
