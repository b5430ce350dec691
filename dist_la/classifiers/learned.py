"""The fit that NCMML, NCMC and LMNN share: whiten, descend if held-out examples show a gain, and calibrate."""

import math
from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_la.classifiers import checks
from dist_la.classifiers.base import MeanClassifier
from dist_la.classifiers.calibration import calibrate, num_scored_rows
from dist_la.classifiers.descent import Objective, descend
from dist_la.classifiers.features import Examples, Features, hold_out, sample_rows
from dist_la.classifiers.leave_one_out import LeaveOneOut, Trial, best_trial, gentle_trial, untested
from dist_la.classifiers.objectives import squared_distances
from dist_la.classifiers.whitening import WithinClass

MAX_COVARIANCE_ROWS = 100_000
LUCK = 0.3  # descent must save this share of the held-out loss, divided by the root of the held-out examples
START_PRECISION = 0.5  # of the calibrated one, which is too sure of examples with noise added
# Descent sharpens the metric only between the known classes, which would then draw the examples of added ones. So
# squared distances in the other directions are multiplied by this, with which old and added classes lose alike.
ROOM = 3.0


class Problem(NamedTuple):
    """What an objective is built from. Descent learns A in W = A @ `whitening`, so that no scale or unit matters."""

    train: Examples
    whitening: Tensor  # [D, D], for centred features
    held_x: Tensor  # [n, D], centred and whitened
    held_codes: Tensor  # [n]
    rng: np.random.Generator


class _Start(NamedTuple):
    """Where descent begins."""

    within: WithinClass  # of the features times `unit`
    unit: float  # a factor that brings the features near 1, whatever their scale
    trial: Trial  # the whitening
    learned: list[Tensor] | None = None  # the parameters to go on from


