import os
import shutil
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from dist_la import load_encoder
from dist_la.data.digests import digest_of
from dist_la.encoders.extractor import Extractor
from dist_la.errors import UsageError
from dist_la.features import cache as feature_cache
from dist_la.features import of_images as features
from dist_la.runtime.stop import Stopped
from dist_la.runtime.world import World
from dist_la.stored.given_data import features_of, open_data
from tests.support import picture, run


@pytest.fixture
def embedded(monkeypatch, tmp_path):
    """An empty cache, and the keys of the images that go through the network from now on."""
    monkeypatch.setenv("DIST_LA_CACHE", str(tmp_path / "cache"))
    keys, batches = [], Extractor.batches

    def counting(self, index, layers, ids=None):
        keys.extend(map(index.key, ids))
        return batches(self, index, layers, ids)

    monkeypatch.setattr(Extractor, "batches", counting)
    return keys


@pytest.fixture
def tree(data, tmp_path):
    return shutil.copytree(data / "val", tmp_path / "tree")


def found(encoder, source, layer="pooled", image=None, **options):
    return features_of(Extractor(load_encoder(encoder, image), World()), open_data(str(source)), layer, **options)


@torch.no_grad()
def assert_plain(result, encoder, tree):
    encoder, paths = load_encoder(encoder), [tree / key for key in result.keys]
    expected = encoder(torch.stack([encoder.transform(Image.open(path)) for path in paths]))
    np.testing.assert_allclose(result.vectors, expected, atol=1e-4)
    assert result.digests.tolist() == [digest_of(path.read_bytes()) for path in paths]


def replace_in_place(path, seed):
    """With the size and the time of modification that the file had."""
    before = path.stat() if path.exists() else None
    picture(seed).save(path, "BMP")
    if before:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_no_image_is_embedded_twice_under_any_name(data, finished_run, tree, tmp_path, embedded):
    shutil.copy(tree / "red/000.jpg", tree / "red/copy.jpg")
    assert_plain(first := found(finished_run, tree), finished_run, tree)
    assert len(first) == 24 and len(embedded) == 23
    (tmp_path / "list.csv").write_text("key,label\nred/003.jpg,b\nblue/001.jpg,\ngreen/002.jpg,a\n")
    run("export", finished_run, f"out={tmp_path / 'copy.safetensors'}")
    listed = found(tmp_path / "copy.safetensors", f"{tmp_path}/list.csv::{tree}", labelled_only=True)
    assert dict(zip(listed.keys, listed.class_names(), strict=True)) == {"red/003.jpg": "b", "green/002.jpg": "a"}
    assert_plain(listed, finished_run, tree)
    assert listed.ids.tolist() == [0, 2]
    run("embed", finished_run, f"data={data / 'val'}", f"out={tmp_path / 'vectors'}")
    assert len(embedded) == 23


def test_other_weights_layers_sizes_and_contents_are_embedded_anew(finished_run, tree, embedded):
    replace_in_place(tree / "red/000.jpg", 0)
    found(finished_run, tree)
    found(finished_run / "checkpoints/step-000000010", tree)
    found(finished_run, tree, "embedding")
    found(finished_run, tree, image={"size": 20})
    assert len(embedded) == 4 * 23
    replace_in_place(tree / "red/000.jpg", 1)
    assert_plain(found(finished_run, tree), finished_run, tree)
    assert embedded[4 * 23 :] == ["red/000.jpg"]


def test_shrunk_images_are_copies_with_features_of_their_own(finished_run, tmp_path, embedded):
    (tmp_path / "large").mkdir()
    picture(0, size=(64, 64), noise=80).save(tmp_path / "large/a.png")
    run("pack", tmp_path / "large", tmp_path / "small", "max_side=32")
    large, small = (found(finished_run, tmp_path / name) for name in ("large", "small"))
    assert large.digests == small.digests and len(embedded) == 2


def test_a_file_replaced_while_it_is_embedded_leaves_nothing_stale(finished_run, tree, embedded, monkeypatch):
    batches = Extractor.batches
    replace_in_place(path := tree / "red/000.jpg", 0)
    with monkeypatch.context() as patch:
        patch.setattr(Extractor, "batches", lambda *words: replace_in_place(path, 1) or batches(*words))
        found(finished_run, tree)
    replace_in_place(path, 0)
    assert_plain(found(finished_run, tree), finished_run, tree)


def test_unreadable_images_and_their_copies_are_counted_every_time(finished_run, tree, embedded, monkeypatch):
    monkeypatch.setattr(features, "_MOST_BYTES_IN_MEMORY", 0)
    (tree / "blue/002.jpg").write_text("no image")
    for _ in range(2):
        assert_plain(result := found(finished_run, tree), finished_run, tree)
        assert len(result) == 22 and result.unreadable == {"blue/002.jpg": "blue"}
    (tree / "red/002.jpg").write_text("no image")
    with pytest.raises(UsageError, match="2 of the 23 images"):
        found(finished_run, tree)


def test_a_remark_on_a_file_is_repeated_when_its_features_come_from_the_cache(finished_run, tree, embedded, caplog):
    picture(0).save(tree / "red/pages.tif", save_all=True, append_images=[picture(1)])
    found(finished_run, tree)
    for source, count in ((tree, 1), (tree / "red", 1), (tree / "blue", 0)):
        caplog.clear()
        found(finished_run, source)
        assert caplog.text.count("first page") == caplog.text.count("pages.tif") == count
    assert len(embedded) == 24


