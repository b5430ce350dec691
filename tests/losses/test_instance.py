"""The instance terms against their formulas in float64, with autograd's gradients."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from dist_la import MemoryBank
from dist_la.losses.instance import InstanceScores
from dist_la.losses.views import view_contrast
from tests.support import collectively


def make_problem():
    torch.manual_seed(0)
    rows, first, second = (F.normalize(torch.randn(size, 8)) for size in (211, 7, 7))
    return rows, first, second, torch.randperm(211)[:7], torch.randint(211, (50,))


def summed(terms, queries, world):
    """The values [V, B] and gradients [V, B, D] of the real images."""
    return [world.reduce(each.contiguous())[:, queries.weights > 0] for each in (terms.values, terms.gradients)]


def sharded(world):
    rows, first, second, ids, negatives = make_problem()
    bank = MemoryBank.from_rows(rows)
    first, second, ids = (each.tensor_split(world.size)[world.rank] for each in (first, second, ids))
    queries = bank.gather(torch.stack([first, second]), ids)
    scores = InstanceScores(queries, bank, negatives, 0.07)
    log_partitions = [scores.log_partition(torch.tensor(before).double(), 0.9) for before in (math.nan, 14.0)]
    terms = scores.nce(log_partitions[0]), scores.info_nce(), view_contrast(queries, 0.2)
    return log_partitions, *(summed(each, queries, world) for each in terms)


def assert_matches(got, values, *views):
    gradients = torch.stack(torch.autograd.grad(values.sum(), views, retain_graph=True))
    torch.testing.assert_close(got[0].flatten().double(), values, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(got[1].double(), gradients, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("size", [1, 3])
def test_sharded_terms_equal_the_formulas(size):
    log_partitions, got_nce, got_info_nce, got_views = collectively(size, sharded)[-1]
    rows, first, second, ids, negatives = make_problem()
    rows, first, second = rows.double(), first.double().requires_grad_(), second.double().requires_grad_()
    own, others = ((first * rows[ids]).sum(dim=1) / 0.07).exp(), (first @ rows[negatives].T / 0.07).exp()

    partition, c = 211 * others.mean().item(), 50 / 211
    assert [each.exp().item() for each in log_partitions] == pytest.approx(
        [partition, 0.9 * math.exp(14) + 0.1 * partition], rel=1e-4
    )
    p_own, p_others = own / partition, others / partition
    assert_matches(got_nce, -(p_own / (p_own + c)).log() - (c / (p_others + c)).log().sum(dim=1), first)
    assert_matches(got_info_nce, -(own / (own + others.sum(dim=1))).log(), first)

    views = torch.cat([first, second])
    scores = (views @ views.T / 0.2).masked_fill(torch.eye(14, dtype=torch.bool), -torch.inf)
    values = F.cross_entropy(scores, torch.arange(14).roll(7), reduction="none")
    assert_matches(got_views, values, first, second)


def three_views(world, size):
    torch.manual_seed(0)
    views, bank = F.normalize(torch.randn(3, size, 8), dim=2), MemoryBank.from_rows(torch.randn(9, 8))
    own = torch.arange(size).tensor_split(world.size)[world.rank]
    queries = bank.gather(views[:, own], own)
    return views, summed(view_contrast(queries, 0.2), queries, world)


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
    torch.testing.assert_close(got[0].double(), values, rtol=0, atol=1e-4)
    (gradients,) = torch.autograd.grad(values.sum(), views)
    torch.testing.assert_close(got[1].double(), gradients, rtol=0, atol=1e-4)
