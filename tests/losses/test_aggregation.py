"""Invariants 3 and 4: the sharded, tiled loss is the paper's, and its traffic does not grow with the bank."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from dist_la import MemoryBank, local_aggregation_loss
from dist_la.bank import memory, screen, search
from dist_la.errors import UsageError
from tests.support import collectively

KINDS = ["random", "sorted", "periodic", "nearly collapsed", "collapsed", "k above N", "fewer rows than ranks"]


def make_problem(kind, size=6007, dim=32, batch=23):
    torch.manual_seed(0)
    size, k = {"k above N": (97, 4096), "fewer rows than ranks": (2, 2)}.get(kind, (size, 200))
    rows = torch.randn(size, dim)
    if kind == "sorted":
        rows = 0.5 * rows + torch.randn(10, dim)[torch.arange(size) * 10 // size]
    if kind == "periodic":  # the sampled rows are all near the queries, so the floor comes out too high
        rows[::17] = 0.4 * rows[::17] + 1
    if "collapsed" in kind:
        rows = 1 + rows * (0.05 if kind == "nearly collapsed" else 0)
    rows, ids = F.normalize(rows), torch.randint(size, (batch,))
    embeddings = F.normalize((1 if kind == "periodic" else rows[ids]) + 0.05 * torch.randn(batch, dim))
    return rows, embeddings, ids, torch.randint(min(size, 40), (3, size)), k


def dense_loss(embeddings, ids, rows, labels, background):
    """[B], in float64. `background` is a mask [B, N]."""
    weights = (embeddings @ rows.T / 0.07).exp() * background
    close = (labels[:, ids, None] == labels[:, None, :]).any(dim=0)
    return -((weights * close).sum(dim=1) / weights.sum(dim=1) + 1e-7).log()


def fast_losses(world, dtype):
    screen.TILE["cpu"] = 10_000  # several tiles
    if dtype:  # the screens of other hardware
        memory.screen_for = partial(screen.FloatScreen, dtype=dtype)
    found = {}
    for kind in KINDS:
        rows, embeddings, ids, labels, k = (x.to(world.device) if torch.is_tensor(x) else x for x in make_problem(kind))
        bank = MemoryBank.from_rows(rows)
        assert len(bank.rows) == len(rows[world.rank :: world.size])
        own = embeddings.tensor_split(world.size)[world.rank].clone().requires_grad_()
        own_ids, own_labels = ids.tensor_split(world.size)[world.rank], labels[:, world.rank :: world.size]
        with torch.autocast(world.device.type, torch.bfloat16):
            loss = local_aggregation_loss(own, own_ids, bank, own_labels, k)
        loss.backward()
        pairs = bank.nearest(embeddings, k)
        rows_found = pairs.row * world.size + world.rank
        found[kind] = [x.detach().cpu() for x in (loss * len(own), own.grad * len(own), pairs.query, rows_found)]
    return found


@pytest.mark.parametrize(("size", "dtype"), [(1, None), (1, torch.float32), (2, torch.float16), (3, None)])
def test_fast_path_equals_dense_float64(size, dtype, device):
    if device == "cuda" and size > torch.cuda.device_count():
        pytest.skip("too few GPUs")
    by_rank = collectively(size, fast_losses, dtype, device=device)
    for kind in KINDS:
        rows, embeddings, ids, labels, k = make_problem(kind)
        losses, gradients, queries, neighbours = zip(*(found[kind] for found in by_rank), strict=True)
        rows, embeddings, k = rows.double(), embeddings.double().requires_grad_(), min(k, len(rows))
        cosines = (embeddings @ rows.T).detach()
        background = torch.zeros_like(cosines, dtype=torch.bool)
        background[torch.cat(queries), torch.cat(neighbours)] = True
        kth = cosines.topk(k).values[:, -1:]
        assert sum(map(len, queries)) == k * len(ids) and (background.sum(dim=1) == k).all(), kind
        assert background[cosines > kth + 1e-6].all() and not background[cosines < kth - 1e-6].any(), kind

        expected = dense_loss(embeddings, ids, rows, labels, background).sum()
        expected.backward()
        assert abs(sum(losses) - expected) / len(ids) < 1e-4, kind
        assert (torch.cat(gradients) - embeddings.grad).norm() <= 1e-3 * embeddings.grad.norm() + 1e-4, kind


def test_the_plain_top_k_only_takes_over_when_the_floor_fails(monkeypatch):
    calls, top = [], search._top
    monkeypatch.setattr(search, "_top", lambda *args: calls.append(kind) or top(*args))
    for kind in ["random", "sorted", "periodic", "collapsed"]:
        rows, embeddings, _, _, k = make_problem(kind)
        MemoryBank.from_rows(rows).nearest(embeddings, k)
    assert calls == ["periodic", "collapsed"]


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

    for name in ("all_reduce", "all_gather", "broadcast", "all_to_all_single", "all_gather_object"):
        setattr(dist, name, partial(counting, getattr(dist, name)))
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
        assert 0 < small == large < 46 * 4096  # bytes, for 46 queries


def test_no_close_neighbour_gives_the_papers_constant_and_no_gradient():
    rows = make_problem("random")[0]
    away = (-rows[:2]).requires_grad_()
    loss = local_aggregation_loss(away, [0, 1], MemoryBank.from_rows(rows), torch.arange(len(rows))[None], k=50)
    loss.backward()
    assert loss.item() == pytest.approx(16.118, abs=1e-3) and not away.grad.any()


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
