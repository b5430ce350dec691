"""Find what a data source names: tar shards, or image files with their class names."""

import glob
import itertools
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from braceexpand import braceexpand

from dist_la.data.images import is_clutter, is_image_name
from dist_la.data.lists import read_list
from dist_la.data.locations import LIST_ROOT, is_remote, redact
from dist_la.errors import UsageError

MANIFEST = "_info.json"  # timm's name and layout, which `pack` writes too
UNFINISHED = "_packing.json"
MAX_SHARDS = 1_000_000
_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")


@dataclass(frozen=True)
class Shards:
    urls: list[str]
    counts: dict[str, int] = field(default_factory=dict)  # of the shards that a manifest lists


@dataclass(frozen=True)
class Files:
    root: Path
    keys: list[str]  # paths, from the root unless absolute
    names: list[str | None]


def resolve(source: str) -> Shards | Files:
    if is_remote(source):
        return Shards(_expand_braces(source))
    first, has_root, root = source.partition(LIST_ROOT)
    path = Path(first).expanduser().absolute()
    if has_root or (os.path.isfile(path) and not _is_tar(path.name) and not is_image_name(path.name)):  # noqa: PTH113
        return Files(*read_list(path, Path(root).expanduser().absolute() if has_root else None))
    if os.path.isdir(path):  # noqa: PTH112 (pathlib raises on a pattern too long to be a name)
        root_path, keys = path, sorted(_walk(path))
    else:
        root_path, keys = _match(str(path))

    tars, images = [key for key in keys if _is_tar(key)], [key for key in keys if is_image_name(key)]
    _refuse_unfinished({root_path, *((root_path / tar).parent for tar in tars)})
    if tars and images:
        raise UsageError(f"{source} holds both shards ({tars[0]}) and images ({images[0]}). Name one kind by a pattern")
    if tars:
        return _local_shards([root_path / tar for tar in tars], whole_folder=path if root_path == path else None)
    if not images:
        raise UsageError(f"{source} holds no images and no .tar shards")
    return Files(root_path, images, [key.split("/")[0] if "/" in key else None for key in images])


def _is_tar(name: str) -> bool:
    return name.lower().endswith(_TAR_SUFFIXES)


def _walk(folder: Path, prefix: str = "", above: frozenset[Path] = frozenset()) -> Iterator[str]:
    """Relative paths of all files. Links are followed, except those that lead back up."""
    if (real := folder.resolve()) in above:
        return
    try:
        entries = [entry for entry in os.scandir(folder) if not is_clutter(entry.name)]
    except OSError as error:
        raise UsageError(f"cannot list {folder}: {error.strerror}") from None
    for entry in entries:
        if entry.is_dir():
            yield from _walk(Path(entry.path), f"{prefix}{entry.name}/", above | {real})
        else:
            yield prefix + entry.name


def _expand_braces(pattern: str) -> list[str]:
    try:
        names = list(itertools.islice(braceexpand(pattern, escape=False), MAX_SHARDS + 1))
    except ValueError:
        raise UsageError(f"the braces in {redact(pattern)} do not pair up") from None
    if len(names) > MAX_SHARDS:
        raise UsageError(f"{redact(pattern)} names more than {MAX_SHARDS:,} shards")
    return list(dict.fromkeys(names))


def _match(pattern: str) -> tuple[Path, list[str]]:
    """The folder above a pattern's first wildcard, and the matching files' paths from there."""
    if os.path.isfile(pattern):  # noqa: PTH113
        return Path(pattern).parent, [Path(pattern).name]
    root = Path(re.split(r"[{*?\[]", pattern)[0] + "x").parent
    keys: list[str] = []
    for name in _expand_braces(pattern):
        if not (matches := sorted(glob.glob(name, recursive=True))):  # noqa: PTH207 (the pattern is absolute)
            raise UsageError(f"found nothing at {name}")
        for match in map(Path, matches):
            key = match.relative_to(root).as_posix()
            keys += sorted(_walk(match, f"{key}/")) if match.is_dir() else [key]
    return root, [key for key in dict.fromkeys(keys) if not is_clutter(key)]


def _refuse_unfinished(folders: set[Path]) -> None:
    for folder in folders:
        if (folder / UNFINISHED).exists():
            raise UsageError(f"{folder} is only partly packed. Run the same `dist-la pack` again to finish it")


def _local_shards(paths: list[Path], whole_folder: Path | None) -> Shards:
    urls = [str(path) for path in paths]
    splits = {name: split for folder in {path.parent for path in paths} for name, split in _splits(folder).items()}
    if whole_folder:
        present = {name: split for name, split in splits.items() if not split.keys().isdisjoint(urls)}
        if len(present) > 1:
            raise UsageError(f"this source would mix {' and '.join(sorted(present))}. Name one by a folder or pattern")
        words = {
            word.lower() for path in paths for word in re.findall("[A-Za-z]+", str(path.relative_to(whole_folder)))
        }
        if len(named := sorted(words & {"train", "training", "val", "valid", "validation", "test"})) > 1:
            raise UsageError(f"this source would mix {' and '.join(named)}. Name one by a folder or pattern")
        if missing := sorted({url for split in present.values() for url in split} - set(urls)):
            raise UsageError(f"{MANIFEST} lists {len(missing)} shards that are missing, such as {missing[0]}")
    return Shards(urls, {url: count for split in splits.values() for url, count in split.items()})


def _splits(folder: Path) -> dict[str, dict[str, int]]:
    """The number of images in each shard of each split, as the folder's manifest has them."""
    if not (path := folder / MANIFEST).exists():
        return {}
    try:
        return {
            f"the split '{name}' of {folder}": {
                str(folder / file): int(count)
                for file, count in zip(split["filenames"], split["shard_lengths"], strict=True)
            }
            for name, split in json.loads(path.read_bytes())["splits"].items()
        }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"{path} does not list `filenames` and `shard_lengths` under `splits`: {error}") from None
