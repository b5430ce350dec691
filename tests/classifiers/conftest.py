import numpy as np
import pytest

from dist_la.classifiers import LMNN, NCM, NCMC, NCMML

QUICK = {
    "ncm": (NCM, {}),
    "ncmml": (NCMML, {"max_steps": 10}),
    "small-batch": (NCMML, {"n_components": 6, "objective": "small-batch", "max_steps": 10}),
    "ncmc": (NCMC, {"n_centroids": 2, "max_steps": 10}),
    "lmnn": (LMNN, {"max_steps": 5}),
}


@pytest.fixture
def torch_device(device):
    return device


@pytest.fixture(params=QUICK)
def estimator(request, torch_device):
    kind, settings = QUICK[request.param]
    return kind(**settings, device=torch_device)


@pytest.fixture
def blobs():
    """Draws overlapping classes under correlated noise. The seed changes the examples, not the classes."""

    def draw(num_classes=6, per_class=40, width=10, seed=0):
        world, rng = np.random.default_rng(100), np.random.default_rng(seed)
        mixing = np.geomspace(4, 0.3, width)[:, None] * np.linalg.qr(world.normal(size=(width, width)))[0]
        means = world.normal(size=(num_classes, width)) * 1.6 / width**0.5
        y = rng.permutation(np.repeat(np.arange(num_classes), per_class))
        return means[y] + rng.normal(size=(len(y), width)) @ mixing, y

    return draw
