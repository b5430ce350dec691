"""Nearest class mean metric learning."""

from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from dist_la.classifiers import checks
from dist_la.classifiers.calibration import calibrate
from dist_la.classifiers.descent import Objective
from dist_la.classifiers.features import Examples, Features, Stacked, sample_rows
from dist_la.classifiers.learned import LearnedMetricClassifier, Problem
from dist_la.classifiers.objectives import ncmml_logits, small_batch_logits, tied_bias
from dist_la.classifiers.readouts import mean_readout

MAX_KEPT_EXAMPLES = 2000
MAX_WHITENED_VALUES = 1 << 26  # examples up to this size are whitened once for all steps, rather than at each
NOISE_VALUES = 1 << 20  # drawn once: drawing each batch's noise would take as long as the rest of a step


class NCMML(LearnedMetricClassifier):
    """Learns W to maximise the likelihood of p(c | x) = softmax(-½‖Wx - Wμ_c‖²).

    Args:
        n_components: the greatest rank of W; None is D.
        objective: "small-batch" trains with a free bias per class, so that no step projects the means. It is
            quicker when the classes are many and `batch_size` is well below the rank.
        freeze_metric: whether `partial_fit` and `remove_classes` leave W alone, as in the paper. By default they fit
            again while the examples are at most 2000. Beyond that, `partial_fit` updates the covariance in W.
        shrink_means: whether the mean of a small class is drawn towards the other means, without which it seldom wins.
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
    """

    examples_: np.ndarray | None
    example_codes_: np.ndarray | None

    _reads_means = True

    def __init__(
        self,
        n_components: int | None = None,
        *,
        objective: Literal["full", "small-batch"] = "full",
        freeze_metric: bool = False,
        shrink_means: bool = True,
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
        if self.noise != 0:
            checks.check_number("noise", self.noise, 0)

    def _fit(self, examples: Examples, rng: np.random.Generator) -> None:
        super()._fit(examples, rng)
        few = len(examples.x) <= MAX_KEPT_EXAMPLES and not self.freeze_metric
        self.examples_, self.example_codes_ = (examples.x.read(), examples.codes) if few else (None, None)

    def _extend(self, x: Features, labels: np.ndarray) -> None:
        if self.examples_ is not None and not self.freeze_metric:
            earlier = self.classes_[self.example_codes_]
            self._start_over(Features.of(Stacked([self.examples_, x])), np.concatenate([earlier, labels]))
            return
        super()._extend(x, labels)
        if self.scatter_ is not None and not self.freeze_metric:
            self._whiten_again()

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
        bias = tied_bias(start, means).requires_grad_() if self.objective == "small-batch" else None
        batches, log_shares = self._batches(problem, means), self._log_shares()

        def batch_loss(weight: Tensor) -> Tensor:
            x, codes = next(batches)
            logits = ncmml_logits(weight, x, means) if bias is None else small_batch_logits(weight, x, means, bias)
            return cross_entropy(logits + log_shares, codes)

        def held_out_loss(weight: Tensor) -> float:
            # The free bias is left out here as in prediction, where old and added classes must be scored alike.
            return calibrate(mean_readout(means @ weight.T)(problem.held_x @ weight.T), problem.held_codes).loss

        return Objective(batch_loss, held_out_loss, bias)
