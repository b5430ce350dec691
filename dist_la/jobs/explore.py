"""`dist-la neighbours` and `dist-la clusters`: look into a run's training images."""

import filecmp
import logging
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor

from dist_la.bank.clustering import cluster
from dist_la.bank.lloyd import means_of
from dist_la.config import JobSettings, Location
from dist_la.data.images import Unreadable, decode
from dist_la.encoders.encoder import EMBEDDING
from dist_la.encoders.extractor import Extractor
from dist_la.encoders.stored_run import MovedData, StoredRun
from dist_la.errors import UsageError
from dist_la.runtime.launch import alone
from dist_la.runtime.watchdog import enter_phase
from dist_la.storage.tables import write_table

log = logging.getLogger(__name__)
_CANDIDATES = 100


class _RunSettings(JobSettings):
    run: Location
    """A run folder of `train`, or one of its checkpoints."""
    data: MovedData


class NeighbourSettings(_RunSettings):
    image: tuple[Location, ...]
    """Image files."""
    top: int = Field(10, ge=1, le=10_000)
    """How many training images to list for each."""
    out: Location | None = None
    """A CSV file to write the list to as well."""


class ClusterSettings(_RunSettings):
    out: Location | None = None
    """The CSV file to write; by default clusters.csv in the run folder."""
    num_clusters: PositiveInt | None = None
    """Cluster the bank anew into this many. By default the run's latest clustering, if it has one."""


def neighbours(settings: NeighbourSettings) -> None:
    """The bank finds candidates. Its rows are averages of old views, so the candidates are embedded again to rank."""
    with alone(settings) as world:
        run = StoredRun(settings.run, settings.data, world)
        queries = torch.cat([_embed_file(run, path) for path in settings.image])
        _, candidates = run.nearest(queries, max(_CANDIDATES, 3 * settings.top))
        ids, vectors = Extractor(run.encoder, world).extract(run.train, [EMBEDDING], np.unique(candidates))
    rows = []
    for path, query in zip(settings.image, queries, strict=True):
        print(_printable(str(path)))
        cosines, places = (vectors[EMBEDDING] @ query).topk(min(settings.top, len(ids)))
        for rank, (cosine, id) in enumerate(zip(cosines.tolist(), ids[places].tolist(), strict=True), 1):
            rows.append([str(path), rank, round(cosine, 4), run.train.key(id), run.train.class_name(id)])
            print(f"  {cosine:6.3f}  {_printable(run.train.key(id))}")
    if settings.out:
        _write_new(settings.out, ["image", "rank", "cosine", "key", "label"], rows)


@torch.no_grad()
def _embed_file(run: StoredRun, path: Path) -> Tensor:
    try:
        image = decode(path.read_bytes())
    except (OSError, Unreadable) as error:
        raise UsageError(f"cannot read {path}: {error}") from None
    return run.encoder.embed(run.encoder.transform(image)[None].to(run.world.device))


def _printable(name: str) -> str:
    return name if name.isprintable() else ascii(name)


def clusters(settings: ClusterSettings) -> None:
    """Cluster by cluster, the most typical images first. With its `label` column filled in, the file is a source."""
    with alone(settings) as world:
        run = StoredRun(settings.run, settings.data, world)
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
    _write_new(out, ["key", "cluster", "cosine", "label"], rows)
    log.info("wrote %d images in %d clusters to %s", len(rows), len(np.unique(numbers)), out)


def _write_new(path: Path, header: list[str], rows: list[list[object]]) -> None:
    """Someone may have spent days typing labels into the file that is there."""
    if not path.exists():
        write_table(path, header, rows)
        return
    with TemporaryDirectory() as folder:
        write_table(wanted := Path(folder, "wanted.csv"), header, rows)
        if not filecmp.cmp(path, wanted, shallow=False):
            raise UsageError(f"{path} exists and holds something else. Delete it, or choose another `out`")
