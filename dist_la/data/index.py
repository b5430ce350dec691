"""The index of a source. An image's id is its position here."""

import hashlib
import json
import logging
import os
import unicodedata
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dist_la.data import tars
from dist_la.data.locations import redact
from dist_la.data.reading import ReadingSettings
from dist_la.data.sources import MANIFEST, Files, Shards, resolve
from dist_la.data.transport import Shard
from dist_la.errors import UsageError
from dist_la.runtime.progress import Progress
from dist_la.runtime.watchdog import enter_phase
from dist_la.runtime.world import World
from dist_la.storage import files

log = logging.getLogger(__name__)

UNLABELLED = -1
_THREADS = 8  # they hide the latency of network storage
Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Index:
    """Flat arrays only, so that loader workers share them. Those of shards are memory-mapped from a cache."""

    source: str  # without secrets
    classes: list[str]
    fingerprint: str  # of names, labels, sizes and sampled content, not of where the data lies
    labels: np.ndarray  # [N] positions in `classes`, or UNLABELLED
    key_bytes: np.ndarray
    key_bounds: np.ndarray  # [N + 1]
    root: Path | None = None  # of image files. The rest describes shards.
    shards: Sequence[Shard] = ()
    shard_bounds: np.ndarray = field(default_factory=lambda: np.zeros(1, np.int64))  # [shards + 1] first ids
    offsets: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # [N]
    sizes: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # [N]
    cache: Path | None = None
    label_problem: str | None = None  # why the labels that the source seems to have were not taken
    reported: set[str] = field(default_factory=set, compare=False, repr=False)  # what the loader has said about it

    def __len__(self) -> int:
        return len(self.labels)

    def key(self, id: int) -> str:
        """The image's path in its folder, list or tar, or where it was before `pack`."""
        return os.fsdecode(self.key_bytes[self.key_bounds[id] : self.key_bounds[id + 1]].tobytes())

    def class_name(self, id: int) -> str | None:
        return None if self.labels[id] == UNLABELLED else self.classes[self.labels[id]]

    def shard_of(self, ids: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.shard_bounds, ids, side="right") - 1

    def take(self, ids: np.ndarray) -> "Index":
        """An index of the images with these rising ids. It has only the classes that occur among them."""
        arrays, classes = _tabulate([self.key(id) for id in ids], [self.class_name(id) for id in ids])
        if not self.root:
            arrays |= {"offsets": self.offsets[ids], "sizes": self.sizes[ids]}
            arrays["shard_bounds"] = np.searchsorted(ids, self.shard_bounds)
        return replace(self, classes=classes, fingerprint=fingerprint_of([self.fingerprint], ids), **arrays)  # type: ignore[arg-type]

    def describe(self, id: int) -> str:
        if self.root:
            return str(self.root / self.key(id))
        return f"{self.key(id)} in {self.shards[int(self.shard_of(np.array(id)))].name}"


def open_index(source: str, world: World | None = None, reading: ReadingSettings | None = None) -> Index:
    """Index a source, or load its index from the cache. Every rank calls this, and they share the work."""
    world = world or World()
    enter_phase("indexing", unbounded=True)
    # One rank lists the source, so that all agree on the ids even while it changes.
    found = world.share(_survey(source) if world.is_main else None)
    if isinstance(found, Index):
        return found
    shards, counts = found
    signature = json.dumps([files.FORMAT, [(shard.url, shard.version) for shard in shards]])
    path = cache_folder() / hashlib.sha256(signature.encode()).hexdigest()[:32]
    if world.any(_load(path) is None):
        arrays, about = _index_shards(source, shards, world)
        _store(path, arrays, about)
    if (loaded := _load(path)) is None:
        raise UsageError(f"cannot write an index in {path.parent}. Set DIST_LA_CACHE to a folder that you can write")
    arrays, about = loaded
    index = Index(redact(source), about["classes"], about["fingerprint"], shards=shards, cache=path, **arrays)  # type: ignore[arg-type]
    for shard, count in zip(shards, np.diff(index.shard_bounds), strict=True):
        if counts.get(shard.url, count) != count:
            raise UsageError(f"{shard.name} holds {count} images, and {MANIFEST} says {counts[shard.url]}")
    return index


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "dist_la"
    return Path(os.environ.get("DIST_LA_CACHE") or default).expanduser()


def _survey(source: str) -> Index | tuple[list[Shard], dict[str, int]]:
    found = resolve(source)
    if isinstance(found, Shards):
        with ThreadPoolExecutor(_THREADS) as pool:
            return list(pool.map(Shard.at, found.urls, range(len(found.urls)))), found.counts
    return _index_files(source, found)


