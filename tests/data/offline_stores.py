"""gs:// and az:// through their real drivers, against imitations on loopback.

The drivers may ask metadata servers for credentials, so test_remote.py runs this file in a network namespace.
"""

import os
import shutil
import socket
from unittest import mock

import pytest

from dist_la.data.transport import stores
from dist_la.errors import UsageError
from tests.data.support import contents, epoch, opened
from tests.data.test_loader import all_batches, by_id
from tests.data.test_remote import write_version
from tests.support import run
from tools.loopback import AzureServer, GoogleServer

assert [name for _, name in socket.if_nameindex()] == ["lo"]


@pytest.fixture(scope="module")
def buckets(kinds, tmp_path_factory):
    root = tmp_path_factory.mktemp("buckets")
    shutil.copytree(kinds, root / "bucket")
    shutil.copytree(kinds / "shards", root / "flat")
    return root


@pytest.fixture(scope="module", autouse=True)
def servers(buckets, tmp_path_factory):
    with GoogleServer(buckets) as google, AzureServer(buckets) as azure:
        kept = {name: value for name, value in os.environ.items() if not name.startswith(("GOOGLE_", "AZURE_", "GCE_"))}
        settings = {
            "NO_GCE_CHECK": "true",
            "GCSFS_NO_TELEMETRY": "1",
            "CLOUDSDK_CONFIG": str(tmp_path_factory.mktemp("gcloud")),
            "FSSPEC_GCS_TOKEN": "anon",
            "FSSPEC_GS_TOKEN": "anon",
            "STORAGE_EMULATOR_HOST": google.url,
            "AZURE_STORAGE_CONNECTION_STRING": f"AccountName=ours;AccountKey=ZHVtbXk=;BlobEndpoint={azure.url}/ours",
            "no_proxy": "127.0.0.1",
        }
        with mock.patch.dict(os.environ, kept | settings, clear=True):
            yield {"gs": google, "az": azure}


@pytest.fixture(params=["gs", "az"])
def scheme(request, servers):
    yield request.param
    servers[request.param].reset()


@pytest.mark.parametrize("name", ["shards", "shards/shard-00000[01].tar", "parquet/", "train/red", "train.zip"])
def test_each_kind_gives_the_bytes_on_the_disk(kinds, scheme, name):
    assert contents(f"{scheme}://bucket/{name}") == contents(kinds / name)


@pytest.mark.parametrize("end", ["", "/", "/*.tar"])
def test_a_buckets_root_needs_no_more_rights_than_reading(kinds, scheme, end):
    assert contents(f"{scheme}://flat{end}") == contents(kinds / "shards")


def test_workers_read_after_the_job_itself_has(scheme, tmp_path):
    assert len(by_id(all_batches(opened(f"{scheme}://bucket/shards"), 2))) == 101
    run("pack", f"{scheme}://bucket/shards", tmp_path / "packed", "shard_size=60", "workers=2")
    assert len(opened(tmp_path / "packed")) == 101 and "gcsfs.extended_gcsfs" not in {
        type(driver).__module__ for driver in stores._by_process[os.getpid()][1].values()
    }


def test_a_refusal_comes_at_once_and_in_words(scheme, servers, caplog):
    servers[scheme].fault = lambda number: (403, {})
    with pytest.raises(UsageError, match="access is denied"):
        opened(f"{scheme}://bucket/shards")
    assert "trying again" not in caplog.text


def test_a_driver_that_found_no_credentials_is_started_again(scheme, servers):
    index, drivers = opened(f"{scheme}://bucket/shards"), stores._by_process[os.getpid()][1]
    first = drivers[f"{scheme} "]
    servers[scheme].fault = lambda number: (401, {}) if drivers.get(f"{scheme} ") is first else None
    assert len(epoch(index)) == 101 and drivers[f"{scheme} "] is not first


def test_a_replaced_object_is_noticed(buckets, scheme):
    (folder := buckets / f"changing-{scheme}").mkdir()
    index = opened(f"{scheme}://{folder.name}/{write_version(folder, 'parquet', 2)}")
    assert len(epoch(index)) == 3
    write_version(folder, "parquet", 3)
    with pytest.raises(UsageError, match="has changed since it was indexed"):
        epoch(index)


@pytest.mark.parametrize(
    "url",
    ["abfs://flat@ours", "abfss://bucket@ours.dfs.core.windows.net/shards", "az://ours.blob.core.windows.net/flat"],
)
def test_a_url_may_name_its_account_and_no_other_is_read(kinds, url, monkeypatch):
    assert contents(url) == contents(kinds / "shards")
    with pytest.raises(UsageError, match="is not for the account theirs"):
        opened(url.replace("ours", "theirs"))
    monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "ours")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "ZHVtbXk=")
    with stores._opened(url.replace("ours", "third")) as (driver, _):  # which sends nothing
        assert driver.account_url == "https://third.blob.core.windows.net"
