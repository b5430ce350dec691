"""Read a shard's bytes from a disk, over HTTP or from a command, and carry on where a connection broke."""

import gzip
import logging
import time
import zlib
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import requests
import urllib3

from dist_la.data.locations import is_http, is_remote, redact
from dist_la.errors import UsageError

log = logging.getLogger(__name__)
logging.getLogger("urllib3").setLevel(logging.CRITICAL)  # its warnings quote whole URLs

RETRY_SECONDS = (0.1, 0.3, 1, 2, 4, 8, 15, 30, 60, 60)
_COMMAND_RETRIES = 3  # a command that fails is more often wrong than unlucky
_TIMEOUT_SECONDS = 60
_CHUNK = 1 << 20
_GZIP = b"\x1f\x8b"
_READ_ERRORS = (OSError, EOFError, zlib.error, urllib3.exceptions.HTTPError)


@dataclass(frozen=True)
class Shard:
    url: str
    name: str  # for messages, without secrets
    version: str  # changes when the content does
    seekable: bool

    @classmethod
    def at(cls, url: str, number: int = 0) -> "Shard":
        name = f"shard {number} of {redact(url)}" if url.startswith("pipe:") else redact(url)
        if is_remote(url) and not is_http(url):
            with ShardStream(cls(url, name, "", seekable=False)) as stream:  # no size and no date, so its start must do
                return cls(url, name, str(zlib.crc32(stream.read(_CHUNK))), seekable=False)
        with ShardStream(cls(url, name, "", seekable=True), stop=2) as stream:
            plain = stream.read(2) != _GZIP
        if is_http(url):
            return cls(url, name, stream.version, seekable=plain and stream.honours_ranges)
        status = Path(url).stat()
        return cls(url, name, f"{status.st_size} {status.st_mtime_ns}", seekable=plain)


class _Refused(OSError):
    """Asking again would not help."""


class ShardStream:
    """A file-like view of a shard, without its gzip layer. `stop` says how far it will be read, if known."""

    def __init__(self, shard: Shard, stop: int | None = None, buffer: int = -1) -> None:
        self._shard, self._stop, self._buffer = shard, stop, buffer
        self._open = ExitStack()
        self._file: Any = None
        self._at = self._position = 0  # where the open file is, and where the next read starts
        self.version, self.honours_ranges = "", False

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        self._position = position

    def read(self, size: int) -> bytes:
        """Fewer than `size` bytes only at the shard's end."""
        url = self._shard.url
        waits = list(RETRY_SECONDS[: None if is_http(url) else _COMMAND_RETRIES if is_remote(url) else 0])
        while True:
            try:
                return self._read(size)
            except _READ_ERRORS as error:
                self.close()
                # The libraries' own messages quote the URL or the command.
                cause = str(error) if isinstance(error, _Refused) or not is_remote(url) else _describe(error)
                if isinstance(error, _Refused) or not waits:
                    raise UsageError(f"cannot read {self._shard.name}: {cause}") from None
                log.warning("%s: %s; trying again in %g s", self._shard.name, cause, waits[0])
                time.sleep(waits.pop(0))

    def _read(self, size: int) -> bytes:
        gap = self._position - self._at
        if self._file is None or (not self._on_disk and (gap < 0 or (gap > _CHUNK and self._shard.seekable))):
            self._connect()
        if self._on_disk:
            self._at = self._file.seek(self._position)
        while self._at < self._position and (skipped := len(self._file.read(min(_CHUNK, self._position - self._at)))):
            self._at += skipped
        content = self._file.read(size)
        while len(content) < size and (more := self._file.read(size - len(content))):
            content += more
        self._at = self._position = self._position + len(content)
        return content

    @property
    def _on_disk(self) -> bool:
        return self._shard.seekable and not is_remote(self._shard.url)

    def _connect(self) -> None:
        self.close()
        url, self._at = self._shard.url, 0
        if is_http(url):
            self._file = self._request()
        elif is_remote(url):
            self._file = _Command(url)
        else:
            self._file = Path(url).open("rb", buffering=self._buffer)  # noqa: SIM115
        self._open.callback(self._file.close)
        if not self._shard.seekable:
            self._file = _Peeked(self._file)
            if self._file.head == _GZIP:
                self._file = gzip.GzipFile(fileobj=self._file, mode="rb")

    def _request(self) -> Any:
        headers = {"Accept-Encoding": "identity"}
        if self._shard.seekable:
            headers["Range"] = f"bytes={self._position}-{self._stop - 1 if self._stop else ''}"
        response = requests.get(self._shard.url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS)
        self._open.callback(response.close)
        if (status := response.status_code) >= 400:
            raise (_Busy if status >= 500 or status in (408, 429) else _Refused)(f"HTTP status {status}")
        self.honours_ranges = status == 206
        self._at = self._position if self.honours_ranges else 0
        length = response.headers.get("Content-Range", response.headers.get("Content-Length", "")).split("/")[-1]
        self.version = f"{length} {response.headers.get('ETag') or response.headers.get('Last-Modified')}"
        return response.raw

    def close(self) -> None:
        self._file = None
        with suppress(OSError):  # a command may object to being cut off
            self._open.close()

    def __enter__(self) -> "ShardStream":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class _Busy(OSError):
    """A failure that may pass, in words that are safe to show."""


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, _Busy) else type(error).__name__


class _Command:
    """The output of a `pipe:` command, or of the one that webdataset knows for a scheme such as `gs://`."""

    def __init__(self, url: str) -> None:
        from webdataset import gopen

        try:
            self._pipe = gopen(url, "rb", bufsize=_CHUNK)
        except ValueError:
            raise _Refused("webdataset does not know this scheme; use `pipe:` with a command") from None

    def read(self, size: int) -> bytes:
        content: bytes = self._pipe.stream.read(size)
        if len(content) < size and (status := self._pipe.proc.wait()):
            raise _Busy(f"the command ended with status {status}")
        return content

    def close(self) -> None:
        self._pipe.proc.kill()
        self._pipe.close()


class _Peeked:
    """A stream whose first two bytes are known before they are read."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self.head = self._unread = file.read(2)

    def read(self, size: int) -> bytes:
        start, self._unread = self._unread[:size], self._unread[size:]
        return bytes(start + self._file.read(size - len(start)))
