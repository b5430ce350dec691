"""The fit that NCMML, NCMC and LMNN share: hold out, whiten, descend, calibrate, make room."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_la.classifiers import checks
from dist_la.classifiers.base import Examples, MeanClassifier
from dist_la.classifiers.calibration import MAX_ROWS, calibrate, num_scored_rows
from dist_la.classifiers.descent import Objective, descend
from dist_la.classifiers.features import sample_rows
from dist_la.classifiers.readouts import mean_readout
from dist_la.classifiers.whitening import WithinClass

MIN_HELD_OUT = 12  # fewer cannot tell a better metric from luck
MAX_COVARIANCE_ROWS = 100_000


class Problem(NamedTuple):
    """What an objective is built from. Descent learns A in W = A @ `whitening`, so that no scale or unit matters."""

    train: Examples
    whitening: Tensor  # [D, D], for centred features
    held_x: Tensor  # [n, D], centred and whitened
    held_codes: Tensor  # [n]
    rng: np.random.Generator


class LearnedMetricClassifier(MeanClassifier, ABC):
    """A classifier that learns W.

    Further fitted attributes:
        shrinkage_: that of the whitening start; 1 is the Euclidean metric.
        n_steps_: the gradient steps taken.
    """

    n_components: int | None
    shrinkage: float | None
    learning_rate: float
    batch_size: int
    max_steps: int
    validation_fraction: float
    patience: int

    @abstractmethod
    def _objective(self, problem: Problem, start: Tensor) -> Objective: ...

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

    def _fit(self, examples: Examples, rng: np.random.Generator) -> None:
        is_held = hold_out(examples.codes, self.validation_fraction, rng)
        train, held = examples.select(~is_held), examples.select(is_held)
        scored = held.select(sample_rows(len(held.x), num_scored_rows(len(self.classes_)), rng))
        self._add(train)
        saved = self._learn_metric(train, scored, rng)
        if not is_held.any():
            self._calibrate_leaving_one_out(train, rng)
            return
        self._calibrate(scored)
        self._add(held)
        self._make_room(saved, scored)

    def _make_room(self, saved: float, held: Examples) -> None:
        """Adapt the metric to classes that are still to come, after descent has `saved` a share of the loss."""

    def _calibrate(self, held: Examples) -> None:
        z = self._project(held.x.read())
        self._set_radius((z - self._project(self.means_[held.codes])).square().sum(1))
        self._rescale(math.sqrt(calibrate(self._readout(np.float32)(z), self._tensor(held.codes)).precision))

    def _learn_metric(self, train: Examples, held: Examples, rng: np.random.Generator) -> float:
        """Replace the Euclidean `components_` by a matrix. Returns the share of the loss that descent saved."""
        # Without held-out examples nothing would show overfitting, so learn only if the user has asked for that.
        learn = len(held.x) > 0 or (self.validation_fraction == 0 and 1 < len(self.classes_) < len(train.x))
        whitening, start = self._closed_form(train, held, learn, rng)
        self.n_steps_, saved = 0, 0.0
        if learn and self.max_steps:
            held_x = self._centered(held.x.read()) @ whitening.T
            problem = Problem(train, whitening, held_x, self._tensor(held.codes), rng)
            start, self.n_steps_, saved = descend(
                start,
                self._objective(problem, start),
                learning_rate=self.learning_rate,
                max_steps=self.max_steps,
                check_every=min(100, max(5, len(train.x) // self.batch_size)),
                patience=self.patience if len(held.x) else None,
            )
        self.components_ = (start.double() @ whitening.double()).cpu().numpy()
        # The first guess of the radius, the spread about the centre, is taken again in the new metric.
        self._set_radius(self._project(train.x[sample_rows(len(train.x), 2000, rng)].read()).square().sum(1))
        return saved

    def _closed_form(
        self, train: Examples, held: Examples, learn: bool, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """The whitening [D, D], scaled so that descent starts calibrated, and the directions [d, D] kept after it."""
        width, unit = train.x.width, float(self.components_)
        rank = min(self.n_components or width, width)
        self.shrinkage_ = float(self.shrinkage or 1)
        if not learn and self.shrinkage_ == 1 and rank == width:
            identity = torch.eye(width, device=self.device)
            return unit * identity, identity

        sample = train.select(sample_rows(len(train.x), MAX_COVARIANCE_ROWS, rng))
        within = WithinClass(
            self._tensor(unit * (values - self.means_[sample.codes[span]])) for span, values in sample.x.chunks()
        )
        means, held_x = self._project(self.means_, np.float64), self._project(held.x.read(), np.float64)
        held_codes = self._tensor(held.codes)
        if self.shrinkage is None and len(held_x):
            self.shrinkage_ = within.best_shrinkage(held_x, held_codes, means)
        elif self.shrinkage is None and learn:
            self.shrinkage_ = width / (width + len(train.x) - len(means))

        whitening = within.whitening(self.shrinkage_)
        directions = within.leading_directions(whitening, means, rank)
        if len(held_x):
            weight = directions @ whitening
            logits = mean_readout((means @ weight.T).float())((held_x @ weight.T).float())
            whitening = whitening * math.sqrt(calibrate(logits, held_codes).precision)
        elif not learn:
            whitening = whitening / within.gains(1.0)[0]  # back to the unit that `_reset` guessed
        return (unit * whitening).float(), directions.float().contiguous()


def hold_out(codes: np.ndarray, fraction: float, rng: np.random.Generator) -> np.ndarray:
    """A mask [N] of examples to validate on, or of none if they would be too few. Every class keeps half or more."""
    order = rng.permutation(len(codes))
    order = order[np.argsort(codes[order], kind="stable")]
    counts = np.bincount(codes)
    place_in_class = np.arange(len(codes)) - np.repeat(counts.cumsum() - counts, counts)
    spare = order[place_in_class < np.repeat(counts // 2, counts)]
    size = min(int(fraction * len(codes)), MAX_ROWS, len(spare))
    mask = np.zeros(len(codes), bool)
    if size >= MIN_HELD_OUT and len(counts) > 1:
        mask[rng.choice(spare, size, replace=False)] = True
    return mask
