"""Close neighbours: H k-means clusterings of the bank by faiss, dealt to the ranks."""

import logging
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dist_la.bank.memory import MemoryBank
from dist_la.errors import UsageError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Clustering:
    labels: Tensor  # [H, this rank's rows] int32, stored row by row because the loss reads a row's H labels at once
    sizes: Tensor  # [H, m] rows per cluster, over all ranks


def cluster(bank: MemoryBank, num_clusters: int, repeats: int = 1, iterations: int = 20, seed: int = 0) -> Clustering:
    """Cluster the bank `repeats` times from random rows. Every rank calls this.

    Rank r runs repeats r, r + W, ... on a gathered copy of the rows, which it drops afterwards.
    The result does not depend on the number of ranks.
    """
    if not 1 <= num_clusters <= bank.size or repeats < 1:
        raise UsageError(f"cannot make {repeats} clusterings of {bank.size} rows into {num_clusters} clusters")
    world = bank.world
    rows = _gather_rows(bank, keep=world.rank < repeats)
    mine = {
        repeat: _kmeans(rows, num_clusters, iterations, hash((seed, repeat)) % 2**31, world.device)
        for repeat in range(world.rank, repeats, world.size)
    }
    labels = torch.empty(len(bank.rows), repeats, dtype=torch.int32, device=world.device)
    sizes = []
    for repeat in range(repeats):
        whole = mine.pop(repeat) if repeat in mine else labels.new_empty(bank.size)
        world.broadcast(whole, source=repeat % world.size)
        labels[:, repeat] = whole[world.rank :: world.size]
        sizes.append(torch.bincount(whole, minlength=num_clusters))
    return Clustering(labels.T, torch.stack(sizes))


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


def _kmeans(rows: np.ndarray, num_clusters: int, iterations: int, seed: int, device: torch.device) -> Tensor:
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
    kmeans.train(rows, index)
    return torch.from_numpy(index.search(rows, 1)[1][:, 0]).to(device, torch.int32)
