"""The stretch that keeps known classes from drawing the examples of added ones."""

import numpy as np
import pytest

from dist_la.classifiers import NCMC, NCMML, ncmml


@pytest.mark.parametrize("kind", [NCMML, NCMC])
def test_the_stretch_leaves_known_posteriors_alone_and_favours_added_classes(kind, monkeypatch):
    rng = np.random.default_rng(0)
    y = np.arange(4800) % 8
    x = rng.normal(size=(8, 40))[y] + rng.normal(size=(4800, 40)) * np.linspace(1, 4, 40)
    old, models = y < 6, []
    for most in (1, 2.5):
        monkeypatch.setattr(ncmml, "MAX_STRETCH", most)
        models.append(kind(shrinkage=1, noise=0).fit(x[old], y[old]))  # with no whitening, descent has much to gain
    plain, stretched = models
    np.testing.assert_allclose(stretched.predict_proba(x), plain.predict_proba(x), atol=1e-6)
    assert np.sqrt(np.mean(stretched.nearest_mean_distance(x[old]) ** 2)) == pytest.approx(1, abs=0.1)
    before, after = (model.partial_fit(x[~old], y[~old]).score(x[~old], y[~old]) for model in models)
    assert after > before
