"""Tar files, plain or gzipped: webdataset shards, and archives of a folder.

webdataset's own reader has no offsets, and takes a cut for the end.
"""

import gzip
import posixpath
import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from dist_la.config.data import ReadingSettings
from dist_la.data.images.decode import is_clutter, is_image_name
from dist_la.data.sources.shard import MAX_IMAGE_BYTES, PLACE, Content, Samples, Shard, digest_of
from dist_la.data.sources.tar_members import PACKED_NOTE, Found, Member, Sample, find_samples
from dist_la.data.transport.streams import open_file, read_spans, require_unchanged
from dist_la.errors import UsageError
from dist_la.runtime.watchdog import enter_phase

MAX_NOTE_BYTES = 16 << 20  # of a .cls or .json file that is read for a label, and of a tar header
TAR_PLACE = [*PLACE, ("stored_digest", "<u8"), ("note_offset", "<i8"), ("note_size", "<i4")]
_GZIP = b"\x1f\x8b"
_NEAR = 1 << 14  # bytes between an image and a note that is checked with it


@dataclass(frozen=True)
class Tar(Shard):
    """Each read checks the image against its `stored_digest`, and the note that gave its label against `checksum`.

    The header says whether the file is gzipped.
    """

    SUFFIXES = (".tar", ".tar.gz", ".tgz")

    @property
    def is_stream(self) -> bool:
        return self.header == _GZIP or not self.file.has_ranges

    def scan(self, reading: ReadingSettings) -> Samples:
        wants_json = bool(reading.label_field) and not str(reading.label_field).endswith(".cls")
        members, header, checksum = self.read_members(is_image_name, wants_json)
        return _as_samples(find_samples(members, reading, self.file.name), header, checksum)

    def read_members(self, is_image: Callable[[str], bool], wants_json: bool) -> tuple[list[Member], bytes, int]:
        """Read the whole file. Returns its members, the shard's header, and the CRC-32 of the first image."""
        members, checksum = [], None
        with open_file(self.file) as plain:
            header = _GZIP if plain.peek(2).startswith(_GZIP) else b""  # type: ignore[attr-defined]
            stream: Any = gzip.GzipFile(fileobj=plain, mode="rb") if header else plain
            for name, entry in self._entries(stream, is_image):
                member = Member(name, entry.offset_data, entry.size)
                if is_image(name):
                    content = stream.read(entry.size)
                    member.digest, member.is_image = digest_of(content), True
                    checksum = zlib.crc32(content) if checksum is None else checksum
                elif name.lower().endswith((".cls", ".json")):
                    member.note = self._read_note(stream, entry, wants_json)
                members.append(member)
        if self.file.version:
            require_unchanged(self.file)
        return members, header, checksum or 0

    def _entries(self, stream: IO[bytes], is_image: Callable[[str], bool]) -> Iterator[tuple[str, tarfile.TarInfo]]:
        """Each regular file, with `stream` at its first byte. Only forward seeks follow, so any stream will do."""
        try:
            tar = tarfile.TarFile(fileobj=_Headers(stream))  # type: ignore[arg-type]
            while entry := tar.next():
                enter_phase("indexing")
                if is_clutter(name := posixpath.normpath(entry.name)):
                    continue
                if is_image(name) and (entry.islnk() or entry.issym() or entry.issparse()):
                    raise UsageError(f"{self.describe(name)} is a link. Use `tar --dereference --hard-dereference`")
                if is_image(name) and entry.size > MAX_IMAGE_BYTES:
                    raise UsageError(f"{self.describe(name)} is over the limit of {MAX_IMAGE_BYTES:,} bytes")
                if entry.isreg():
                    yield name, entry
            # tarfile ends quietly at a damaged or missing header. A sound archive ends with blocks of zeros.
            stream.seek(tar.offset + tarfile.BLOCKSIZE)
            if not _only_zeros_left(stream):
                raise tarfile.ReadError(f"no end marker at byte {tar.offset}")
        except (tarfile.TarError, EOFError, RecursionError) as error:
            raise UsageError(f"{self.file.name} is cut short, corrupt or not a tar file ({error})") from None

    def _read_note(self, stream: IO[bytes], entry: tarfile.TarInfo, wants_json: bool) -> bytes | None:
        """The content of a .cls or .json file, if it may hold a label."""
        start = stream.read(min(entry.size, len(PACKED_NOTE)))
        if entry.name.lower().endswith(".json") and not wants_json and start != PACKED_NOTE:
            return None
        if entry.size > MAX_NOTE_BYTES:
            raise UsageError(f"{self.describe(entry.name)} is over the limit of {MAX_NOTE_BYTES:,} bytes for a label")
        return start + stream.read(entry.size - len(start))

    def read(self, places: np.ndarray, keys: Iterable[str]) -> Iterator[Content]:
        offsets, notes = places["offset"], places["note_offset"]
        starts = np.minimum(offsets, notes)
        stops = np.maximum(offsets + places["size"], notes + places["note_size"])
        spans = read_spans(self.file, starts.tolist(), stops.tolist(), gzipped=self.header == _GZIP)
        columns = [offsets - starts, places["size"], places["stored_digest"]]
        columns += [notes - starts, places["note_size"], places["checksum"]]
        rows = zip(*(column.tolist() for column in columns), strict=True)
        for span, (at, size, digest, note_at, note_size, checksum) in zip(spans, rows, strict=True):
            content, note = span[at : at + size], span[note_at : note_at + note_size]
            if digest_of(content) != digest or digest_of(note) != checksum:
                raise self.file.changed()
            yield content


