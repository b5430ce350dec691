"""Choose the shrinkage of the covariance and of the means, and the temperature, by leave-one-out cross-validation.

No example is set aside, which matters most when there are few. Taking one out changes the covariance by a matrix of
rank one, so the Sherman-Morrison formula gives its distances from the one eigendecomposition.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from dist_la.classifiers.objectives import squared_distances
from dist_la.classifiers.temperature import calibrate, guess_precision
from dist_la.classifiers.within_class import WithinClass

# These range from the Euclidean metric to full whitening. The smallest suit columns with very different scales.
SHRINKAGES = (1.0, 0.9, 0.75, 0.5, 0.2, 0.05, 1e-2, 1e-3, 1e-4, 1e-6, 1e-9, 1e-12)
MIN_IF_SINGULAR = 0.5  # the least shrinkage with fewer examples than features; less would amplify unseen directions
CLEARLY_WORSE = 1.03  # the search ends when a loss is this many times the best so far
MAX_GENTLE, MAX_GENTLE_LOSS = 0.5, 1.2  # limits on descent's starting shrinkage, and on its loss over the best
MIN_SIGNAL = 0.1  # the least share of the means' spread that is taken for a real difference between classes


class Trial(NamedTuple):
    """The result of cross-validating one shrinkage."""

    shrinkage: float
    prior_count: float  # a mean of n examples moves prior_count / (n + prior_count) of the way to the mean of means
    precision: float  # the factor on squared distances that calibrates the probabilities
    loss: float
    own_distances: Tensor  # [n] squared, from each example to its own class


class LeaveOneOut:
    """Tests examples of the classes `codes` [n], which all have two examples or more.

    `counts` [C] include these examples. `log_shares` are those of `calibrate`.
    """

    def __init__(self, counts: Tensor, codes: Tensor, log_shares: Tensor | None) -> None:
        self._counts, self._codes, self._log_shares = counts.float(), codes, log_shares

    def trials(self, within: WithinClass, means: Tensor, x: Tensor) -> Callable[..., Trial]:
        """Return a function that runs `trial` for a given shrinkage and `shrink_means`.

        The examples `x` [n, D] and the `means` [C, D] must have the same scale as the covariance `within`.
        """
        turned, residuals = ((each @ within.axes).float() for each in (means - means.mean(0), x - means[self._codes]))

        def trial(shrinkage: float, shrink_means: bool) -> Trial:
            gains = within.gains(shrinkage).float()
            return self.trial(turned * gains, residuals * gains, shrinkage, within.average, shrink_means)

        return trial

    def trial(self, means: Tensor, residuals: Tensor, shrinkage: float, average: float, shrink_means: bool) -> Trial:
        """Test one `shrinkage`. The centred `means` [C, D] and the `residuals` [n, D] are already whitened with it.

        A residual is an example minus its class's mean. `average` is the mean of the scatter's diagonal.
        """
        codes, counts = self._codes, self._counts[self._codes, None]
        x, lengths = means[codes] + residuals, residuals.square().sum(1, keepdim=True)

        # Without the example, a squared distance ‖z‖² becomes ‖z‖² + stretch · (z · residual)².
        weight = (1 - shrinkage) * counts / (counts - 1) / max(average, 1e-12)
        stretch = weight / (1 - weight * lengths).clamp(min=1e-6)
        noise = float((counts / (counts - 1) * lengths * (1 + stretch * lengths)).mean())
        prior_count = prior_count_for(means, noise, self._counts) if shrink_means else 0.0

        kept = (self._counts / (self._counts + prior_count))[:, None]
        points = means * kept
        along = (x * residuals).sum(1, keepdim=True) - residuals @ points.T
        distances = squared_distances(x, points).addcmul_(along.square_(), stretch)
        to_own = x - (counts * means[codes] - x) / (counts - 1 + prior_count)
        own = to_own.square().sum(1, keepdim=True) + stretch * (to_own * residuals).sum(1, keepdim=True).square()
        distances.scatter_(1, codes[:, None], own).mul_(-0.5)

        guess = guess_precision(means) / float(kept.mean())  # shrunk means give flatter logits
        precision, loss = calibrate(lambda factor: factor * distances, codes, self._log_shares, guess)
        return Trial(shrinkage, prior_count, precision, loss, own[:, 0])


def prior_count_for(means: Tensor, noise: float, counts: Tensor) -> float:
    """The variance within classes, `noise`, divided by the variance between them.

    The centred `means` [C, D] spread further than the true ones, since each comes from only `counts` [C] examples.
    """
    spread = float(means.square().sum()) / max(1, len(means) - 1)
    signal = max(spread - noise * float(counts.reciprocal().mean()), MIN_SIGNAL * spread)
    return noise / signal if signal else 0.0


def search_shrinkage(trial: Callable[[float], Trial], is_singular: bool) -> list[Trial]:
    """Try less and less shrinkage, until that does harm. The covariance `is_singular` if examples are too few."""
    trials: list[Trial] = []
    for shrinkage in (each for each in SHRINKAGES if each >= MIN_IF_SINGULAR or not is_singular):
        trials.append(trial(shrinkage))
        if trials[-1].loss > CLEARLY_WORSE * min(each.loss for each in trials):
            break
    return trials


def best_trial(trials: list[Trial], num_examples: float, chance: float = 0.1) -> Trial:
    """The trial with the lowest loss. A later one wins only if its gain is too large to be chance."""
    best = trials[0]
    for trial in trials[1:]:
        if trial.loss < (1 - chance / num_examples**0.5) * best.loss:
            best = trial
    return best


def gentle_trial(trials: list[Trial]) -> Trial:
    """The trial to start gradient descent from, which does better with more shrinkage than the closed form does."""
    best = min(trials, key=lambda trial: trial.loss)
    near = [each for each in trials if each.shrinkage <= MAX_GENTLE and each.loss <= MAX_GENTLE_LOSS * best.loss]
    return max([best, *near], key=lambda trial: trial.shrinkage)


def untested(shrinkage: float, means: Tensor) -> Trial:
    """A guess in place of a trial, for when no class has a second example to test."""
    return Trial(shrinkage, 0.0, guess_precision(means), 0.0, torch.empty(0))
