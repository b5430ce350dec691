import math

import pytest
import torch
import torch.nn.functional as F

from dist_la.losses.supervised import supervised_contrast


def as_loops(z, labels, temperature):
    terms = []
    for i in range(len(z)):
        others = [j for j in range(len(z)) if j != i]
        total = sum((z[i] @ z[j] / temperature).exp() for j in others)
        if positives := [p for p in others if labels[p] == labels[i]]:
            terms.append(-sum(((z[i] @ z[p] / temperature).exp() / total).log() for p in positives) / len(positives))
    return sum(terms) / len(terms)


@pytest.mark.parametrize("labels", [[0, 1, 2, 0, 1, 2], [0, 0, 0, 1, 2, 2, 3], [5, 5]], ids=["pairs", "lone", "two"])
def test_the_loss_and_its_gradient_equal_the_formula(labels, device):
    torch.manual_seed(0)
    z = F.normalize(torch.randn(len(labels), 5, dtype=torch.float64)).to(device).requires_grad_()
    ours, plain = supervised_contrast(z, torch.tensor(labels, device=device), 0.1), as_loops(z, labels, 0.1)
    assert math.isclose(ours.item(), plain.item(), abs_tol=1e-10)
    torch.testing.assert_close(*(torch.autograd.grad(loss, z) for loss in (ours, plain)))


@pytest.mark.parametrize("size", [1, 3])
def test_without_any_positive_there_is_no_loss_and_no_gradient(size):
    z = F.normalize(torch.randn(size, 5)).requires_grad_()
    loss = supervised_contrast(z, torch.arange(size), 0.1)
    assert loss == 0 and not torch.autograd.grad(loss, z)[0].any()
