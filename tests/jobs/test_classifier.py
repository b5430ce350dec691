import shutil

import pytest

from dist_la.errors import UsageError
from tests.jobs.test_embed import rows
from tests.support import run, write_tree


@pytest.fixture
def birds(data, own_run, tmp_path):
    """A classifier that has been moved, and whose run is gone."""
    run("classifier", "fit", own_run, f"data={data / 'val'}", f"out={tmp_path}/made")
    shutil.rmtree(own_run)
    return (tmp_path / "made").rename(tmp_path / "birds")


def predict(folder, source):
    run(
        "classifier",
        "predict",
        folder,
        f"data={source}",
        f"out={folder.parent}/out.csv",
        "data.workers=2",
        "batch_size=3",
    )
    return rows(folder.parent / "out.csv")


def test_fit_prints_accuracy_per_class(finished_run, tmp_path, capsys):
    run(
        "classifier",
        "fit",
        finished_run,
        f"data={write_tree(tmp_path / 'few', {'red': 4, 'blue': 1})}",
        f"out={tmp_path}/c",
    )
    lines = [line.split(maxsplit=2) for line in capsys.readouterr().out.splitlines()]
    assert lines[1:3] == [["blue", "1", "needs two images"], ["red", "4", "100.0%"]]


def test_an_unknown_class_stands_out_and_can_be_added_and_removed(birds, tmp_path):
    photos = write_tree(tmp_path / "photos", {"blue": 4, "yellow": 4}, seed=5)
    (photos / "yellow/zz.jpg").write_text("no image")
    *before, unreadable = predict(birds, photos)
    assert [row["key"] for row in before] == [f"{name}/00{n}.jpg" for name in ("blue", "yellow") for n in range(4)]
    assert [row["class_1"] for row in before[:4]] == ["blue"] * 4 and not any(list(unreadable.values())[1:])
    assert max(float(row["distance"]) for row in before[:4]) < min(float(row["distance"]) for row in before[4:])

    run("classifier", "add", birds, f"data={write_tree(tmp_path / 'new', {'yellow': 5}) / 'yellow'}", "label=007, gold")
    assert [row["class_1"] for row in predict(birds, photos)[:8]] == ["blue"] * 4 + ["007, gold"] * 4
    run("classifier", "remove", birds, "classes=007, gold")
    assert predict(birds, photos)[:8] == before


def test_a_failed_change_leaves_the_classifier_as_it_was(birds, data, finished_run, tmp_path):
    before = {path.name: path.read_bytes() for path in birds.iterdir()}
    new = write_tree(tmp_path / "new", {"yellow": 3})
    (new / "lost").mkdir()
    (new / "lost/1.jpg").write_text("no image")
    for words, message in [
        (["add", birds, f"data={new}"], "no image can be read of lost"),
        (["add", birds, f"data={new / 'yellow'}"], "has no labels"),
        (["remove", birds, "classes=red,purple"], "purple"),
        (["fit", finished_run, f"data={data / 'val'}", f"out={birds}"], "already holds a classifier"),
        (["add", tmp_path / "typo", f"data={new}"], "not a classifier"),
    ]:
        with pytest.raises(UsageError, match=message):
            run("classifier", *words)
    assert {path.name: path.read_bytes() for path in birds.iterdir()} == before
