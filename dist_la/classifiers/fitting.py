"""Fit a model: whiten, train by gradient descent if held-out examples show a gain, and calibrate the temperature."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from dist_la.classifiers import descent_losses
from dist_la.classifiers.descent import descend
from dist_la.classifiers.head_weights import contenders, effective_size, weightings
from dist_la.classifiers.leave_groups_out import LeaveGroupsOut
from dist_la.classifiers.leave_one_out import LeaveOneOut, Trial, best_trial, gentle_trial, search_shrinkage, untested
from dist_la.classifiers.model import ClassModel
from dist_la.classifiers.objectives import squared_distances
from dist_la.classifiers.options import EstimatorOptions
from dist_la.classifiers.rows import Examples, LazyRows, sample_rows
from dist_la.classifiers.splits import hold_out, is_testable
from dist_la.classifiers.temperature import calibrate, guess_precision, num_scored_rows
from dist_la.classifiers.tilts import tilt_speeds
from dist_la.classifiers.within_class import WithinClass

MAX_ALWAYS_REFITTED = 2000  # up to this many, a model keeps its examples and refits after every change
MAX_LEFT_OUT, MIN_ROWS_FOR_REACH = 2000, 10
REACH_QUANTILE, REACH_MARGIN = 0.995, 2  # a quantile of n distances is raised by 2 / n, since few miss the tail
MIN_SHARE_ALONE = 0.9  # if this share of examples are alone in their group, leave-one-out uses only those
# Descent, or leaving out heads, must cut the held-out loss by the share CHANCE_GAIN / sqrt(number of held-out groups).
CHANCE_GAIN = 0.3
START_PRECISION = 0.5  # descent starts at this share of the calibrated precision, since it adds noise to examples
# Descent sharpens the metric only between the known classes, so they would attract the examples of classes that are
# added later. To offset that, squared distances in the other directions are multiplied by this factor. At this value,
# old and added classes lose equally much.
UNTRAINED_STRETCH = 3.0


def fit_model(options: EstimatorOptions, x: LazyRows, labels: np.ndarray, groups: np.ndarray, seed: int) -> ClassModel:
    """Fit to the features `x` [N, D]. Validation keeps examples with equal `groups` [N] together. 0 means no group."""
    classes, codes = np.unique(labels, return_inverse=True)
    rng, examples = np.random.default_rng(seed), Examples(x, codes, _groups_to_respect(codes, groups))
    model = _empty_model(options, seed, classes, x[sample_rows(len(x), 2000, rng)])
    if options.learning_rate:
        _Fit(model, rng).learn_metric(examples)
    else:
        model.add(examples)
        _Fit(model, rng).calibrate_on_training_examples(examples)
    if options.n_neighbors:  # the gallery is projected, so W can never change again
        model.gallery, model.gallery_codes, model.scatter = model.transform(x, np.float32), codes, None
    if len(x) <= MAX_ALWAYS_REFITTED and not options.freeze_metric:
        model.examples, model.example_codes, model.example_groups = x.read(), codes, groups
    return model


def _groups_to_respect(codes: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Each example's group [N], numbered from 0.

    If most classes lie within one group each, no group can be held out. Then every example is its own group, since a
    metric that is chosen on similar examples is far better than none.
    """
    _, first, group_of = np.unique(groups, return_index=True, return_inverse=True)
    numbered = np.where(groups == 0, alone := np.arange(len(codes)), first[group_of])
    numbered = np.unique(numbered, return_inverse=True)[1]
    return numbered if is_testable(codes, numbered).sum() > is_testable(codes, alone).sum() / 2 else alone


def _empty_model(options: EstimatorOptions, seed: int, classes: np.ndarray, sample: LazyRows) -> ClassModel:
    """A model with no examples and the Euclidean metric, scaled so that a `sample` of the features has variance 1."""
    values, size, width = sample.read().astype(np.float64), len(classes), sample.width
    center = values[0] + (values - values[0]).mean(0)  # exact in a constant column
    variance = np.square(values - center).sum(1).mean() or np.square(center).sum() or 1.0
    counts, means = np.zeros(size, np.int64), np.zeros((size, width))
    model = ClassModel(options, seed, classes, counts, means, center, np.array(1 / math.sqrt(variance)))
    if options.learning_rate:
        model.scatter = np.zeros((width, width))
    if k := options.n_centroids:
        model.centroids, model.centroid_counts = np.zeros((size, k, width)), np.zeros((size, k))
    return model


