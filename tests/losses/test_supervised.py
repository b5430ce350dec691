import math
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from dist_la.bank.queries import Queries
from dist_la.losses.supervised import class_contrast, class_targets, supervised_contrast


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


@pytest.mark.parametrize("num_views", [1, 2])
@pytest.mark.parametrize("bounds", [(0, 9), (0, 2, 2, 9)], ids=["one rank", "three ranks"])
def test_the_ranks_parts_add_up_to_the_formula_over_the_real_labelled_images(num_views, bounds, device):
    torch.manual_seed(0)
    classes, weights = torch.tensor([0, 1, -1, 0, 1, 2, -1, 0, 1]), torch.tensor([1.0] * 8 + [0])
    z = F.normalize(torch.randn(num_views, 9, 5, dtype=torch.float64), dim=2).requires_grad_()
    counted = (classes >= 0) & (weights > 0)
    num_anchors = 6 * num_views - (num_views == 1)  # a single view of class 2 has no positive
    plain = num_anchors * as_loops(z[:, counted].flatten(0, 1), classes[counted].repeat(num_views), 0.1)

    given = [each.to(device) for each in (z.detach().float(), torch.arange(9), weights)]
    ranks = [Queries(*given, slice(*ends), None, None) for ends in pairwise(bounds)]
    parts = [class_contrast(queries, classes.to(device), 0.1) for queries in ranks]
    assert math.isclose(sum(part.values.sum() for part in parts).item(), plain.item(), rel_tol=1e-5)
    gradient = sum(part.gradients for part in parts).cpu().double()
    torch.testing.assert_close(gradient, torch.autograd.grad(plain, z)[0], atol=1e-4, rtol=1e-4)


def test_the_ranks_parts_of_the_cross_entropy_add_up_to_torchs(device):
    torch.manual_seed(0)
    classes, weights = torch.tensor([0, 1, -1, 2, 1]), torch.tensor([1.0] * 4 + [0])
    z, targets = (F.normalize(torch.randn(*shape, 6, dtype=torch.float64), dim=-1) for shape in ((2, 5), (3,)))
    logits = z.requires_grad_() @ targets.T / 0.1
    plain = F.cross_entropy(logits.mT, classes.expand(2, -1), ignore_index=-1, reduction="none")

    given = [each.to(device) for each in (z.detach().float(), torch.arange(5), weights)]
    ranks = [Queries(*given, mine, None, None) for mine in (slice(0, 2), slice(2, 5))]
    parts = [class_targets(queries, classes.to(device), targets.float().to(device), 0.1) for queries in ranks]
    found = [sum(getattr(part, name) for part in parts).cpu().double() for name in ("values", "gradients")]
    torch.testing.assert_close(found, [plain, *torch.autograd.grad((plain * weights).sum(), z)], atol=1e-4, rtol=1e-4)
