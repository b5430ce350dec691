import pytest
import torch

from dist_la import MemoryBank, cluster
from dist_la.bank.storage import bank_parts, load_bank
from dist_la.errors import UsageError
from dist_la.runtime.checkpoints import save_checkpoint
from tests.support import collectively


def make_rows(size=1001):
    return torch.randn(size, 8, generator=torch.Generator().manual_seed(0))


def clustered(world):
    return cluster(MemoryBank.from_rows(make_rows()), num_clusters=60, repeats=2, seed=5)


def test_clusterings_differ_from_each_other_but_not_by_the_number_of_ranks(capfd):
    whole = clustered(None)
    together = whole.labels[:, :, None] == whole.labels[:, None, :]
    assert not torch.equal(together[0], together[1]) and whole.sizes.sum(dim=1).tolist() == [1001, 1001]
    assert capfd.readouterr().err == ""  # faiss warns from C below 39 rows per cluster
    for rank, part in enumerate(collectively(3, clustered)):
        assert torch.equal(part.labels, whole.labels[:, rank::3]) and torch.equal(part.sizes, whole.sizes)


def test_kmeans_converges_on_all_rows_where_faiss_would_subsample(device):
    bank = MemoryBank.from_rows(make_rows(3000), device)
    (labels,) = cluster(bank, num_clusters=2, iterations=300).labels
    means = torch.stack([bank.rows[labels == label].mean(dim=0) for label in range(2)])
    assert (torch.cdist(bank.rows, means).argmin(dim=1) == labels).float().mean() > 0.999


def test_more_clusters_than_rows_are_refused():
    with pytest.raises(UsageError, match="10 rows into 11"):
        cluster(MemoryBank.from_rows(make_rows(10)), num_clusters=11)


def save(world, folder):
    labels = torch.arange(20, dtype=torch.int32).view(2, 10)[:, world.rank :: world.size]
    return save_checkpoint(folder, 1, {}, bank_parts(MemoryBank.from_rows(make_rows(10)), labels), world)


def load(world, checkpoint):
    bank, labels = load_bank(checkpoint, world)
    return bank.rows, labels


def test_a_bank_saved_as_4_3_3_rows_loads_on_two_ranks(tmp_path):
    checkpoint = collectively(3, save, tmp_path)[0]
    for rank, (rows, labels) in enumerate(collectively(2, load, checkpoint)):
        assert torch.equal(rows, MemoryBank.from_rows(make_rows(10)).rows[rank::2])
        assert torch.equal(labels, torch.arange(20, dtype=torch.int32).view(2, 10)[:, rank::2])