def test_a_stopped_job_keeps_what_it_has_embedded(finished_run, tree, embedded, monkeypatch):
    def interrupted(*words):
        yield from islice(batches(*words), 2)
        raise Stopped(saved=False)

    batches = Extractor.batches
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(Extractor, "batches", interrupted)
        run("embed", finished_run, f"data={tree}", f"out={tree}-features", "batch_size=5")
    assert_plain(found(finished_run, tree), finished_run, tree)
    assert len(embedded) == 23 + 13


def test_the_cache_keeps_to_its_limit_and_survives_damage(finished_run, tree, tmp_path, embedded, monkeypatch):
    def blocks():
        return list((tmp_path / "cache/features").glob("*/*"))

    found(finished_run, tree)
    monkeypatch.setenv(feature_cache.SIZE_VARIABLE, str(2.5e-9 * blocks()[0].stat().st_size))
    for size in (18, None, 20, None):  # the first is used again, so it outlasts the second
        found(finished_run, tree, image=size and {"size": size})
    assert len(blocks()) == 2 and len(embedded) == 3 * 23
    for path in blocks():
        path.write_bytes(path.read_bytes()[:200])
    assert_plain(found(finished_run, tree), finished_run, tree)


def test_a_list_picks_and_labels_stored_features(finished_run, tree, tmp_path, embedded):
    (tree / "blue/002.jpg").write_text("no image")
    run("embed", finished_run, f"data={tree}", f"out={tmp_path / 'vectors'}")
    (tmp_path / "list.csv").write_text("key,label\nred/003.jpg,b\nblue/001.jpg,\nblue/002.jpg,c\ngreen/002.jpg,a\n")
    source = f"{tmp_path}/list.csv::{tmp_path}/vectors"
    assert found(finished_run, source).labels.tolist() == [1, -1, 0]
    assert_plain(labelled := found(finished_run, source, labelled_only=True), finished_run, tree)
    assert labelled.class_names().tolist() == ["b", "a"] and labelled.unreadable == {"blue/002.jpg": "c"}
    with pytest.raises(UsageError, match="embedded with layer="):
        found(finished_run, source, "embedding")
    (tmp_path / "list.csv").write_text("key,label\nred/003.jpg,River\nred/004.jpg,river\n")
    with pytest.raises(UsageError, match="would be two classes"):
        found(finished_run, source, labelled_only=True)
    (tmp_path / "list.csv").write_text("key,label\n003.jpg,b\n")
    with pytest.raises(UsageError, match=r"line 2: .003\.jpg. names several images"):
        open_data(source)


def test_repeating_embed_follows_the_images_and_keeps_typed_labels(finished_run, tree, tmp_path, embedded, monkeypatch):
    monkeypatch.setenv(feature_cache.SIZE_VARIABLE, "0")  # the folder itself has the features that still hold
    command, items = ["embed", finished_run, f"data={tree}", f"out={tmp_path}/out"], tmp_path / "out/items.csv"
    replace_in_place(tree / "red/000.jpg", 0)
    first = run(*command).fingerprint
    replace_in_place(tree / "red/000.jpg", 1)
    assert_plain(second := run(*command), finished_run, tree)
    picture(2).save(tree / "blue/new.jpg")
    assert_plain(run(*command), finished_run, tree)
    assert embedded[23:] == ["red/000.jpg", "blue/new.jpg"] and first != second.fingerprint

    items.write_text(typed := items.read_text().replace(",red", ",mine"))
    assert "mine" in run(*command).classes
    (tree / "blue/new.jpg").unlink()
    with pytest.raises(UsageError, match="not an unchanged output"):
        run(*command)
    assert items.read_text() == typed
    header, *lines = typed.splitlines()
    items.write_text("\n".join([header, *reversed(lines)]))
    with pytest.raises(UsageError, match="sorted or changed"):
        open_data(str(tmp_path / "out"))


def test_a_folder_of_deep_images_keeps_its_range_when_more_come(finished_run, tmp_path, embedded):
    (deep := tmp_path / "deep").mkdir()
    for number, top in enumerate((1000, 9000)):
        Image.fromarray(np.random.default_rng(0).integers(0, top, (20, 20), np.uint16)).save(deep / f"{number}.png")
        stored = run("embed", finished_run, f"data={deep}", f"out={tmp_path}/out")
    assert embedded == ["0.png", "1.png"] and stored.image["value_range"][1] < 2000


def test_a_folder_of_crops_leads_back_to_the_images_that_it_was_made_from(finished_run, tree, tmp_path):
    paths, whole = sorted(tree.glob("*/*"))[:4], {"framing": "whole"}
    left, right = ([path.read_bytes() for path in each] for each in (paths[:2], paths[2:]))
    pq.write_table(pa.table({"left": left, "right": right}), tmp_path / "pairs.parquet")
    run("embed", finished_run, f"data={tmp_path / 'pairs.parquet'}", "data.image_column=right", f"out={tmp_path / 'a'}")
    assert found(finished_run, tmp_path / "a", image=whole).digests.tolist() == [*map(digest_of, right)]

    run("embed", finished_run, f"data={tree}", f"out={tmp_path / 'b'}")
    paths[0].write_bytes(right[0])
    with pytest.raises(UsageError, match=f"{paths[0].name} has gone or changed"):
        found(finished_run, tmp_path / "b", image=whole)
    with pytest.raises(UsageError, match="reduce_jpeg cannot change the features"):
        run("eval", "knn", finished_run, f"data={tmp_path / 'b'}", "image.reduce_jpeg=false", f"out={tmp_path}")