def write_tar(path: Path, files: Iterable[tuple[str, bytes]]) -> Samples:
    """Write these names and contents as a tar. Returns what `Tar.scan` would find, without reading it back."""
    members, checksum = [], None
    with path.open("wb") as out:
        for name, content in files:
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            out.write(entry.tobuf(tarfile.USTAR_FORMAT))
            members.append(member := Member(name, out.tell(), len(content)))
            out.write(content + bytes(-len(content) % tarfile.BLOCKSIZE))
            if is_image_name(name):
                member.digest, member.is_image = digest_of(content), True
                checksum = zlib.crc32(content) if checksum is None else checksum
            else:
                member.note = content
        out.write(bytes(2 * tarfile.BLOCKSIZE))  # the end marker
    return _as_samples(find_samples(members, ReadingSettings(), path.name), b"", checksum or 0)


def _as_samples(found: Found, header: bytes, checksum: int) -> Samples:
    return Samples(
        [sample.key for sample in found.samples],
        [sample.name for sample in found.samples],
        places_of(found.samples),
        found.naming,
        found.label_problem,
        found.passed_over,
        is_shuffled=found.is_packed,
        header=header,
        checksum=checksum,
    )


def places_of(samples: Iterable[Sample]) -> np.ndarray:
    rows = []
    for image, note, digest in ((sample.image, sample.note, sample.digest) for sample in samples):
        if note and image.offset - _NEAR - note.size < note.offset < image.offset + image.size + _NEAR:
            text, note_offset = note.note or b"", note.offset
        else:
            text, note_offset = b"", image.offset
        place = (0, image.offset, image.size, digest or image.digest, digest_of(text))
        rows.append((*place, image.digest, note_offset, len(text)))
    return np.array(rows, TAR_PLACE)


class _Headers:
    """The stream as tarfile sees it, which would otherwise read a header of whatever size the file claims."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self.seek, self.tell = stream, stream.seek, stream.tell

    def read(self, size: int) -> bytes:
        if not 0 <= size <= MAX_NOTE_BYTES:
            raise tarfile.ReadError(f"a header claims {size:,} bytes")
        return self._stream.read(size)


def _only_zeros_left(stream: IO[bytes]) -> bool:
    found = 0
    while chunk := stream.read(1 << 16):
        if chunk.count(0) < len(chunk):
            return False
        found += len(chunk)
    return found >= tarfile.BLOCKSIZE
