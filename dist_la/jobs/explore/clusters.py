"""`dist-la clusters`"""

import logging
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import PositiveInt

from dist_la.bank.clustering import cluster
from dist_la.bank.lloyd import means_of
from dist_la.config import Location
from dist_la.encoders.stored_run import StoredRun
from dist_la.jobs.explore.settings import RunSettings
from dist_la.runtime.context import Context
from dist_la.runtime.watchdog import enter_phase
from dist_la.storage.tables import write_table

log = logging.getLogger(__name__)


class ClusterSettings(RunSettings):
    out: Location | None = None
    """The CSV file to write; by default clusters.csv in the run folder."""
    num_clusters: PositiveInt | None = None
    """Cluster the bank anew into this many. By default the run's latest clustering, if it has one."""


def check(settings: ClusterSettings, context: Context) -> StoredRun:
    return StoredRun(settings.run, settings.data, context.world)


def run(settings: ClusterSettings, context: Context) -> list[dict[str, Any]]:
    """Cluster by cluster, the most typical images first. With its `label` column filled in, the file is a source."""
    run = check(settings, context)
    bank, index, labels = run.bank, run.train, run.clusters
    enter_phase("clustering", unbounded=True)
    count = settings.num_clusters or min(run.state["settings"]["clustering"]["num_clusters"], bank.size)
    if settings.num_clusters or labels is None:
        count = settings.num_clusters or min(count, max(1, bank.size // 10))
        (labels,) = cluster(bank, count, seed=settings.seed, backend="sharded").labels
    centres = F.normalize(means_of(bank, labels, count, (settings.seed,)).centroids)
    parts = zip(bank.rows.split(1 << 16), labels.split(1 << 16), strict=True)
    cosines = torch.cat([(rows * centres[own]).sum(dim=1) for rows, own in parts]).cpu().numpy()
    numbers = labels.cpu().numpy()
    rows = [
        [index.key(id), numbers[id], round(float(cosines[id]), 4), index.class_name(id)]
        for id in np.lexsort((-cosines, numbers)).tolist()
    ]
    out = settings.out or run.checkpoint.parents[1] / "clusters.csv"
    write_table(out, header := ["key", "cluster", "cosine", "label"], rows, "clusters")
    log.info("wrote %d images in %d clusters to %s", len(rows), len(np.unique(numbers)), out)
    return [dict(zip(header, row, strict=True)) for row in rows]
