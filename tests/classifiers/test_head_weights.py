"""The labels decide which of an adapter's heads count."""

import numpy as np
import pytest

from dist_la.classifiers import NCMML, load_estimator, save_estimator
from dist_la.errors import UsageError

HEADS = (60, 60)


def examples(count, telling, seed=0):
    """Two heads and 20 other features. The classes differ in the columns `telling`, and any other head is noise."""
    y = np.arange(count) % 4
    x = np.random.default_rng(seed).normal(size=(count, 140))
    x[:, :120] *= 2
    x[:, telling] += 0.7 * np.random.default_rng(9).normal(size=(4, 140))[y][:, telling]
    return x, y


@pytest.mark.parametrize("groups", [None, np.arange(60) // 8])
@pytest.mark.parametrize(
    ("telling", "used"), [(slice(120, None), [False, False]), (slice(60), [True, False]), (slice(120), [True, True])]
)
def test_only_heads_that_tell_the_classes_apart_count(telling, used, groups):
    model = NCMML(heads=HEADS).fit(*examples(60, telling), groups=groups)
    assert (model.weights_[[0, 60]] >= 1).tolist() == used


def test_heads_that_miss_the_classes_cost_no_accuracy():
    train, test = examples(40, slice(120, None)), examples(2000, slice(120, None), seed=1)
    alone = NCMML().fit(train[0][:, 120:], train[1]).score(test[0][:, 120:], test[1])
    assert NCMML(heads=HEADS).fit(*train).score(*test) > alone - 0.01 > NCMML().fit(*train).score(*test) + 0.03


def test_a_few_labels_overrule_the_heads_only_if_those_are_no_better_than_guessing():
    x, y = examples(28, slice(120, None))
    x[:, :120] *= 5
    assert NCMML(heads=HEADS).fit(x, y).weights_[:120].max() < 1
    x, y = examples(28, slice(None))
    x[:, 120:] += 9 * np.eye(4, 20)[y]  # the other features alone would do better
    x[:, :120] += 9 * np.eye(4, 120)[y]
    assert (NCMML(heads=HEADS).fit(x, y).weights_ == 1).all()


def test_three_examples_of_a_rare_class_do_not_overrule_the_heads_by_chance():
    is_rare = np.arange(103) < 3
    for seed in range(20):
        x = np.random.default_rng(seed).normal(size=(103, 36)) + is_rare[:, None]  # every column tells as much
        assert (NCMML(heads=(8, 8), shares={False: 100, True: 3}).fit(x, is_rare).weights_ == 1).all()


def test_many_labels_do_without_the_heads():
    assert NCMML(heads=HEADS).fit(*examples(1000, slice(None))).weights_[:120].max() < 1


def test_a_saved_estimator_keeps_the_weights_through_an_update(tmp_path):
    x, y = examples(600, slice(120, None))
    model = NCMML(heads=HEADS, shrinkage=0.5).fit(x[y < 3][:60], y[y < 3][:60]).drop_examples()
    save_estimator(model, tmp_path / "model")
    updated = load_estimator(tmp_path / "model").partial_fit(x[y == 3][:20], y[y == 3][:20])
    lengths = np.linalg.norm(updated.components_, axis=0)
    assert lengths[:120].max() < 0.1 * lengths[120:].min() and updated.score(x, y) > 0.9


def test_heads_that_leave_no_other_feature_are_refused():
    with pytest.raises(UsageError, match="leaves none of the 140"):
        NCMML(heads=(70, 70)).fit(*examples(20, slice(9)))
