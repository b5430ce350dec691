"""Invariants 3 and 4: the sharded, tiled loss is the paper's, and its traffic does not grow with the bank."""

import itertools
import math
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from dist_la import MemoryBank, local_aggregation_loss
from dist_la.bank import screen, search
from dist_la.errors import UsageError
from dist_la.runtime import world as world_module
from tests.support import collectively

KINDS = [
    "random",
    "sorted",
    "periodic",
    "one rank's",
    "nearly collapsed",
    "collapsed",
    "k above N",
    "fewer rows than ranks",
]
VARIANTS = [("paper", 1, 1), ("neighbours", 1, 1), ("neighbours", 2, 0.25)]  # the loss, its power, the share searched


def make_problem(kind, size=6007, dim=32, batch=23):
    torch.manual_seed(0)
    size, k = {"k above N": (97, 4096), "fewer rows than ranks": (2, 2)}.get(kind, (size, 200))
    rows = torch.randn(size, dim)
    if kind == "sorted":
        rows = 0.5 * rows + torch.randn(10, dim)[torch.arange(size) * 10 // size]
    if kind == "one rank's":  # with two or three ranks, the first has all the neighbours
        rows[::6] = 0.4 * rows[::6] + 1
    if kind == "periodic":  # the sampled rows are all near the queries, so the floor comes out too high
        rows[::17] = 0.4 * rows[::17] + 1
    if "collapsed" in kind:
        rows = 1 + rows * (0.05 if kind == "nearly collapsed" else 0)
    rows, ids = F.normalize(rows), torch.randint(size, (batch,))
    embeddings = F.normalize((1 if kind in ("periodic", "one rank's") else rows[ids]) + 0.05 * torch.randn(batch, dim))
    return rows, embeddings, ids, torch.randint(min(size, 40), (3, size)), k


def dense_loss(embeddings, ids, rows, labels, background, loss, power):
    """[B], in float64. `background` [B, N] is 1 for a background neighbour."""
    scores = embeddings @ rows.T / 0.07
    shared = (labels[:, ids, None] == labels[:, None, :]).sum(dim=0)
    if loss == "paper":
        weights = scores.exp() * background
        return -((weights * (shared > 0)).sum(dim=1) / weights.sum(dim=1) + 1e-7).log()
    background = background.scatter(1, ids[:, None], 0)
    log_p, pull = (
        scores - (scores.exp() * background).sum(dim=1, keepdim=True).clamp(min=1e-30).log(),
        background * shared**power,
    )
    return -(pull * log_p).sum(dim=1) / pull.sum(dim=1).clamp(min=1e-30)


def fast_losses(world, how):
    screen.TILE, search.DENSE_SCORES[world.device.type] = 10_000, 20_000  # several tiles
    if how == "screened in float32":  # as on a CPU without quick 8-bit products
        search.screen_for = lambda rows, fixed: screen.FloatScreen(rows)
    found = {}
    for kind, (loss, power, share) in itertools.product(KINDS, VARIANTS):
        rows, embeddings, ids, labels, k = (x.to(world.device) if torch.is_tensor(x) else x for x in make_problem(kind))
        bank = MemoryBank.from_rows(rows, search=how.split()[0])
        assert len(bank.rows) == len(rows[world.rank :: world.size])
        own = embeddings.tensor_split(world.size)[world.rank].clone().requires_grad_()
        own_ids, own_labels = ids.tensor_split(world.size)[world.rank], labels[:, world.rank :: world.size]
        subset = bank.subset(share, turn=5)
        with torch.autocast(world.device.type, torch.bfloat16):
            value = local_aggregation_loss(own, own_ids, bank, own_labels, k, loss=loss, power=power, subset=subset)
        value.backward()
        table = bank.nearest(embeddings, k, subset)
        background = rows.new_zeros(len(ids), len(rows))
        background.scatter_add_(1, table.row * world.size + world.rank, table.membership)
        searched = rows.new_zeros(len(rows))
        searched[world.rank :: world.size][subset.local if subset else ...] = 1
        found[kind, loss, power, share] = [
            x.detach().cpu() for x in (value * len(own), own.grad * len(own), background, searched)
        ]
    return found


@pytest.mark.parametrize(
    ("size", "how"), [(1, "auto"), (1, "dense"), (2, "screened in float32"), (3, "auto"), (3, "dense")]
)
def test_fast_path_equals_dense_float64(size, how, real_device):
    if real_device == "cuda" and (size > torch.cuda.device_count() or how != "dense"):
        pytest.skip("GPUs have only the dense search, and each rank needs its own")
    by_rank = collectively(size, fast_losses, how, device=real_device)
    for case in by_rank[0]:
        (_, loss, power, share), (rows, embeddings, ids, labels, k) = case, make_problem(case[0])
        losses, gradients, backgrounds, searched = zip(*(found[case] for found in by_rank), strict=True)
        background, searched = sum(backgrounds).double(), sum(searched).bool()
        rows, embeddings = rows.double(), embeddings.double().requires_grad_()
        k = min(math.ceil(k * share), int(searched.sum()))
        cosines = (embeddings @ rows.T).detach().masked_fill(~searched, -2)
        kth = cosines.topk(k).values[:, -1:]
        assert (background.sum(dim=1) - k).abs().max() < 1e-3 and background.max() <= 1, case
        assert (background[cosines > kth + 1e-6] == 1).all() and not background[cosines < kth - 1e-6].any(), case

        expected = dense_loss(embeddings, ids, rows, labels, background, loss, power).sum()
        expected.backward()
        assert abs(sum(losses) - expected) / len(ids) < 1e-4, case
        assert (torch.cat(gradients) - embeddings.grad).norm() <= 1e-3 * embeddings.grad.norm() + 1e-4, case


def test_all_rows_are_scored_only_when_the_floor_fails(monkeypatch):
    calls, score_all = [], search._score_all
    monkeypatch.setattr(search, "_score_all", lambda *args: calls.append(kind) or score_all(*args))
    for kind in ["random", "sorted", "periodic", "collapsed"]:
        rows, embeddings, _, _, k = make_problem(kind)
        MemoryBank.from_rows(rows).nearest(embeddings, k)
    assert calls == ["periodic", "collapsed"]


def test_subsets_take_turns_through_the_bank_and_favour_no_interleaved_class():
    bank = MemoryBank.from_rows(torch.ones(8000, 2))
    subsets = torch.stack([bank.subset(1 / 8, turn).local for turn in range(3, 11)])
    assert torch.equal(subsets.flatten().sort().values, torch.arange(8000))
    assert all(torch.bincount(subset % 8, minlength=8).min() > 100 for subset in subsets)


def weighted_step(world):
    rows, embeddings, ids, labels, k = make_problem("random", batch=6)
    weights = torch.tensor([1.0, 1, 1, 1, 0, 0])  # the last of three ranks has only padding
    embeddings[4:] = torch.nan
    bank, part = MemoryBank.from_rows(rows), slice(2 * world.rank, 2 * world.rank + 2)
    own = embeddings[part].clone().requires_grad_()
    loss = local_aggregation_loss(own, ids[part], bank, labels[:, world.rank :: 3], k, weights=weights[part])
    loss.backward()
    bank.update(ids[part], own, weights=weights[part])
    return loss.detach(), own.grad, bank.rows


def test_padding_reaches_neither_the_loss_nor_the_bank():
    losses, gradients, parts = zip(*collectively(3, weighted_step), strict=True)
    rows, embeddings, ids, labels, k = make_problem("random", batch=6)
    real, ids = embeddings[:4].clone().requires_grad_(), ids[:4]
    expected = local_aggregation_loss(real, ids, MemoryBank.from_rows(rows), labels, k)
    expected.backward()
    torch.testing.assert_close(sum(losses) / 3, expected)
    torch.testing.assert_close(torch.cat(gradients) / 3, F.pad(real.grad, (0, 0, 0, 2)))
    rows[ids] = F.normalize(0.5 * rows[ids] + 0.5 * real.detach())
    for rank, part in enumerate(parts):
        torch.testing.assert_close(part, rows[rank::3])


def traffic(world):
    sent, by_size = [], []

    def counting(send, *args, **options):
        sent.extend(tensor.nbytes for tensor in args if torch.is_tensor(tensor))
        return send(*args, **options)

    for name in ("all_reduce", "broadcast", "all_to_all_single", "all_gather_object"):
        setattr(dist, name, partial(counting, getattr(dist, name)))
    world_module._all_gather_flat = partial(counting, world_module._all_gather_flat)
    for size in (5000, 50_000):
        rows, embeddings, ids, labels, k = make_problem("random", size)
        bank = MemoryBank.from_rows(rows)
        assert bank.rows.untyped_storage().nbytes() == rows.nbytes // 2  # no view of the whole
        sent.clear()
        local_aggregation_loss(embeddings, ids, bank, labels[:, world.rank :: 2], k)
        bank.update(ids, embeddings)
        by_size.append(sum(sent))
    return by_size


def test_traffic_does_not_grow_with_the_bank():
    for small, large in collectively(2, traffic):
        assert 0 < small == large < 46 * 6000  # bytes, for 46 queries


def test_no_close_neighbour_gives_the_papers_constant_and_no_gradient():
    rows = make_problem("random")[0]
    away = (-rows[:2]).requires_grad_()
    loss = local_aggregation_loss(away, [0, 1], MemoryBank.from_rows(rows), torch.arange(len(rows))[None], k=50)
    loss.backward()
    assert loss.item() == pytest.approx(16.118, abs=1e-3) and not away.grad.any()


def test_pulling_each_neighbour_costs_nothing_where_only_the_own_row_is_close():
    rows = make_problem("random")[0]
    own, bank = rows[:2].clone().requires_grad_(), MemoryBank.from_rows(rows)
    for k in (1, 50):
        loss = local_aggregation_loss(own, [0, 1], bank, torch.arange(len(rows))[None], k, loss="neighbours")
        loss.backward()
        assert loss.item() == 0 and not own.grad.any()


@pytest.mark.parametrize(
    ("embeddings", "ids", "words"),
    [(torch.full((1, 4), torch.nan), [0], "not finite"), (torch.ones(1, 4), [0], "unit length"),
     (torch.eye(4)[:1], [4], "between 0 and 3"), (torch.eye(5)[:1], [0], r"\[b, 4\]")],
)  # fmt: skip
def test_bad_embeddings_never_reach_the_bank(embeddings, ids, words):
    bank = MemoryBank.from_rows(torch.eye(4))
    with pytest.raises(UsageError, match=words):
        bank.update(ids, embeddings)
    assert torch.equal(bank.rows, torch.eye(4))


def test_a_bank_from_a_read_only_memory_map(tmp_path):
    np.save(tmp_path / "rows.npy", 3 * np.eye(4))
    bank = MemoryBank.from_rows(np.load(tmp_path / "rows.npy", mmap_mode="r"))
    bank.update([0, 0], torch.eye(4)[1:3], mix=1)
    torch.testing.assert_close(bank.rows[:2], torch.tensor([[0, 0.5**0.5, 0.5**0.5, 0], [0, 1, 0, 0]]))