class _Fit:
    """The steps of a fit, which edit a `model` that starts empty."""

    def __init__(self, model: ClassModel, rng: np.random.Generator) -> None:
        self.model, self.options, self.rng = model, model.options, rng
        self.unit = float(model.components)  # brings the features near 1, whatever their scale

    def learn_metric(self, examples: Examples) -> None:
        model, options = self.model, self.options
        # Calibrating without held-out examples works only with one mean per class. With few examples, descent overfits.
        reads_means = not (options.n_centroids or options.n_neighbors)
        closed = reads_means and (not options.max_steps or len(examples.x) < examples.x.width)
        is_held = hold_out(examples.codes, examples.groups, 0 if closed else options.validation_fraction, self.rng)
        train, held, nothing = examples.select(~is_held), examples.select(is_held), examples.select(np.arange(0))
        model.add(train)
        within, trial = self._fit_closed_form(train)
        if not is_held.any():
            if options.validation_fraction == 0 and options.max_steps and 1 < len(model.classes) < len(train.x):
                self._descend(train, nothing, within, trial, options.max_steps)
                self.calibrate_on_training_examples(train)
            return

        scored = held.select(sample_rows(len(held.x), num_scored_rows(len(model.classes)), self.rng))
        learned = self._descend(train, scored, within, trial, options.max_steps) if options.max_steps else None
        if learned is None and reads_means:
            model.add(held)
            self._fit_closed_form(examples)
            return
        self._guess_radius(train)
        self._calibrate(train, scored)
        contrast, radius = self._contrast(scored), model.radius
        model.add(held)

        # Validation is done, and the held-out examples are too many to waste, so learn from them too.
        steps = min(model.n_steps // 3, options.max_steps - model.n_steps)
        if learned is not None and steps and len(held.x) > 0.02 * len(train.x):
            self._descend(examples, nothing, model.within(self.unit), trial, steps, learned)
            model.rescale(math.sqrt(contrast / self._contrast(scored)))  # nothing is left to calibrate on
            model.radius = radius
        else:
            model.whiten_again()

    def calibrate_on_training_examples(self, examples: Examples) -> None:
        """Set the temperature without held-out examples, allowing for each example being part of its own class mean."""
        model = self.model
        rows, by_groups = self._rows_to_leave_out(examples)
        if by_groups and (test := LeaveGroupsOut(model, examples, rows, None, self._log_shares())):
            trial = test.trial(1.0, shrink_means=False)
            self._set_radius(trial.own_distances)
            model.rescale(math.sqrt(trial.precision))
            return
        sample = examples.select(rows)
        means = model.project(model.means, np.float64)
        precision = guess_precision(means)
        if len(sample.x):
            z, codes = model.project(sample.x.read(), np.float64), model.tensor(sample.codes)
            counts = model.tensor(model.counts[sample.codes]).double()
            own = (z - means[codes]).square().sum(1) * (counts + 1) / (counts - 1)
            self._set_radius(own)
            if len(means) > 1:
                logits = -0.5 * squared_distances(z, means).scatter_(1, codes[:, None], own[:, None]).float()
                precision = calibrate(lambda factor: factor * logits, codes, self._log_shares(), precision).precision
        model.rescale(math.sqrt(precision))

    def _fit_closed_form(self, examples: Examples) -> tuple[WithinClass, Trial]:
        """Set W to the best whitening for the model's `examples`. Returns the covariance and the start for descent."""
        model, unit = self.model, self.unit
        rows, by_groups = self._rows_to_leave_out(examples)
        sample, found = examples.select(rows), []
        for weights in weightings(self.options.heads or (), examples.x.width, model.counts):
            model.weights = weights
            within = model.within(unit)
            found.append((weights, within, self._search_shrinkage(examples, rows, by_groups, within)))
        bests = [best_trial(trials, sample.num_groups) for *_, trials in found]
        eligible = bests[contenders([each.loss for each in bests], model.counts)]
        best = best_trial(eligible, effective_size(sample.num_groups, model.counts), CHANCE_GAIN)
        model.weights, within, trials = next(each for each, own in zip(found, bests, strict=True) if own is best)
        model.prior_count = best.prior_count
        self._set_metric(within, best, self._directions(within, best) * (unit * math.sqrt(best.precision)))
        self._guess_radius(examples)
        if len(best.own_distances) and model.rank == examples.x.width:
            self._set_radius(best.own_distances * best.precision)
        elif len(sample.x):
            self._measure_radius(sample)
        return within, gentle_trial(trials)

    def _search_shrinkage(
        self, examples: Examples, rows: np.ndarray, by_groups: bool, within: WithinClass
    ) -> list[Trial]:
        """Cross-validate shrinkages of the covariance `within`, by leaving out the `rows` or their groups."""
        model, unit, given = self.model, self.unit, self.options.shrinkage
        means = model.centered(model.means, np.float64) * unit
        if not len(rows) or len(means) < 2:
            return [untested(given or 1.0, means)]
        if by_groups and (test := LeaveGroupsOut(model, examples, rows, unit, self._log_shares())):
            trial = test.trial
        else:
            sample = examples.select(rows)
            x, codes = model.centered(sample.x.read(), np.float64) * unit, model.tensor(sample.codes)
            trial = LeaveOneOut(model.tensor(model.counts), codes, self._log_shares()).trials(within, means, x)
        attempt = partial(trial, shrink_means=self.options.shrink_means)
        is_singular = len(examples.x) - len(means) <= examples.x.width
        return [attempt(given)] if given else search_shrinkage(attempt, is_singular)

    def _descend(
        self,
        train: Examples,
        held: Examples,
        within: WithinClass,
        trial: Trial,
        steps: int,
        learned: list[Tensor] | None = None,
    ) -> list[Tensor] | None:
        """Set W by descent from the `trial`'s whitening, or from what was `learned` so far.

        Returns the weight in the whitened space, then any other parameters. If they are not clearly better on the
        `held` examples, W stays as it is and None is returned.
        """
        model, options = self.model, self.options
        scale = self.unit * math.sqrt(START_PRECISION * trial.precision)
        whitening = scale * within.whitening(trial.shrinkage)
        directions, num_trained = self._trained_first(self._directions(within, trial), whitening)
        weight = directions[:num_trained].float().contiguous() if learned is None else learned[0]
        problem = descent_losses.Problem(model, train, held, whitening.float(), self._log_shares(), self.rng)
        if options.n_neighbors:
            objective = descent_losses.triplets_objective(problem)
        elif options.metric == "trained":
            objective = descent_losses.centroids_objective(problem)
        else:
            objective = descent_losses.means_objective(problem, weight)
        # The weight's rows start at unit length, so this makes the rate a share of a typical entry, whatever D.
        rates = [options.learning_rate / math.sqrt(weight.shape[1]), *[options.learning_rate] * len(objective.extra)]
        start = learned or [weight, *objective.extra]
        check_every = min(100, max(20, len(train.x) // options.batch_size))
        patience = options.patience if len(held.x) else None
        learned, taken, loss = descend(start, rates, objective, steps, check_every, patience)
        model.n_steps += taken
        if len(held.x) and objective.held_out_loss:
            present = torch.linalg.solve(whitening, model.tensor(model.components), left=False)
            if loss > (1 - CHANCE_GAIN / math.sqrt(held.num_groups)) * objective.held_out_loss(present.float()):
                return None
        mixing = torch.cat([learned[0].double(), math.sqrt(UNTRAINED_STRETCH) * directions[len(weight) :]])
        self._set_metric(within, trial, scale * mixing)
        if options.tilt and options.objective == "full":
            tilts = pad(tilt_speeds(model.tensor(model.counts)) * learned[1], (0, len(mixing) - len(weight)))
            model.tilts, model.biases = tilts.cpu().numpy(), 0.5 * tilts.square().sum(1).cpu().numpy()
        return learned

    def _directions(self, within: WithinClass, trial: Trial) -> Tensor:
        model, width = self.model, len(self.model.center)
        means = model.centered(model.means, np.float64) * self.unit
        rank = min(self.options.n_components or width, width)
        return within.leading_directions(trial.shrinkage, means, int(model.counts.sum()), rank)

    def _trained_first(self, directions: Tensor, whitening: Tensor) -> tuple[Tensor, int]:
        """Rotate the orthonormal `directions` [d, D] so that those worth training come first, and count those.

        A direction in which all prototypes agree has no effect on the posteriors. In a kNN vote, every direction
        counts.
        """
        model, prototypes = self.model, self.model.prototypes()
        if model.centroid_counts is not None:
            prototypes = prototypes[model.centroid_counts.ravel() > 0]
        if self.options.n_neighbors or len(prototypes) > len(directions):
            return directions, len(directions)
        differences = model.tensor(prototypes[1:] - prototypes[0]) @ whitening.T @ directions.T
        return torch.linalg.svd(differences).Vh @ directions, len(differences)

    def _set_metric(self, within: WithinClass, trial: Trial, mixing: Tensor) -> None:
        self.model.shrinkage, self.model.mixing = trial.shrinkage, mixing.cpu().numpy()
        self.model.components = (mixing @ within.whitening(trial.shrinkage)).cpu().numpy()

    def _calibrate(self, train: Examples, held: Examples) -> None:
        """Scale W so that the probabilities are calibrated on the `held` examples, after a fit of `train`."""
        model, codes, log_shares = self.model, self.model.tensor(held.codes), self._log_shares()
        if self.options.n_neighbors:  # votes favour the large classes by themselves
            model.gallery, model.gallery_codes, log_shares = model.transform(train.x, np.float32), train.codes, None
        self._measure_radius(held)
        logits = model.reader()(model.project(held.x.read()))
        model.rescale(math.sqrt(calibrate(logits, codes, log_shares, num_groups=held.num_groups).precision))
        if self.options.n_neighbors:  # votes are smoother than the posterior, which no scale of distances can fix
            log_votes = model.reader()(model.project(held.x.read()))(1.0)
            model.sharpness = calibrate(lambda power: power * log_votes, codes, None, None, held.num_groups).precision

    def _log_shares(self) -> Tensor | None:
        """The logarithms of the classes' frequencies, which calibration must include if predictions will use priors."""
        counts = self.model.tensor(self.model.counts)
        return None if self.options.shares is None else (counts / counts.max()).log()

    def _rows_to_leave_out(self, examples: Examples) -> tuple[np.ndarray, bool]:
        """The positions of a sample of the examples to test, and whether whole groups must be left out with them."""
        is_alone = np.bincount(examples.groups)[examples.groups] == 1
        by_groups = bool(is_alone.mean() < MIN_SHARE_ALONE) and len(self.model.classes) > 1
        usable = np.flatnonzero((self.model.counts[examples.codes] > 1) & (is_alone | by_groups))
        limit = min(MAX_LEFT_OUT, num_scored_rows(len(self.model.classes)))
        return usable[sample_rows(len(usable), limit, self.rng)], by_groups

    def _guess_radius(self, examples: Examples) -> None:
        """Set the radius to the examples' spread about the centre, in case no better value can be measured."""
        sample = examples.x[sample_rows(len(examples.x), 500, self.rng)]
        self.model.radius = math.sqrt(self.model.project(sample.read()).square().sum(1).mean()) or 1.0

    def _measure_radius(self, examples: Examples) -> None:
        own_points = self.model.project(self.model.class_points()[examples.codes])
        self._set_radius((self.model.project(examples.x.read()) - own_points).square().sum(1))

    def _set_radius(self, squared: Tensor) -> None:
        """Set the typical distance (radius) and the out-of-distribution limit (reach).

        `squared` [n] are the squared distances of held-out examples to their own classes.
        """
        radius = math.sqrt(squared.mean())
        if radius > 1e-6 * self.model.radius:  # else the examples are duplicates, which measure nothing
            self.model.radius = radius
            if len(squared) >= MIN_ROWS_FOR_REACH:
                margin = 1 + REACH_MARGIN / len(squared)
                self.model.reach = margin * math.sqrt(squared.quantile(REACH_QUANTILE)) / radius

    def _contrast(self, examples: Examples) -> float:
        """How much an example's squared distances to the classes differ, which sets how sure its probabilities are."""
        return float(squared_distances(self.model.project(examples.x.read()), self.model.points()).std(1).mean())
