"""Close neighbours: H k-means clusterings of the bank."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
import torch
from torch import Tensor

from dist_la.bank.lloyd import Lloyd, means_of
from dist_la.bank.memory import MemoryBank
from dist_la.errors import UsageError

log = logging.getLogger(__name__)

Backend = Literal["faiss", "sharded"]
Starts = Sequence[Tensor | None]
_WARM_EPOCHS = 4


@dataclass(frozen=True)
class Clustering:
    labels: Tensor  # [H, this rank's rows] int32, stored row by row because the loss reads a row's H labels at once
    sizes: Tensor  # [H, m] rows per cluster, over all ranks


def warm_starts(labels: Tensor, epoch: int) -> Starts:
    """The repeats take turns to start afresh. Always warm, they would slowly come to agree with one another."""
    return [own if (epoch + repeat) % _WARM_EPOCHS else None for repeat, own in enumerate(labels)]


def cluster(
    bank: MemoryBank,
    num_clusters: int,
    repeats: int = 1,
    iterations: int = 20,
    seed: int = 0,
    backend: Backend = "faiss",
    start: Tensor | Starts | None = None,
) -> Clustering:
    """Cluster the bank `repeats` times. Every rank calls this.

    Each repeat starts from random rows, or from where the rows of its clusters in `start`, an earlier result's
    labels, now lie. `faiss` gathers the rows and takes all its `iterations`. `sharded` leaves them where they are,
    and stops when it has converged.
    """
    if not 1 <= num_clusters <= bank.size or repeats < 1 or iterations < 1:
        raise UsageError(
            f"cannot make {repeats} clusterings of {bank.size} rows into {num_clusters} clusters "
            f"in {iterations} iterations"
        )
    if backend not in get_args(Backend):
        raise UsageError(f"the back end must be faiss or sharded, not {backend!r}")
    world, seeds = bank.world, [hash((seed, repeat)) % 2**31 for repeat in range(repeats)]
    starts = [
        each if each is None else each.to(world.device) for each in ([None] * repeats if start is None else start)
    ]
    fit = [
        each.shape == (len(bank.rows),) and not ((each < 0) | (each >= num_clusters)).any()
        for each in starts
        if each is not None
    ]
    if world.any(len(starts) != repeats or not all(fit)):
        shape = [repeats, len(bank.rows)]
        raise UsageError(f"`start` must have the shape {shape}, and labels from 0 to {num_clusters - 1}")
    labels = torch.empty(len(bank.rows), repeats, dtype=torch.int32, device=world.device).T
    with torch.autocast(world.device.type, enabled=False):
        {"faiss": _by_faiss, "sharded": _by_lloyd}[backend](bank, num_clusters, iterations, seeds, starts, labels)
    return Clustering(labels, world.reduce(torch.stack([each.bincount(minlength=num_clusters) for each in labels])))


def _by_lloyd(
    bank: MemoryBank, num_clusters: int, iterations: int, seeds: list[int], starts: Starts, labels: Tensor
) -> None:
    lloyd = Lloyd(bank)
    for seed, start, found in zip(seeds, starts, labels, strict=True):
        found.copy_(lloyd.run(num_clusters, iterations, seed, start))


def _by_faiss(
    bank: MemoryBank, num_clusters: int, iterations: int, seeds: list[int], starts: Starts, labels: Tensor
) -> None:
    """Rank r runs repeats r, r + W, ... on a gathered copy of the rows, which it drops afterwards."""
    world, mine = bank.world, {}
    for repeat, (seed, start) in enumerate(zip(seeds, starts, strict=True)):
        centroids = None if start is None else means_of(bank, start, num_clusters, (seed,)).centroids
        if repeat % world.size == world.rank:
            mine[repeat] = centroids
    rows = _gather_rows(bank, keep=bool(mine))
    done = {
        repeat: _kmeans(rows, num_clusters, iterations, seeds[repeat], mine[repeat], world.device) for repeat in mine
    }
    for repeat, found in enumerate(labels):
        whole = done.pop(repeat) if repeat in done else labels.new_empty(bank.size)
        found.copy_(world.broadcast(whole, source=repeat % world.size)[world.rank :: world.size])


def _gather_rows(bank: MemoryBank, keep: bool) -> np.ndarray:
    """All rows in host memory, or none. They pass through the device one rank's part at a time."""
    world, dim = bank.world, bank.rows.shape[1]
    if world.size == 1:
        return bank.rows.cpu().numpy()
    rows = np.empty((bank.size if keep else 0, dim), dtype=np.float32)
    for source in range(min(world.size, bank.size)):
        count = len(range(source, bank.size, world.size))
        part = world.broadcast(bank.rows if source == world.rank else bank.rows.new_empty(count, dim), source)
        if keep:
            rows[source :: world.size] = part.cpu().numpy()
    return rows


def _kmeans(
    rows: np.ndarray, num_clusters: int, iterations: int, seed: int, centroids: Tensor | None, device: torch.device
) -> Tensor:
    """[N] labels."""
    threads = torch.get_num_threads()
    import faiss  # slow to load, and instance recognition never needs it

    faiss.omp_set_num_threads(threads)
    index = faiss.IndexFlatL2(rows.shape[1])
    if device.type == "cuda" and faiss.get_num_gpus():
        torch.cuda.empty_cache()  # faiss allocates outside torch's pool
        resources = faiss.StandardGpuResources()
        gpu = torch.cuda.current_device() if device.index is None else device.index
        index = faiss.index_cpu_to_gpu(resources, gpu, index)
    elif device.type == "cuda":
        log.warning("this build of faiss sees no GPU, so clustering runs on the CPU")
    kmeans = faiss.Clustering(rows.shape[1], num_clusters)
    kmeans.niter, kmeans.seed = iterations, seed
    # By default faiss silently subsamples above 256 rows per cluster, and prints from C below 39.
    kmeans.min_points_per_centroid, kmeans.max_points_per_centroid = 1, -(-len(rows) // num_clusters)
    if centroids is not None:
        faiss.copy_array_to_vector(centroids.cpu().numpy().ravel(), kmeans.centroids)
    kmeans.train(rows, index)
    return torch.from_numpy(index.search(rows, 1)[1][:, 0]).to(device, torch.int32)