def _index_files(source: str, found: Files) -> Index:
    """Looking at each file is all the work there is, so a cache could not be checked faster than this is built."""
    checksums = []
    for key in found.keys[:: max(1, len(found.keys) // 32)]:
        with suppress(OSError):
            checksums.append(zlib.crc32((found.root / key).read_bytes()))
    with ThreadPoolExecutor(_THREADS) as pool:
        parts = (found.keys[start : start + 1000] for start in range(0, len(found.keys), 1000))
        sizes = np.concatenate(list(pool.map(partial(_file_sizes, found.root), parts)))
    arrays, classes = _tabulate(found.keys, found.names)
    # Absolute paths in a list change when the data moves, so only their last part counts.
    names = "\0".join(key.rpartition("/")[2] for key in found.keys)
    fingerprint = fingerprint_of([classes, checksums, names], arrays["labels"], sizes)
    return Index(source, classes, fingerprint, root=found.root, **arrays)  # type: ignore[arg-type]


def _file_sizes(root: Path, keys: Sequence[str]) -> np.ndarray:
    sizes = np.zeros(len(keys), np.int64)
    for place, key in enumerate(keys):
        with suppress(OSError):  # a missing file is named when it is read
            sizes[place] = (root / key).stat().st_size
    return sizes


def _index_shards(source: str, shards: list[Shard], world: World) -> tuple[Arrays, dict[str, Any]]:
    mine, scanned = shards[world.rank :: world.size], []
    pool = ThreadPoolExecutor(_THREADS)
    try:
        with Progress("indexing", len(mine), unit="shard") as progress:
            for each in pool.map(tars.scan, mine):
                scanned.append(each)
                progress.advance()
    finally:
        pool.shutdown(cancel_futures=True)
    by_rank = world.gather_objects(scanned)
    contents = [by_rank[number % world.size][number // world.size] for number in range(len(shards))]
    if not (keys := [key for each in contents for key in each.keys]):
        raise UsageError(f"the shards of {redact(source)} hold no images")
    arrays, classes = _tabulate(keys, tars.name_classes(shards, contents))
    arrays["shard_bounds"] = np.cumsum([0] + [len(each.keys) for each in contents])
    arrays["offsets"] = np.concatenate([np.array(each.offsets, np.int64) for each in contents])
    arrays["sizes"] = np.concatenate([np.array(each.sizes, np.int64) for each in contents])
    identity = [arrays[name] for name in ("labels", "key_bytes", "shard_bounds", "sizes")]
    fingerprint = fingerprint_of([classes, [each.checksum for each in contents]], *identity)
    return arrays, {"classes": classes, "fingerprint": fingerprint}


def number_classes(names: Sequence[str | None]) -> tuple[np.ndarray, list[str]]:
    """Each image's label, and the sorted class names that the labels count through."""
    # macOS spells accents another way, and the class must be the same.
    spelling = {name: unicodedata.normalize("NFC", name) for name in set(names) if name}
    classes = sorted(set(spelling.values()))
    if all(name.isdecimal() for name in classes):
        classes.sort(key=int)
    position = {name: number for number, name in enumerate(classes)}
    return np.array([position[spelling[name]] if name else UNLABELLED for name in names], np.int32), classes


def _tabulate(keys: Sequence[str], names: Sequence[str | None]) -> tuple[Arrays, list[str]]:
    labels, classes = number_classes(names)
    encoded = [os.fsencode(key) for key in keys]
    key_bytes, key_bounds = np.frombuffer(b"".join(encoded), np.uint8), np.cumsum([0, *map(len, encoded)])
    return {"labels": labels, "key_bytes": key_bytes, "key_bounds": key_bounds}, classes


def fingerprint_of(facts: list[Any], *arrays: np.ndarray) -> str:
    digest = hashlib.sha256(json.dumps(facts).encode())
    for array in arrays:
        digest.update(array.tobytes())
    return digest.hexdigest()[:16]


def _store(path: Path, arrays: Arrays, about: dict[str, Any]) -> None:
    """Ranks on one machine race to do this. Whoever loses, or cannot write, finds out on loading."""
    if _load(path):
        return
    if path.exists() and not _load(path):
        files.remove(path)  # damaged, since a rename only ever puts a whole one there
    with suppress(UsageError), files.written_aside(path) as aside:
        aside.mkdir()
        for name, array in arrays.items():
            np.save(aside / f"{name}.npy", array, allow_pickle=False)
        files.write_json(aside / "index.json", {**about, "arrays": list(arrays)})


def _load(path: Path) -> tuple[Arrays, dict[str, Any]] | None:
    try:
        about = files.read_json(path / "index.json")
        return {name: np.asarray(np.load(path / f"{name}.npy", mmap_mode="r")) for name in about["arrays"]}, about
    except (ValueError, OSError, EOFError):
        return None
