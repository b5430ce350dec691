"""Object stores, through fsspec's drivers. Each driver finds its credentials in its store's usual places."""

import os
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import fsspec

from dist_la.data.transport.retry import Busy, Refused, failure_of
from dist_la.errors import UsageError
from dist_la.runtime.importing import importing

_DRIVERS = {  # the package for each scheme
    **dict.fromkeys(("s3", "s3a"), "s3fs"),
    **dict.fromkeys(("gs", "gcs"), "gcsfs"),
    **dict.fromkeys(("az", "abfs"), "adlfs"),
    "hf": "huggingface_hub",
}
_VERSION_FIELDS = ("ETag", "etag", "blob_id")
_by_process: dict[int, tuple[threading.Lock, dict[Hashable, Any]]] = {}


class Entry(NamedTuple):
    """What a listing says about a file."""

    size: int = 0
    version: str = ""  # changes when the content does; empty if there is no such thing


def filesystem(url: str) -> Any:
    """The driver for the URL's scheme."""
    scheme = url.partition("://")[0]
    return once_per_process(scheme, lambda: _start_driver(scheme))


def once_per_process(key: Hashable, start: Callable[[], Any]) -> Any:
    """All threads share a driver, and with it the open connections. A forked worker must not use its parent's."""
    lock, drivers = _by_process.setdefault(os.getpid(), (threading.Lock(), {}))
    with lock:
        if key not in drivers:
            drivers[key] = start()
        return drivers[key]


def _start_driver(scheme: str) -> Any:
    if scheme not in _DRIVERS:
        known = "s3://, gs://, az://, hf:// and http(s)://"
        raise UsageError(f"cannot read {scheme}:// sources, only {known}. Use `pipe:` with a command that can")
    try:
        with importing():
            return fsspec.filesystem(scheme, skip_instance_cache=True)
    except ImportError:
        raise UsageError(f"{scheme}:// needs a driver: pip install {_DRIVERS[scheme]}") from None
    except ValueError as error:  # Azure's driver, when no account is named
        raise UsageError(f"cannot start the driver for {scheme}://: {error}") from None


def look_up(url: str) -> Entry:
    store = filesystem(url)
    with safe_errors():
        store.invalidate_cache()
        info = store.info(url)
    if info["type"] != "file":
        raise Refused("it is a folder")
    return _entry(info)


def list_folder(url: str, depth: int | None = None) -> dict[str, Entry]:
    """The files in and below a folder, by their paths from there."""
    store = filesystem(url)
    with safe_errors():
        store.invalidate_cache()
        found = store.find(url, maxdepth=depth, detail=True)
        start = len(store.info(url)["name"].rstrip("/")) + 1 if found else 0
    return {path[start:]: _entry(info) for path, info in found.items() if path[start:] and not path.endswith("/")}


def fetch(url: str, start: int, stop: int) -> bytes:
    store = filesystem(url)
    with safe_errors():
        content: bytes = store.cat_file(url, start=start, end=stop)
    return content


def _entry(info: Mapping[str, Any]) -> Entry:
    return Entry(info["size"], next((str(info[field]) for field in _VERSION_FIELDS if info.get(field)), ""))


@contextmanager
def safe_errors() -> Iterator[None]:
    """Turn whatever a driver raises into `Refused` or `Busy`."""
    try:
        yield
    except (UsageError, Busy):
        raise
    except FileNotFoundError:
        raise Refused("it does not exist") from None
    except PermissionError:
        raise Refused("access is denied. Check your credentials for this store") from None
    except Exception as error:
        raise _failure(error) from None


def _failure(error: Exception) -> Exception:
    """Each driver has its own place for the HTTP status and headers. s3fs keeps botocore's error as the cause."""
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    if isinstance(response, dict):
        reply = response.get("ResponseMetadata", {})
        status, headers = reply.get("HTTPStatusCode"), reply.get("HTTPHeaders")
    else:
        status = getattr(response, "status_code", None) or getattr(error, "status", None) or vars(error).get("code")
        headers = getattr(response, "headers", None) or getattr(error, "headers", None)
    if isinstance(status, int) and status >= 400:
        return failure_of(status, headers or {})
    name = type(error).__name__
    if "Credential" in name or "Authentication" in name:
        return Refused(f"no usable credentials were found ({name}). For a public S3 bucket, set FSSPEC_S3_ANON=true")
    return Refused(name) if isinstance(error, ValueError) else Busy(name)