class LearnedMetricClassifier(MeanClassifier, ABC):
    """A classifier that learns W, as `components_` = `mixing_` @ the whitening by `scatter_`.

    Further fitted attributes:
        scatter_ [D, D]: the within-class covariance times the number of examples.
        shrinkage_: of that covariance towards the identity; 1 is the Euclidean metric.
        mixing_ [d, D]: the part of W that descent has learned.
        n_steps_: the gradient steps taken.
    """

    n_components: int | None
    shrinkage: float | None
    learning_rate: float
    batch_size: int
    max_steps: int
    validation_fraction: float
    patience: int
    shrink_means: bool = False
    scatter_: np.ndarray | None  # None in an estimator from a file of format 1
    mixing_: np.ndarray

    # Only a read-out by one mean per class can be calibrated without held-out examples.
    _reads_means: ClassVar[bool] = False

    @abstractmethod
    def _objective(self, problem: Problem, start: Tensor) -> Objective: ...

    def _split(self, directions: Tensor, whitening: Tensor) -> tuple[Tensor, int]:
        """Turn the orthonormal `directions` [d, D] so that descent needs only the first ones, and count those."""
        return directions, len(directions)

    def _keep_extra(self, parameters: list[Tensor]) -> None:
        """Take what descent has made of the objective's `extra` parameters."""

    def _check_settings(self) -> None:
        super()._check_settings()
        if self.n_components is not None:
            checks.check_integer("n_components", self.n_components, 1)
        if self.shrinkage is not None:
            checks.check_number("shrinkage", self.shrinkage, 0, 1)
        if self.validation_fraction != 0:
            checks.check_number("validation_fraction", self.validation_fraction, 0, 0.5)
        checks.check_number("learning_rate", self.learning_rate, 0)
        checks.check_integer("batch_size", self.batch_size, 1)
        checks.check_integer("max_steps", self.max_steps, 0)
        checks.check_integer("patience", self.patience, 1)

    def _reset(self, sample: Features) -> None:
        super()._reset(sample)
        self.scatter_, self.n_steps_ = np.zeros((sample.width, sample.width)), 0

    def _add(self, examples: Examples) -> None:
        """Update the running scatter too. Of very many examples, a sample stands for all."""
        present = np.unique(examples.codes)
        old_counts, old_means = self.counts_[present], self.means_[present]
        super()._add(examples)
        if self.scatter_ is None:
            return
        sample = examples.select(sample_rows(len(examples.x), MAX_COVARIANCE_ROWS, np.random.default_rng(self.seed_)))
        known = old_counts > 0
        moves = self._tensor((old_means[known] - self.means_[present[known]]) * np.sqrt(old_counts[known, None]))
        scatter = self._tensor(self.scatter_).addmm(moves.T, moves)
        for span, values in sample.x.chunks():
            residuals = self._tensor(values - self.means_[sample.codes[span]])
            scatter.addmm_(residuals.T, residuals, alpha=len(examples.x) / len(sample.x))
        self.scatter_ = scatter.cpu().numpy()

    def _fit(self, examples: Examples, rng: np.random.Generator) -> None:
        # With fewer examples than features, descent only overfits.
        closed = self._reads_means and (not self.max_steps or len(examples.x) < examples.x.width)
        is_held = hold_out(examples.codes, 0 if closed else self.validation_fraction, rng)
        train, held, unit = examples.select(~is_held), examples.select(is_held), float(self.components_)
        self._add(train)
        start = self._fit_closed_form(train, unit, rng)
        if not is_held.any():
            if self.validation_fraction == 0 and self.max_steps and 1 < len(self.classes_) < len(train.x):
                self._descend(train, held, start, self.max_steps, rng)
                self._calibrate_leaving_one_out(train, rng)
            return

        scored = held.select(sample_rows(len(held.x), num_scored_rows(len(self.classes_)), rng))
        learned = self._descend(train, scored, start, self.max_steps, rng) if self.max_steps else None
        if learned is None and self._reads_means:
            self._add(held)
            self._fit_closed_form(examples, unit, rng)
            return
        self._guess_radius(train, rng)
        self._calibrate(train, scored)
        sharpness, radius = self._sharpness(scored), self.radius_
        self._add(held)

        # The held-out examples have done their checking, and are too many to waste.
        steps = min(self.n_steps_ // 3, self.max_steps - self.n_steps_)
        if learned is not None and steps and len(held.x) > 0.02 * len(train.x):
            start = start._replace(within=self._within(unit), learned=learned)
            self._descend(examples, held.select(np.arange(0)), start, steps, rng)
            self._rescale(math.sqrt(sharpness / self._sharpness(scored)))  # nothing is left to calibrate on
            self.radius_ = radius
        else:
            self._whiten_again()

    def _fit_closed_form(self, examples: Examples, unit: float, rng: np.random.Generator) -> _Start:
        """Set W to the best whitening for the `examples`, which have been added. Returns where descent should start."""
        within, means = self._within(unit), self._centered(self.means_, np.float64) * unit
        sample = self._sample_to_leave_out(examples, rng)
        if len(sample.x) and len(means) > 1:
            x = self._centered(sample.x.read(), np.float64) * unit
            test = LeaveOneOut(within, means, self._tensor(self.counts_), x, self._tensor(sample.codes))
            given = self.shrinkage
            trials = test.search(self.shrink_means) if given is None else [test.trial(given, self.shrink_means)]
        else:
            trials = [untested(self.shrinkage or 1.0, means)]
        best = best_trial(trials, len(sample.x))
        self.prior_count_ = best.prior_count
        self._set_metric(within, best, self._directions(within, unit, best) * (unit * math.sqrt(best.precision)))
        self._guess_radius(examples, rng)
        if len(best.own_distances) and len(self.components_) == examples.x.width:
            self._set_radius(best.own_distances * best.precision)
        elif len(sample.x):
            self._measure_radius(sample)
        return _Start(within, unit, gentle_trial(trials))

    def _descend(
        self, train: Examples, held: Examples, start: _Start, steps: int, rng: np.random.Generator
    ) -> list[Tensor] | None:
        """Set W by descent, and return what was learned: the weight in the whitened space, then any other parameters.

        If the `held` examples do not clearly prefer the result, W stays as it is and None is returned.
        """
        within, unit, trial, learned = start
        scale = unit * math.sqrt(START_PRECISION * trial.precision)
        whitening = scale * within.whitening(trial.shrinkage)
        directions, num_trained = self._split(self._directions(within, unit, trial), whitening)
        weight = directions[:num_trained].float().contiguous() if learned is None else learned[0]
        held_x = self._centered(held.x.read()) @ whitening.float().T
        objective = self._objective(Problem(train, whitening.float(), held_x, self._tensor(held.codes), rng), weight)
        # The weight's rows start at unit length, so this makes the rate a share of a typical entry, whatever D.
        rates = [self.learning_rate / math.sqrt(weight.shape[1]), *[self.learning_rate] * len(objective.extra)]
        learned, taken, loss = descend(
            learned or [weight, *objective.extra],
            rates,
            objective,
            steps,
            check_every=min(100, max(20, len(train.x) // self.batch_size)),
            patience=self.patience if len(held.x) else None,
        )
        self.n_steps_ += taken
        if len(held.x) and objective.held_out_loss:
            present = torch.linalg.solve(whitening, self._tensor(self.components_), left=False)
            if loss > (1 - LUCK / math.sqrt(len(held.x))) * objective.held_out_loss(present.float()):
                return None
        mixing = torch.cat([learned[0].double(), math.sqrt(ROOM) * directions[len(weight) :]])
        self._set_metric(within, trial, scale * mixing)
        self._keep_extra(learned[1:])
        return learned

    def _within(self, unit: float = 1.0) -> WithinClass:
        assert self.scatter_ is not None
        return WithinClass(self._tensor(self.scatter_ * unit**2))

    def _directions(self, within: WithinClass, unit: float, trial: Trial) -> Tensor:
        width, means = len(self.center_), self._centered(self.means_, np.float64) * unit
        rank = min(self.n_components or width, width)
        return within.leading_directions(trial.shrinkage, means, int(self.counts_.sum()), rank)

    def _set_metric(self, within: WithinClass, trial: Trial, mixing: Tensor) -> None:
        self.shrinkage_, self.mixing_ = trial.shrinkage, mixing.cpu().numpy()
        self.components_ = (mixing @ within.whitening(trial.shrinkage)).cpu().numpy()

    def _whiten_again(self) -> None:
        """Bring W up to date with the scatter."""
        self.components_ = (self._tensor(self.mixing_) @ self._within().whitening(self.shrinkage_)).cpu().numpy()

    def _rescale(self, factor: float) -> None:
        super()._rescale(factor)
        self.mixing_ = self.mixing_ * factor

    def _guess_radius(self, examples: Examples, rng: np.random.Generator) -> None:
        """The spread about the centre stands in for the radius, in case none can be measured."""
        spread = self._project(examples.x[sample_rows(len(examples.x), 500, rng)].read()).square().sum(1).mean()
        self.radius_ = math.sqrt(spread) or 1.0

    def _measure_radius(self, examples: Examples) -> None:
        differences = self._project(examples.x.read()) - self._project(self._class_points()[examples.codes])
        self._set_radius(differences.square().sum(1))

    def _calibrate(self, train: Examples, held: Examples) -> None:
        """Scale W so that the probabilities of `held` are honest, after a fit of `train`."""
        self._measure_radius(held)
        logits = self._readout(self._points(np.float32))(self._project(held.x.read()))
        self._rescale(math.sqrt(calibrate(logits, self._tensor(held.codes)).precision))

    def _sharpness(self, examples: Examples) -> float:
        """How much an example's squared distances to the classes differ, which sets how sure its probabilities are."""
        return float(squared_distances(self._project(examples.x.read()), self._points(np.float32)).std(1).mean())
