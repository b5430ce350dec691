"""The instance terms against their formulas in float64, with autograd's gradients."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from dist_la import MemoryBank
from dist_la.losses.instance import estimate_log_partition, info_nce, nce
from dist_la.losses.views import view_contrast
from tests.support import collectively


def make_problem():
    torch.manual_seed(0)
    rows, first, second = (F.normalize(torch.randn(size, 8)) for size in (211, 7, 7))
    return rows, first, second, torch.randperm(211)[:7], torch.randint(211, (50,))


def sharded(world):
    rows, first, second, ids, negatives = make_problem()
    bank = MemoryBank.from_rows(rows)
    first, second, ids = (each.tensor_split(world.size)[world.rank] for each in (first, second, ids))
    queries = bank.gather(first, ids)
    log_partition = estimate_log_partition(queries, bank, negatives, 0.07)
    views = view_contrast(bank.gather_views(torch.stack([first, second]), ids), 0.2, world)
    return (
        log_partition,
        nce(queries, bank, negatives, 0.07, log_partition),
        info_nce(queries, bank, negatives, 0.07),
        views,
    )


def assert_matches(terms, values, embeddings, total=None):
    (gradients,) = torch.autograd.grad(values.sum() if total is None else total, embeddings, retain_graph=True)
    torch.testing.assert_close(terms.values.double(), values, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(terms.gradients.double(), gradients, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("size", [1, 3])
def test_sharded_terms_equal_the_formulas(size):
    log_partition, got_nce, got_info_nce, got_views = collectively(size, sharded)[-1]
    rows, first, second, ids, negatives = make_problem()
    rows, first, second = rows.double(), first.double().requires_grad_(), second.double().requires_grad_()
    own, others = ((first * rows[ids]).sum(dim=1) / 0.07).exp(), (first @ rows[negatives].T / 0.07).exp()

    partition, c = 211 * others.mean().item(), 50 / 211
    assert log_partition == pytest.approx(math.log(partition), abs=1e-4)
    p_own, p_others = own / partition, others / partition
    assert_matches(got_nce, -(p_own / (p_own + c)).log() - (c / (p_others + c)).log().sum(dim=1), first)
    assert_matches(got_info_nce, -(own / (own + others.sum(dim=1))).log(), first)

    views = torch.cat([first, second])
    scores = (views @ views.T / 0.2).masked_fill(torch.eye(14, dtype=torch.bool), -torch.inf)
    values = F.cross_entropy(scores, torch.arange(14).roll(7), reduction="none")
    assert_matches(got_views[0], values[:7], first, values.sum())
    assert_matches(got_views[1], values[7:], second, values.sum())


def three_views(world, size):
    torch.manual_seed(0)
    views, bank = F.normalize(torch.randn(3, size, 8), dim=2), MemoryBank.from_rows(torch.randn(9, 8))
    own = torch.arange(size).tensor_split(world.size)[world.rank]
    return views, view_contrast(bank.gather_views(views[:, own], own), 0.2, world)


@pytest.mark.parametrize("size", [1, 5])
def test_more_views_equal_the_formula_as_loops(size):
    views, got = collectively(2, three_views, size)[1]
    views, values = views.double().requires_grad_(), torch.zeros(3, size, dtype=torch.float64)
    for view, image, partner in itertools.product(range(3), range(size), range(3)):
        weights = (views @ views[view, image] / 0.2).exp()
        negatives = weights.sum() - weights[:, image].sum()
        values[view, image] -= (
            (partner != view) / 2 * (weights[partner, image] / (weights[partner, image] + negatives)).log()
        )
    torch.testing.assert_close(torch.stack([terms.values for terms in got]).double(), values, rtol=0, atol=1e-4)
    (gradients,) = torch.autograd.grad(values.sum(), views)
    torch.testing.assert_close(torch.stack([terms.gradients for terms in got]).double(), gradients, rtol=0, atol=1e-4)
