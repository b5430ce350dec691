"""Nearest class mean metric learning."""

from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from dist_la.classifiers import checks
from dist_la.classifiers.calibration import calibrate
from dist_la.classifiers.descent import Objective
from dist_la.classifiers.features import Examples, Features, Stacked, sample_rows
from dist_la.classifiers.learned import LearnedMetricClassifier, Problem
from dist_la.classifiers.objectives import ncmml_logits, small_batch_logits, tied_bias
from dist_la.classifiers.readouts import Readout, mean_readout
from dist_la.classifiers.tilts import Added, Known, place, speeds, tilted_logits

MAX_KEPT_EXAMPLES = 2000
# Tilts are learned for added classes unless those are so few among so many that it would cost much and change little.
MIN_SHARE_PLACED, MAX_PLACED_ROWS = 0.002, 50_000
MAX_WHITENED_VALUES = 1 << 26  # examples up to this size are whitened once for all steps, rather than at each
NOISE_VALUES = 1 << 20  # drawn once: drawing each batch's noise would take as long as the rest of a step


class NCMML(LearnedMetricClassifier):
    """Learns W to maximise the likelihood of p(c | x) = softmax(-½‖Wx - Wμ_c‖²), and adds classes without a refit.

    Args:
        n_components: the greatest rank of W; None is D.
        objective: "small-batch" trains with a free bias per class, so that no step projects the means. It is
            quicker when the classes are many and `batch_size` is well below the rank.
        freeze_metric: whether `partial_fit` and `remove_classes` leave W alone, as in the paper. By default they fit
            again while the examples are at most 2000. Beyond that, `partial_fit` updates the covariance in W.
        shrink_means: whether the mean of a small class is drawn towards the other means, without which it seldom wins.
        tilt: whether descent also learns a linear correction of each class's logit, without which NCMML is up to a
            point less accurate. Only the full objective does so.
        shrinkage: of the covariance that W whitens by, in (0, 1]; None chooses it by leaving examples out.
        learning_rate: Adam's, relative to the size of W's entries.
        batch_size: examples per step.
        noise: Gaussian noise added to the whitened training examples against overfitting, relative to their spread
            within a class. 0 is the paper's objective.
        max_steps: the most gradient steps; 0 keeps the closed-form start.
        validation_fraction: the share held out to check the descent, up to 5000 examples. If that gives fewer than
            12, the closed form is kept. 0 trains on everything for `max_steps`.
        patience: checks without progress before stopping. A check comes every epoch, within 20 to 100 steps.
        device: where W is trained and distances are computed.
        random_state: seeds the split and the batches.

    Further fitted attributes:
        examples_ [N, D], example_codes_ [N]: all examples and their positions in `classes_`, or None if over 2000.
        tilts_ [C, d], biases_ [C]: a class's logit is -½‖Wx - Wμ - tilt‖² + bias. None if not learned.
    """

    examples_: np.ndarray | None
    example_codes_: np.ndarray | None
    tilts_: np.ndarray | None
    biases_: np.ndarray | None

    _reads_means = True
    _per_class = (*LearnedMetricClassifier._per_class, "tilts_", "biases_")

    def __init__(
        self,
        n_components: int | None = None,
        *,
        objective: Literal["full", "small-batch"] = "full",
        freeze_metric: bool = False,
        shrink_means: bool = True,
        tilt: bool = True,
        shrinkage: float | None = None,
        learning_rate: float = 0.03,
        batch_size: int = 512,
        noise: float = 1.0,
        max_steps: int = 5000,
        validation_fraction: float = 0.2,
        patience: int = 2,
        device: str | torch.device = "cpu",
        random_state: Any = 0,
    ) -> None:
        self.n_components = n_components
        self.objective = objective
        self.freeze_metric = freeze_metric
        self.shrink_means = shrink_means
        self.tilt = tilt
        self.shrinkage = shrinkage
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.noise = noise
        self.max_steps = max_steps
        self.validation_fraction = validation_fraction
        self.patience = patience
        self.device = device
        self.random_state = random_state

    def _check_settings(self) -> None:
        super()._check_settings()
        checks.check_choice("objective", self.objective, ("full", "small-batch"))
        checks.check_flag("freeze_metric", self.freeze_metric)
        checks.check_flag("shrink_means", self.shrink_means)
        checks.check_flag("tilt", self.tilt)
        if self.noise != 0:
            checks.check_number("noise", self.noise, 0)

    def _fit(self, examples: Examples, rng: np.random.Generator) -> None:
        self.tilts_ = self.biases_ = None
        super()._fit(examples, rng)
        few = len(examples.x) <= MAX_KEPT_EXAMPLES and not self.freeze_metric
        self.examples_, self.example_codes_ = (examples.x.read(), examples.codes) if few else (None, None)

    def _extend(self, x: Features, labels: np.ndarray) -> None:
        if self.examples_ is not None and not self.freeze_metric:
            earlier = self.classes_[self.example_codes_]
            self._start_over(Features.of(Stacked([self.examples_, x])), np.concatenate([earlier, labels]))
            return
        known = self.classes_
        super()._extend(x, labels)
        if self.scatter_ is not None and not self.freeze_metric:
            self._whiten_again()
        is_new = ~np.isin(self.classes_, known)
        if self.tilts_ is not None and is_new.mean() >= MIN_SHARE_PLACED:
            self._place(Examples(x, np.searchsorted(self.classes_, labels)), is_new)

    def _place(self, examples: Examples, is_new: np.ndarray) -> None:
        """Learn the tilts of the classes that `is_new` [C] marks, from their `examples`."""
        assert self.tilts_ is not None and self.biases_ is not None
        rng, rows = np.random.default_rng(self.seed_), np.flatnonzero(is_new[examples.codes])
        sample = examples.select(rows[sample_rows(len(rows), MAX_PLACED_ROWS, rng)])
        new, means = self._tensor(is_new), self._project(self._class_points())
        codes = self._tensor(np.cumsum(is_new)[sample.codes] - 1)
        added = Added(self._project(sample.x.read()), codes, means[new], self._tensor(self.counts_[is_new]))

        within = self._within()
        normal = self._tensor(rng.standard_normal((2, 2048, len(self.center_))))
        normal *= np.sqrt(within.average / self.counts_.sum())
        deviations = (normal[0] * within.variances.sqrt()) @ (self._tensor(self.components_) @ within.axes).T
        noise = self.noise * normal[1] @ self._tensor(self.mixing_).T  # as in the fit, round in the whitened space
        points, biases = self._points(np.float32)[~new], self._tensor(self.biases_[~is_new])
        known = Known(means[~new], points, biases, deviations.float())
        found = place(added, known, noise.float(), self.learning_rate, rng)
        self.tilts_[is_new], self.biases_[is_new] = (each.cpu().numpy() for each in found)

    def _keep_extra(self, parameters: list[Tensor]) -> None:
        if self._tilts:
            tilts = pad(
                speeds(self._tensor(self.counts_)) * parameters[0], (0, len(self.mixing_) - parameters[0].shape[1])
            )
            self.tilts_, self.biases_ = tilts.cpu().numpy(), 0.5 * tilts.square().sum(1).cpu().numpy()

    @property
    def _tilts(self) -> bool:
        return self.tilt and self.objective == "full"

    def _rescale(self, factor: float) -> None:
        super()._rescale(factor)
        if self.tilts_ is not None and self.biases_ is not None:
            self.tilts_, self.biases_ = self.tilts_ * factor, self.biases_ * factor**2

    def _points(self, dtype: type[np.floating]) -> Tensor:
        points = super()._points(dtype)
        return points if self.tilts_ is None else points + self._tensor(self.tilts_)

    def _readout(self, points: Tensor) -> Readout:
        return mean_readout(points, None if self.biases_ is None else self._tensor(self.biases_))

    def _keep_classes(self, classes: np.ndarray) -> None:
        if self.examples_ is None or self.freeze_metric:
            super()._keep_classes(classes)
        else:
            labels = self.classes_[self.example_codes_]
            self._start_over(Features.of(self.examples_)[kept := np.isin(labels, classes)], labels[kept])

    def _set_classes(self, classes: np.ndarray) -> None:
        super()._set_classes(classes)
        self.examples_ = self.example_codes_ = None  # they are no longer all the examples

    def _split(self, directions: Tensor, whitening: Tensor) -> tuple[Tensor, int]:
        """Directions in which no two prototypes differ cancel in the posteriors, so descent need not carry them."""
        prototypes = self._trained_prototypes()
        if len(prototypes) > len(directions):
            return directions, len(directions)
        differences = self._tensor(prototypes[1:] - prototypes[0]) @ whitening.T @ directions.T
        return torch.linalg.svd(differences).Vh @ directions, len(differences)

    def _trained_prototypes(self) -> np.ndarray:
        """The points [P, D] that the objective measures distances to."""
        return self._class_points()

    def _batches(self, problem: Problem, means: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Endless training examples [B, D], whitened like `means` [C, D] and with noise, and their classes [B]."""
        train, rng = problem.train, problem.rng
        codes, whitened = self._tensor(train.codes), None
        if len(train.x) * train.x.width <= MAX_WHITENED_VALUES:
            whitened = torch.cat([self._centered(values) @ problem.whitening.T for _, values in train.x.chunks()])

        def draw(size: int) -> tuple[Tensor, Tensor]:
            rows = self._tensor(positions := sample_rows(len(train.x), size, rng))
            if whitened is None:
                return self._centered(train.x[positions].read()) @ problem.whitening.T, codes[rows]
            return whitened.index_select(0, rows), codes[rows]

        x, classes = draw(2000)
        spare = min(NOISE_VALUES, len(train.x) * train.x.width)
        noise = self._tensor(rng.standard_normal(spare + self.batch_size * train.x.width, np.float32))
        noise *= self.noise * (x - means[classes]).square().mean().sqrt()
        while True:
            (x, classes), start = draw(self.batch_size), rng.integers(spare)
            yield x.add_(noise[start : start + x.numel()].view_as(x)), classes

    def _log_shares(self) -> Tensor:
        """Added to the logits [C] in training, so that W itself need not favour the large classes."""
        return self._tensor(self.counts_).float().log()

    def _objective(self, problem: Problem, start: Tensor) -> Objective:
        means = self._centered(self._class_points()) @ problem.whitening.T
        batches, log_shares = self._batches(problem, means), self._log_shares()
        speed, is_small_batch = speeds(self._tensor(self.counts_)), self.objective == "small-batch"

        def logits(weight: Tensor, x: Tensor, tilts: Tensor | None) -> Tensor:
            if tilts is None:
                return ncmml_logits(weight, x, means)
            return tilted_logits(x @ weight.T, means @ weight.T, speed * tilts)

        def batch_loss(weight: Tensor, extra: Tensor | None = None) -> Tensor:
            x, codes = next(batches)
            if is_small_batch and extra is not None:
                return cross_entropy(small_batch_logits(weight, x, means, extra) + log_shares, codes)
            return cross_entropy(logits(weight, x, extra) + log_shares, codes)

        def held_out_loss(weight: Tensor, extra: Tensor | None = None) -> float:
            # The free bias is left out here as in prediction, where old and added classes must be scored alike.
            found = logits(weight, problem.held_x, None if is_small_batch else extra)
            return calibrate(lambda precision: precision * found, problem.held_codes).loss

        if is_small_batch:
            return Objective(batch_loss, held_out_loss, (tied_bias(start, means),))
        return Objective(batch_loss, held_out_loss, (start.new_zeros(len(means), len(start)),) if self._tilts else ())
