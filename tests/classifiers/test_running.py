import numpy as np
import pytest
import torch

from dist_la.classifiers import NCMML
from dist_la.classifiers.running import RunningMeans


def correlated(count, seed):
    """Five overlapping classes in 30 correlated features, far from the origin."""
    fixed, rng = np.random.default_rng(0), np.random.default_rng(seed)
    means, mixing, codes = 0.3 * fixed.normal(size=(5, 30)), fixed.normal(size=(30, 30)), np.arange(count) * 5 // count
    return ((means[codes] + rng.normal(size=(count, 30))) @ mixing + 50).astype(np.float32), codes


def streamed(x, codes, batch):
    means, lots = RunningMeans(30, 1000, torch.device("cpu")), np.random.default_rng(1).permutation(len(x))
    for start in range(0, len(x), batch):
        means.add(*(each[start : start + batch] for each in (x, codes, lots)))
    return means.estimator()


@pytest.mark.parametrize("batch", [7, 600])
def test_a_stream_gives_the_closed_form_of_all_its_examples_at_once(batch):
    (x, codes), (tested, _) = correlated(600, 1), correlated(500, 2)
    running = streamed(x, codes, batch)
    at_once = NCMML(max_steps=0, shrinkage=running.shrinkage_).fit(x, codes)
    np.testing.assert_allclose(running.predict_proba(tested), at_once.predict_proba(tested), atol=0.01)


def test_new_examples_bear_out_the_probabilities():
    (x, codes), (tested, truth) = correlated(300, 1), correlated(5000, 2)
    probabilities = streamed(x, codes, 10).predict_proba(tested)
    accuracy = (probabilities.argmax(axis=1) == truth).mean()
    assert 0.4 < accuracy < 0.8 and probabilities.max(axis=1).mean() == pytest.approx(accuracy, abs=0.06)
