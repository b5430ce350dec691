"""Nearest class mean metric learning."""

from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from dist_la.classifiers import checks
from dist_la.classifiers.base import Examples
from dist_la.classifiers.calibration import calibrate
from dist_la.classifiers.descent import Objective
from dist_la.classifiers.features import sample_rows
from dist_la.classifiers.learned import LearnedMetricClassifier, Problem
from dist_la.classifiers.objectives import ncmml_logits, small_batch_logits, tied_bias
from dist_la.classifiers.readouts import mean_readout

# Of squared distances. On held-out CIFAR-100 features, old and added classes then lose about equally.
MAX_STRETCH, STRETCH_PER_SAVING = 2.5, 10


class NCMML(LearnedMetricClassifier):
    """Learns W to maximise the likelihood of p(c | x) = softmax(-½‖Wx - Wμ_c‖²).

    Args:
        n_components: the greatest rank of W; None is D.
        objective: "small-batch" trains with a free bias per class, so that no step projects the means. It is
            quicker when the classes are many and `batch_size` is well below the rank.
        shrinkage: of the covariance that the start whitens by, in (0, 1]; None chooses it on the held-out examples.
        learning_rate: Adam's, relative to the size of W's entries.
        batch_size: examples per step.
        noise: Gaussian noise added to the whitened training examples against overfitting, relative to their spread
            within a class. 0 is the paper's objective.
        max_steps: the most gradient steps; 0 keeps the closed-form start.
        validation_fraction: the share held out, up to 5000 examples. If that gives fewer than 12, no metric is
            learned. 0 trains on everything for `max_steps`.
        patience: checks without progress before stopping. A check comes every epoch, within 5 to 100 steps.
        device: where W is trained and distances are computed.
        random_state: seeds the split and the batches.
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        objective: Literal["full", "small-batch"] = "full",
        shrinkage: float | None = None,
        learning_rate: float = 0.01,
        batch_size: int = 256,
        noise: float = 1.0,
        max_steps: int = 5000,
        validation_fraction: float = 0.2,
        patience: int = 4,
        device: str | torch.device = "cpu",
        random_state: Any = 0,
    ) -> None:
        self.n_components = n_components
        self.objective = objective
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
        if self.noise != 0:
            checks.check_number("noise", self.noise, 0)

    def _make_room(self, saved: float, held: Examples) -> None:
        """Stretch the directions in which the known classes do not differ.

        Descent sharpens the metric only between the known classes, which then draw the examples of added ones.
        The other directions cancel in the known classes' posteriors, so stretching them changes none of those.
        """
        prototypes = self._project(self._prototypes(), np.float64)
        if not saved or len(prototypes) > prototypes.shape[1]:
            return
        known, _ = torch.linalg.qr((prototypes[1:] - prototypes[0]).T)
        weight, stretch = self._tensor(self.components_), min(MAX_STRETCH, 1 + STRETCH_PER_SAVING * saved)
        self.components_ = (known @ (known.T @ weight)).lerp(weight, stretch**0.5).cpu().numpy()
        self._set_radius((self._project(held.x.read()) - self._project(self.means_[held.codes])).square().sum(1))

    def _prototypes(self) -> np.ndarray:
        """The points [P, D] that the read-out measures distances to."""
        return self.means_

    def _batches(self, problem: Problem, means: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Endless training examples [B, D], whitened like `means` [C, D] and with noise, and their classes [B]."""

        def draw(size: int) -> tuple[Tensor, Tensor]:
            batch = problem.train.select(sample_rows(len(problem.train.x), size, problem.rng))
            return self._centered(batch.x.read()) @ problem.whitening.T, self._tensor(batch.codes)

        x, codes = draw(2000)
        deviation = self.noise * (x - means[codes]).square().mean().sqrt()
        generator = torch.Generator(x.device).manual_seed(self.seed_)
        while True:
            x, codes = draw(self.batch_size)
            yield x + deviation * torch.randn(x.shape, generator=generator, device=x.device), codes

    def _objective(self, problem: Problem, start: Tensor) -> Objective:
        means = self._centered(self.means_) @ problem.whitening.T
        bias = tied_bias(start, means).requires_grad_() if self.objective == "small-batch" else None
        batches = self._batches(problem, means)

        def batch_loss(weight: Tensor) -> Tensor:
            x, codes = next(batches)
            logits = ncmml_logits(weight, x, means) if bias is None else small_batch_logits(weight, x, means, bias)
            return cross_entropy(logits, codes)

        def held_out_loss(weight: Tensor) -> float:
            # The free bias is left out here as in prediction, where old and added classes must be scored alike.
            return calibrate(mean_readout(means @ weight.T)(problem.held_x @ weight.T), problem.held_codes).loss

        return Objective(batch_loss, held_out_loss, bias)
