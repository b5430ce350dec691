"""What a fair sample says about a classifier: how to mend its probabilities, and which threshold keeps a recall."""

import math

import numpy as np
from scipy.optimize import minimize
from scipy.special import bdtrc, log_softmax

# The usual size of an offset, and of the logarithm of the sharpness. The prior is Student's t, whose long tails let
# one share be wrong a hundredfold while the others stay.
_USUAL_OFFSET, _USUAL_LOG_SHARPNESS, _DEGREES = 1.0, 0.3, 3
_ROUNDING = 0.9  # a threshold is lowered by this factor, since machines and runtimes round differently


def fit_correction(log_probabilities: np.ndarray, codes: np.ndarray) -> tuple[float, list[float]]:
    """The `sharpness` and `offsets` [C] for which softmax(sharpness · log_probabilities + offsets) fits the sample.

    `log_probabilities` [n, C] are those of random images of the classes `codes` [n]. The sharpness is one over the
    temperature. The offsets mend the shares, so that each class's probabilities add up to about its number of images.
    """
    given, rows = log_probabilities.astype(np.float64), np.arange(len(codes))
    spreads = _DEGREES * np.square([_USUAL_LOG_SHARPNESS, *[_USUAL_OFFSET] * given.shape[1]])

    def loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        sharpened = math.exp(parameters[0]) * given
        corrected = log_softmax(sharpened + parameters[1:], axis=1)
        errors = np.exp(corrected)
        errors[rows, codes] -= 1
        prior = (_DEGREES + 1) / 2 * np.log1p(parameters**2 / spreads).sum()
        pull = (_DEGREES + 1) * parameters / (spreads + parameters**2)
        return prior - corrected[rows, codes].sum(), pull + np.append((errors * sharpened).sum(), errors.sum(0))

    bounds = [(-8, 4), *[(None, None)] * given.shape[1]]
    best = minimize(loss_and_gradient, np.zeros(len(spreads)), jac=True, method="L-BFGS-B", bounds=bounds).x
    return math.exp(best[0]), best[1:].tolist()


def images_needed(recall: float, confidence: float) -> int:
    """How many images of a class a sample must have for this promise: with fewer, finding them all may be luck."""
    return math.floor(math.log(1 - confidence) / math.log(recall)) + 1


def recall_threshold(probabilities: np.ndarray, recall: float, confidence: float) -> float:
    """A probability that, with this `confidence`, a share `recall` of a class's images reach.

    `probabilities` [m] are those that the class has in its own images of a fair sample, `images_needed` or more.
    The k-th lowest is safe if at least k of them lie among the class's lowest 1 - `recall`. How likely that is
    follows from the binomial distribution alone, so the promise holds even if the probabilities are false.
    """
    count = len(probabilities)
    num_safe = int((bdtrc(np.arange(count), count, 1 - recall) >= confidence).sum())
    return _ROUNDING * min(0.5, float(np.sort(probabilities)[max(num_safe, 1) - 1]))  # above a half it is predicted
