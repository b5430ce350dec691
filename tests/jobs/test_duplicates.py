import csv
import shutil

import numpy as np
import pytest
from PIL import Image

import dist_la
from dist_la.errors import UsageError
from dist_la.features.nearest import UnitRows
from dist_la.measures import pairs
from tests.support import picture, run

NEAR = {("z/half.png", "03.png"), ("z/large.jpg", "04.png"), ("z/poor.jpg", "05.png")}
EXACT = {("z/<b>.png", "01.png"), ("z/again.png", "01.png")}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Twenty pictures of one colour, two blank ones of nearly the same, and five copies."""
    folder = tmp_path_factory.mktemp("photos")
    (folder / "z").mkdir()
    pictures = [picture(seed, size=(8, 6), noise=50).resize((160, 128), Image.Resampling.BICUBIC) for seed in range(20)]
    pictures += [Image.new("RGB", (160, 128), (20, 30, blue)) for blue in (80, 82)]
    for number, each in enumerate(pictures):
        each.save(folder / f"{number:02d}.png")
    for name, original in EXACT:
        shutil.copy(folder / original, folder / name)
    pictures[3].reduce(2).save(folder / "z/half.png")
    pictures[4].resize((400, 320)).save(folder / "z/large.jpg")
    pictures[5].save(folder / "z/poor.jpg", quality=30)
    return folder


def keys(found):
    distinct = {(row["key"], row["match"]) for row in found}
    assert len(distinct) == len(found)
    return distinct


def test_copies_within_a_source_and_their_sheet(photos, finished_run, tmp_path, capsys):
    for _ in range(2):
        run("duplicates", finished_run, f"data={photos}", f"out={tmp_path / 'pairs.csv'}")
    found = list(csv.DictReader((tmp_path / "pairs.csv").read_text().splitlines()))
    assert keys(found[:2]) == EXACT and keys(found[2:]) == NEAR and list(found[0]) == ["key", "match", "cosine"]
    assert "5 of the 27 images" in (printed := capsys.readouterr().out) and "2 exactly, and 3 nearly" in printed
    sheet = (tmp_path / "pairs.html").read_text()
    assert sheet.count("<img") == 10 and "z/&lt;b&gt;.png" in sheet and "<b>" not in sheet
    (tmp_path / "mine.html").write_text("mine")
    with pytest.raises(UsageError, match=r"mine\.html exists"):
        run("duplicates", finished_run, f"data={photos}", f"out={tmp_path / 'mine.csv'}")


def test_copies_between_two_sources_of_any_kind(photos, finished_run, tmp_path):
    test = shutil.copytree(photos / "z", tmp_path / "test/z").parent
    shutil.copy(test / "z/half.png", test / "z/twice.png")
    picture(99).save(test / "new.png")
    train = shutil.copytree(photos, tmp_path / "train", ignore=shutil.ignore_patterns("z"))
    dist_la.pack(train, tmp_path / "shards")
    vectors = dist_la.embed(finished_run, data=tmp_path / "shards", out=tmp_path / "vectors")
    for against in (train, vectors):
        assert keys(dist_la.duplicates(finished_run, data=test, against=against)) == {
            *EXACT,
            *NEAR,
            ("z/twice.png", "03.png"),
        }


def test_features_alone_decide_without_the_images_or_when_asked(photos, finished_run, tmp_path, caplog):
    vectors = dist_la.embed(finished_run, data=shutil.copytree(photos, tmp_path / "gone"), out=tmp_path / "vectors")
    shutil.rmtree(tmp_path / "gone")
    assert keys(dist_la.duplicates(finished_run, data=vectors, out=tmp_path / "pairs.csv")) >= EXACT | NEAR
    assert "judged by features alone" in caplog.text
    unit = vectors.vectors / np.linalg.norm(vectors.vectors, axis=1, keepdims=True)
    cosines = np.tril((unit @ unit.T)[:22, :22], -1)
    least = np.sort(cosines, axis=None)[-11:-9].mean()
    found = dist_la.duplicates(finished_run, data=vectors, min_cosine=float(least))
    assert {pair for pair in keys(found) if pair[0] < "z"} == {
        (vectors.key(row), vectors.key(match)) for row, match in np.argwhere(cosines >= least)
    }


def test_the_index_for_large_sets_finds_what_the_exact_search_does(monkeypatch):
    monkeypatch.setattr(pairs, "_MOST_EXACT_PAIRS", 0)
    monkeypatch.setattr(pairs, "_REDUCED_WIDTH", 16)
    random = np.random.default_rng(0)
    vectors = random.normal(size=(7000, 24)).astype(np.float32)
    vectors[-200:] = vectors[:200] + random.normal(0, 0.05, (200, 24))
    found = pairs.nearest_pairs(source := UnitRows(vectors), np.arange(7000), source, np.arange(7000))
    close = found.where(found.gaps < 0.05)
    assert sorted(zip(close.rows, close.matches, strict=True)) == [(6800 + row, row) for row in range(200)]
