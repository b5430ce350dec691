"""Servers on loopback, and the same images in every kind of source."""

import gzip
import os
import shutil
from unittest import mock

import pytest

from dist_la.data.transport import retry
from tools.loopback import FileServer, s3_on_loopback, write_parquet


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr(retry, "RETRY_SECONDS", (0.001,) * 8)


@pytest.fixture(scope="session")
def kinds(data, tmp_path_factory):
    """A folder with the training images as train/, shards/, gzipped/, parquet/, train.zip and train.csv."""
    folder = tmp_path_factory.mktemp("kinds")
    for name in ("train", "shards"):
        shutil.copytree(data / name, folder / name)
    (folder / "gzipped").mkdir()
    for path in data.glob("shards/*.tar"):
        (folder / "gzipped" / f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes(), 1))
    shutil.make_archive(folder / "train", "zip", folder, "train")
    paths = sorted(data.glob("train/*/*"))
    (folder / "train.csv").write_text("".join(f"train/{p.parent.name}/{p.name},{p.parent.name}\n" for p in paths))
    write_parquet(folder / "parquet", [(path.read_bytes(), path.name, path.parent.name) for path in paths], 60, 25)
    return folder


@pytest.fixture
def web(kinds):
    with FileServer(kinds) as server:
        yield server


@pytest.fixture(scope="session")
def s3(kinds):
    """A real S3 server whose bucket `bucket` holds `kinds`, behind a server that can be told to fail."""
    with mock.patch.dict(os.environ), s3_on_loopback() as store:
        store.upload(kinds, "")
        yield store
