"""Find the images in tar shards, and their classes.

webdataset's own grouping has no offsets, merges `a.1.jpg` with `a.2.jpg`, and takes a cut for the end.
"""

import json
import posixpath
import re
import tarfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from dist_la.data.images import is_clutter, is_image_name
from dist_la.data.transport import Shard, ShardStream
from dist_la.errors import UsageError
from dist_la.storage.files import FORMAT


@dataclass
class Contents:
    """One shard's images, in their order."""

    keys: list[str] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    names: list[str | None] = field(default_factory=list)
    has_notes: bool = False  # .cls or .json files, as in any webdataset
    checksum: int = 0  # of the first image


def scan(shard: Shard) -> Contents:
    """Read the headers, and the small files that hold labels. A shard that is cut or corrupt is refused."""
    contents, notes = Contents(), {}
    with ShardStream(shard) as stream:
        try:
            # Only forward seeks follow, so this works on streams too.
            tar = tarfile.TarFile(fileobj=stream)  # type: ignore[arg-type]
            while member := tar.next():
                name = posixpath.normpath(member.name)
                if is_clutter(name):
                    continue
                if is_image_name(name) and (member.islnk() or member.issym() or member.issparse()):
                    raise UsageError(f"{shard.name} holds {name} as a link. Use `tar --dereference --hard-dereference`")
                if member.isreg() and is_image_name(name):
                    if not contents.keys:
                        contents.checksum = zlib.crc32(stream.read(member.size))
                    contents.keys.append(name)
                    contents.offsets.append(member.offset_data)
                    contents.sizes.append(member.size)
                elif member.isreg() and name.lower().endswith((".cls", ".json")):
                    stem, suffix = posixpath.splitext(name)
                    notes[stem + suffix.lower()] = stream.read(member.size)
            # tarfile ends quietly at a damaged or missing header. A sound archive ends with blocks of zeros.
            stream.seek(tar.offset + tarfile.BLOCKSIZE)
            if not _only_zeros_left(stream):
                raise tarfile.ReadError(f"no end marker at byte {tar.offset}")
        except tarfile.TarError as error:
            raise UsageError(f"{shard.name} is cut short, corrupt or not a tar file ({error})") from None
    contents.has_notes = bool(notes)
    described = [_describe(key, notes, shard) for key in contents.keys]
    contents.keys, contents.names = [key for key, _ in described], [name for _, name in described]
    return contents


def _only_zeros_left(stream: ShardStream) -> bool:
    found = 0
    while chunk := stream.read(1 << 16):
        if any(chunk):
            return False
        found += len(chunk)
    return found >= tarfile.BLOCKSIZE


def _describe(key: str, notes: dict[str, bytes], shard: Shard) -> tuple[str, str | None]:
    """The image's name and class: as `pack` noted them, or else its own name and its `.cls` file's."""
    stem = posixpath.splitext(key)[0]
    if (note := notes.get(f"{stem}.json", b"")).startswith(b'{"dist_la"'):
        try:
            packed = json.loads(note)
            if packed["dist_la"] > FORMAT:
                raise UsageError(f"{shard.name} has format {packed['dist_la']}; upgrade dist_la to read it")
            return packed["key"], packed["class"]
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError):
            raise UsageError(f"{shard.name} is corrupt in {stem}.json") from None
    folder, base = posixpath.split(key)
    label = notes.get(f"{stem}.cls") or notes.get(posixpath.join(folder, base.split(".")[0]) + ".cls", b"")
    name = label.decode(errors="replace").strip()
    return key, None if name in ("", "-1") else name


def name_classes(shards: Sequence[Shard], contents: Sequence[Contents]) -> list[str | None]:
    """Each image's class. Plain tars, with no label files, have it in their folders or else in their own names."""
    if any(each.has_notes for each in contents):
        return [name for each in contents for name in each.names]
    folders = [posixpath.dirname(key).lstrip("/") for each in contents for key in each.keys]
    shared = len(posixpath.commonpath(list(set(folders))))
    names = [folder[shared:].lstrip("/").split("/")[0] or None for folder in folders]
    bounds = list(accumulate((len(each.keys) for each in contents), initial=0))
    # If each of several tars has images at its top, the folders inside them are no classes.
    if any(names) and (len(shards) == 1 or any(all(names[start:stop]) for start, stop in pairwise(bounds))):
        return names
    stems = [re.sub(r"(?i)\.(tar|tar\.gz|tgz)(\?.*)?$", "", posixpath.basename(shard.name)) for shard in shards]
    numbered = len({re.sub(r"\d+", "", stem) for stem in stems}) == 1
    synsets = all(re.fullmatch(r"n\d{8}", stem) for stem in stems)  # ILSVRC's own tars
    if numbered and not synsets:
        return names
    return [stem for stem, each in zip(stems, contents, strict=True) for _ in each.keys]
