"""Files that are whole or absent, carry a version, and have one writer."""

import errno
import fcntl
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from dist_la.errors import UsageError

FORMAT = 1


@contextmanager
def written_aside(path: Path) -> Iterator[Path]:
    """Yield a name beside `path`. What the block writes there, file or folder, becomes `path` if it succeeds."""
    aside = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield aside
        for written in [*aside.rglob("*"), aside]:
            flush(written)
        aside.replace(path)
        flush(path.parent)
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(f"cannot write {path}: {error}") from None
    finally:
        remove(aside)


def flush(path: Path) -> None:
    """Push a file or a folder's entries to the disk, so that a rename cannot overtake them."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif path.exists():
        path.unlink()


def remove_partial_files(folder: Path) -> None:
    """Clear what a killed writer left. Only the holder of the folder's lock may call this."""
    for path in folder.glob(".*.partial"):
        remove(path)


def write_text(path: Path, text: str) -> None:
    with written_aside(path) as aside:
        aside.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_text(path, json.dumps({"format": FORMAT, **content}, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        return _checked(json.loads(path.read_bytes()), path)
    except (OSError, json.JSONDecodeError, UnicodeDecodeError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None


def write_tensors(path: Path, tensors: Mapping[str, Tensor], **about: Any) -> None:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with written_aside(path) as aside:
        aside.touch()
        mode = aside.stat().st_mode
        safetensors.torch.save_file(plain, aside, {"dist_la": json.dumps({"format": FORMAT, **about})})
        aside.chmod(mode)  # safetensors ignores the umask, and colleagues could not read the file


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors, and what `write_tensors` was told about them."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            about = _checked(json.loads((file.metadata() or {}).get("dist_la", "{}")), path)
            return {name: file.get_tensor(name) for name in file.keys()}, about  # noqa: SIM118 (not a dict)
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None


class NewerFormat(UsageError):
    """The file is sound, but a later version wrote it."""


def _checked(content: Any, path: Path) -> dict[str, Any]:
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise UsageError(f"{path} was not written by dist_la")
    if content["format"] > FORMAT:
        raise NewerFormat(f"{path} has format {content['format']}; upgrade dist_la to read it")
    return content


class FolderInUse(UsageError):
    """The folder is another job's, or the user's own. Nothing may be written there, not even this error."""


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the folder's only writer. A POSIX lock works over NFS, dies with its process and passes to no child."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / ".lock").open("w")
    except OSError as error:
        raise UsageError(f"cannot write in {folder}: {error}") from None
    with file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise FolderInUse(f"another job is writing {folder}. Stop it, or choose another `out`") from None
            raise UsageError(f"cannot lock {folder}: {error}. On Lustre, mount with `flock`") from None
        yield


def is_locked(folder: Path) -> bool:
    """Whether another process holds the folder. Asking takes no lock, so it cannot turn a starting job away."""
    try:
        with (folder / ".lock").open("rb") as file:
            os.lockf(file.fileno(), os.F_TEST, 0)
    except OSError as error:
        return error.errno in (errno.EACCES, errno.EAGAIN)
    return False
