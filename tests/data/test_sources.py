"""Invariants 1 and 6: every kind of source, as people really make them."""

import gzip
import json
import shutil
import subprocess

import numpy as np
import pytest

from dist_la.data import tars, transport
from dist_la.data.index import open_index
from dist_la.data.labels import labels_like
from dist_la.data.plan import Leg, Plan, Route, block_size, cheap_sample
from dist_la.data.reader import read
from dist_la.errors import UsageError
from tests.support import encoded, picture, write_tar, write_tree

JPEG = encoded(picture(0))


def items(source):
    index = open_index(str(source))
    return [(index.key(id), index.class_name(id)) for id in range(len(index))]


def contents(source):
    """Each image's bytes, by its key, through a shuffled route."""
    index = open_index(str(source))
    route = Plan(index, np.arange(len(index)), 10, Leg(1, 1, block_size(index), 16), (0, 0)).route(0, 0)
    found = [(index.key(id), content) for id, content in read(index, route)]
    assert len(found) == len(index)
    return dict(found)


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr(transport, "RETRY_SECONDS", (0.001,) * 6)


def test_every_kind_of_source_gives_the_same_images(data, server, tmp_path):
    expected = {f"{path.parent.name}/{path.name}": path.read_bytes() for path in data.glob("train/*/*")}
    for path in data.glob("shards/*.tar"):
        (tmp_path / f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
    pattern = "shards/shard-{000000..000002}.tar"
    shards = [data / "shards", data / pattern, data / "shards/*.tar", tmp_path, f"{server.url}/{pattern}"]
    shards += [f"pipe:cat {data}/{pattern}", f"pipe:cat {tmp_path}/shard-00000{{0,1,2}}.tar.gz"]
    for source in [*shards, data / "train", data / "train/*/*.jpg"]:
        assert contents(source) == expected, source
    assert len({open_index(str(source)).fingerprint for source in shards}) == 1


@pytest.mark.parametrize("ranges", [True, False])
def test_a_server_that_drops_connections_and_is_busy_loses_nothing(data, server, ranges, quick_retries, caplog):
    server.ranges, server.fault = ranges, lambda number: [None, "drop", "busy"][number % 3]
    assert contents(f"{server.url}/shards/shard-00000{{0..2}}.tar?token=hunter2") == contents(data / "shards")
    assert "503" in caplog.text and "ProtocolError" in caplog.text and "hunter2" not in caplog.text


@pytest.mark.parametrize(
    ("source", "words"),
    [("{url}/absent.tar?token=hunter2", "404"), ("pipe:echo hunter2 >/dev/null; exit 3", "status 3"),
     ("{login}/shards/shard-000000.tar", "503")],
)  # fmt: skip
def test_a_remote_failure_is_named_without_its_secret(server, source, words, quick_retries):
    server.fault = lambda number: "busy" if words == "503" else None
    with pytest.raises(UsageError, match=words) as caught:
        open_index(source.format(url=server.url, login=server.url.replace("//", "//me:hunter2@")))
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("kind", ["shards", "train"])
def test_the_fingerprint_survives_a_move_but_not_a_change(data, tmp_path, kind):
    copy = shutil.copytree(data / kind, tmp_path / "elsewhere", ignore=shutil.ignore_patterns("*.json"))
    assert open_index(str(copy)).fingerprint == open_index(str(data / kind)).fingerprint
    first, second = sorted(path for path in copy.rglob("*") if path.suffix in (".tar", ".jpg"))[:2]
    first.write_bytes(second.read_bytes())
    assert open_index(str(copy)).fingerprint != open_index(str(data / kind)).fingerprint


def test_the_index_is_cached_away_from_the_shards_and_mended_when_damaged(data, monkeypatch):
    before, index = sorted(data.rglob("*")), open_index(str(data / "shards"))
    (index.cache / "sizes.npy").unlink()
    assert open_index(str(data / "shards")).fingerprint == index.fingerprint
    monkeypatch.setattr(tars, "scan", None)
    assert len(open_index(str(data / "shards"))) == 101 and sorted(data.rglob("*")) == before


def test_public_layouts(tmp_path):
    for split, label in [("train", b"10"), ("validation", b"9\n")]:
        write_tar(
            tmp_path / f"timm/in1k-{split}-0.tar",
            {"a.cls": label, "a.jpg": JPEG, "a.json": b"{}", "b.cls": b"2", "b.jpg": JPEG},
        )
    splits = {name: {"filenames": [f"in1k-{name}-0.tar"], "shard_lengths": [2]} for name in ("train", "validation")}
    (tmp_path / "timm/_info.json").write_text(json.dumps({"splits": splits}))
    assert items(tmp_path / "timm/*-train-*.tar") == [("a.jpg", "10"), ("b.jpg", "2")]
    assert open_index(str(tmp_path / "timm/*-train-*.tar")).classes == ["2", "10"]
    with pytest.raises(UsageError, match="would mix"):
        open_index(str(tmp_path / "timm"))

    for number in range(2):  # img2dataset's keys repeat, and it has no labels
        write_tar(tmp_path / f"web/0000{number}.tar", {"0.jpg": JPEG, "0.json": b"{}", "0.txt": b"a caption"})
    (tmp_path / "web/00000_stats.json").write_text("{}")
    assert items(tmp_path / "web") == [("0.jpg", None)] * 2

    for synset in ("n01440764", "n01443537"):
        write_tar(tmp_path / f"ilsvrc/{synset}.tar", {f"{synset}_1.JPEG": JPEG})
    assert [name for _, name in items(tmp_path / "ilsvrc")] == ["n01440764", "n01443537"]


def test_a_tar_of_one_class_has_its_whole_name_whatever_folders_it_holds(tmp_path):
    for name in ("st.thomas.tar", "st.tropez.TAR"):
        write_tar(tmp_path / name, {"a.jpg": JPEG, "more/b.jpg": JPEG})
    assert [name for _, name in items(tmp_path)] == ["st.thomas"] * 2 + ["st.tropez"] * 2


def test_untidy_trees_and_their_plain_tars(tmp_path):
    names = ["café/a.1.jpg", "café/a.2.JPG", "café/deep/b c.jpeg", "dog/a.1.jpg", f"dog/{'long' * 40}.jpg"]
    for name in [
        *names,
        ".DS_Store",
        "dog/._a.1.jpg",
        "__MACOSX/dog/x.jpg",
        ".ipynb_checkpoints/x.jpg",
        "dog/notes.txt",
    ]:
        (path := tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(JPEG + name.encode())
    subprocess.run(["tar", "-czf", "all.tgz", "photos"], cwd=tmp_path, check=True)
    (tmp_path / "photos/dog/loop").symlink_to(tmp_path / "photos")
    assert items(tmp_path / "photos") == [(name, name.split("/")[0]) for name in names]
    assert sorted(items(tmp_path / "all.tgz")) == [(f"photos/{name}", name.split("/")[0]) for name in names]
    assert contents(tmp_path / "all.tgz") == {f"photos/{name}": JPEG + name.encode() for name in names}


@pytest.mark.parametrize("damage", ["cut in an image", "cut at a header", "garbled header", "zeroed header", "empty"])
def test_a_damaged_shard_is_refused_by_name(tmp_path, damage):
    path = write_tar(tmp_path / "0.tar", {f"{number}.jpg": b"x" * 512 for number in range(5)})
    whole = path.read_bytes()
    patch = {"garbled header": b"?" * 1024, "zeroed header": bytes(1024)}.get(damage)
    cut = {"cut in an image": 2700, "cut at a header": 2048, "empty": 0}.get(damage)
    path.write_bytes(whole[:2048] + patch + whole[3072:] if patch else whole[:cut])
    with pytest.raises(UsageError, match=r"0\.tar is cut short"):
        open_index(str(tmp_path))


def test_a_piped_shard_that_changes_under_its_cached_index_is_noticed(tmp_path):
    source, members = f"pipe:cat {tmp_path}/0.tar", {"a.jpg": bytes(1 << 20), "b.jpg": JPEG}
    for label in ("1", "2"):
        write_tar(tmp_path / "0.tar", {"a.cls": label.encode(), **members})
        assert items(source)[0] == ("a.jpg", label)
    write_tar(tmp_path / "0.tar", {"a.cls": b"2", **members, "b.jpg": JPEG + b"more"})
    with pytest.raises(UsageError, match="has changed since it was indexed"):
        contents(source)


def test_any_replaced_file_changes_the_fingerprint(data, tmp_path):
    copy = shutil.copytree(data / "train", tmp_path / "copy")
    (copy / "blue/001.jpg").write_bytes(JPEG + bytes(999))
    assert open_index(str(copy)).fingerprint != open_index(str(data / "train")).fingerprint


def test_a_folder_whose_shards_name_two_splits_is_refused(tmp_path):
    for split in ("train", "val"):
        write_tar(tmp_path / f"imagenet-{split}-000000.tar", {"a.jpg": JPEG, "a.cls": b"0"})
    with pytest.raises(UsageError, match="would mix train and val"):
        open_index(str(tmp_path))
    assert len(open_index(str(tmp_path / "*-val-*"))) == 1


def test_a_sparse_read_over_http_asks_again_rather_than_skip(server, tmp_path):
    server.root = write_tar(tmp_path / "0.tar", {"a.jpg": JPEG, "b.jpg": bytes(3 << 20), "c.jpg": JPEG}).parent
    index = open_index(f"{server.url}/0.tar")
    server.requests.clear()
    assert list(read(index, Route.straight(index, np.array([0, 2])))) == [(0, JPEG), (2, JPEG)]
    assert len(server.requests) == 2


def test_a_sample_of_shards_that_cannot_seek_needs_only_their_beginnings(data):
    piped = open_index(f"pipe:cat {data}/shards/shard-00000{{0..2}}.tar")
    assert cheap_sample(piped, 6).tolist() == [0, 1, 41, 42, 82, 83] and len(cheap_sample(piped, 999)) == 101
    assert len(cheap_sample(open_index(str(data / "shards")), 50)) == 50


def test_missing_shards_are_named(data, tmp_path):
    copy = shutil.copytree(data / "shards", tmp_path / "shards")
    (copy / "shard-000001.tar").unlink()
    for source in (copy, copy / "shard-{000000..000002}.tar"):
        with pytest.raises(UsageError, match=r"shard-000001\.tar"):
            open_index(str(source))


LISTS = {
    "spaces": "a/1 x.jpg big cat\nb/2.JPG dog\n",
    "windows": "\ufeffPath,Label\r\na\\1 x.jpg,big cat\r\n\r\n,\r\nb\\2.JPG,dog\r\n",
    "semicolons under a title": 'My photos, 2024\n\nlabel;size;file name\n"big cat";1;a/1 x.jpg\ndog; 2; b/2.JPG',
    "tabs": "a/1 x.jpg\tbig cat\t\nb/2.JPG\tdog\t\n",
    "unknown header": "photo,animal\na/1 x.jpg,big cat\nb/2.JPG,dog",
    "places": "/a/1 x.jpg   big cat\n/b/2.JPG dog\n/b/2.JPG dog\n",
}


@pytest.fixture
def listed(tmp_path):
    for name in ("a/1 x.jpg", "b/2.JPG"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_bytes(JPEG)
    return tmp_path / "list.csv"


@pytest.mark.parametrize("style", LISTS)
def test_lists_as_people_save_them(listed, style):
    listed.write_bytes(LISTS[style].encode())
    assert items(listed) == [("a/1 x.jpg", "big cat"), ("b/2.JPG", "dog")]


@pytest.mark.parametrize(
    ("text", "words"),
    [("b/2.JPG,dog\nb/2.JPG,cat", "line 2.*both"), ("b/2.JPG,dog,7", "several columns"), ("hello", "not a list"),
     ("c/3.jpg dog", "::FOLDER"), ("b/2.JPG dog\nb/3 dog", "line 2"), ("path,label\nb/2.JPG,a,b", "more columns")],
)  # fmt: skip
def test_ambiguous_lists_are_refused(listed, text, words):
    listed.write_text(text)
    with pytest.raises(UsageError, match=words):
        open_index(str(listed))


def test_imagenets_flat_validation_folder(listed):
    listed.write_text("ImageId,PredictionString\n2,n01440764 1 2 3 4 n01440764 5 6 7 8 \n")
    assert items(f"{listed}::{listed.parent / 'b'}") == [("2.JPG", "n01440764")]


def test_a_missing_class_shifts_nothing_and_an_extra_one_is_named(data, tmp_path):
    train, val = open_index(str(data / "shards")), open_index(str(write_tree(tmp_path, {"green": 1, "red": 1})))
    assert [train.classes[label] for label in labels_like(val, train)] == ["green", "red"]
    with pytest.raises(UsageError, match="lacks: blue"):
        labels_like(train, val)
