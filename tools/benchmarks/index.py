"""Time what grows with the number of images: indexing, opening a cached index, and one rank's plan for an epoch.

python -m tools.benchmarks.index [--rows 1000000,10000000] [--ranks 64]

Scanning is timed on real shards. The large indexes repeat those shards' tables, since only the tables are read
afterwards. The plan is timed against sorting all ids, which gives the same order.
"""

import io
import os
import tarfile
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from dist_la.config.data import ReadingSettings
from dist_la.data.index import index_from, open_index
from dist_la.data.sources.resolve import Resolved
from dist_la.data.sources.scan_cache import Tables, cached
from dist_la.data.stream.plan import EpochSegment, Plan, cheap_sample
from dist_la.runtime.randomness import uniform
from dist_la.runtime.world import World
from tools.benchmarks.measuring import arguments

SHARD = 1250


def clocked(work):
    """The processor's seconds for `work()`, and its result."""
    start, result = time.process_time(), work()
    return time.process_time() - start, result


def write_sources(folder, shards):
    (folder / "files").mkdir()
    for shard in range(shards):
        with tarfile.open(folder / f"{shard}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
            for number in range(shard * SHARD, (shard + 1) * SHARD):
                (folder / "files" / f"{number:09d}.jpg").write_bytes(b"x")
                for suffix in ("jpg", "cls"):
                    (member := tarfile.TarInfo(f"{number:09d}.{suffix}")).size = 1
                    tar.addfile(member, io.BytesIO(b"1"))


def repeated(index, rows):
    """The tables of a source of `rows` images, in shards like the index's."""
    shards, width = rows // SHARD, len(index.key(0))
    arrays = {name: np.resize(getattr(index, name), rows) for name in ("labels", "places")} | {
        "key_bytes": np.resize(index.key_bytes, rows * width),
        "key_bounds": np.arange(rows + 1) * width,
        "group_bounds": np.arange(shards + 1) * SHARD,
    }
    return Tables(arrays, {"classes": index.classes, "fingerprint": "", "label_problem": None})


def sort_all(index, key):
    ids = np.arange(len(index))
    first = index.group_bounds[index.group_of(ids)]
    return np.argsort(uniform((*key, 1), ids - (ids - first) % index.block)[:, 0], kind="stable")


def plan_of_rank(index, args, key):
    plan = Plan(index, None, 16 * args.ranks, EpochSegment.of(index, args.ranks, args.workers, 2048), key)
    plan.prepare(args.ranks // 2)
    return plan, plan.route(args.ranks // 2, 0)


def measure(small, rows, args, path):
    cached(path, lambda: repeated(small, rows), World())
    found = Resolved([small.shards[0]] * (rows // SHARD))
    opening, index = clocked(lambda: index_from("", found, cached(path, None, World()), ReadingSettings()))
    size = sum(each.stat().st_size for each in path.iterdir())
    sampling, _ = clocked(lambda: cheap_sample(index, 4096))
    print(f"{rows:,} images: {size / 1e6:.0f} MB, {opening:.3f} s to map it, {sampling:.2f} s for the monitor's sample")
    for name, block in {"shards": 32, "files": 1}.items():
        each = replace(index, block=block)
        ours, (plan, _) = clocked(lambda each=each: plan_of_rank(each, args, (0, 0)))
        plain, order = clocked(lambda each=each: sort_all(each, (0, 0)))
        assert (plan.order(rows // 2, rows // 2 + 99) == order[rows // 2 :][:99]).all()
        print(f"  an epoch's plan over {name}: {ours:.3f} s; sorting all ids takes {plain:.2f} s, {plain / ours:.0f} ×")


if __name__ == "__main__":
    args = arguments(__doc__, rows="1000000,10000000", ranks=64, workers=8, shards=16)
    with TemporaryDirectory() as name, TemporaryDirectory() as os.environ["DIST_LA_CACHE"]:
        write_sources(folder := Path(name), args.shards)
        steps = {"listing a folder": "files", "scanning shards": "*.tar", "checking cached shards": "*.tar"}
        for step, source in steps.items():
            seconds, small = clocked(lambda source=source: open_index(str(folder / source)))
            print(f"{step}: {seconds:.3f} s for {len(small):,} images, {seconds / len(small) * 1e6:.1f} s a million")
        for rows in map(int, args.rows.split(",")):
            measure(small, rows, args, folder / f"index-{rows}")
