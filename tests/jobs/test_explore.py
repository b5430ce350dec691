import csv
import shutil

import pytest

from dist_la.data.index import open_index
from dist_la.errors import UsageError
from tests.support import run, train_words, write_tree


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_an_image_is_its_own_nearest_neighbour_and_the_next_have_its_colour(data, finished_run, tmp_path, capsys):
    odd = shutil.copy(data / "train/red/004.jpg", tmp_path / "a=b.jpg")
    run("neighbours", finished_run, odd, data / "val/blue/000.jpg", "top=4", f"out={tmp_path / 'near.csv'}")
    found = rows(tmp_path / "near.csv")
    assert (found[0]["key"], found[0]["cosine"]) == ("red/004.jpg", "1.0")
    assert [row["label"] for row in found] == ["red"] * 4 + ["blue"] * 4
    assert capsys.readouterr().out.splitlines()[:2] == [str(odd), "   1.000  red/004.jpg"]


def test_the_clusters_file_becomes_a_labelled_source_and_is_never_overwritten(tmp_path):
    tree = write_tree(tmp_path / "photos", {"red": 20, "blue": 20})
    (tree / "red/000.jpg").rename(tree / "=red.jpg")
    easy = ["optimizer.lr=0.03", "augment.grey=0", "augment.jitter=0", "epochs=6", "ir_epochs=5"]
    run(*train_words(tree, out := tmp_path / "run", *easy, recipe="cifar10"))
    for _ in range(2):
        run("clusters", out)
    found = rows(out / "clusters.csv")
    assert len(found) == 40 and "'=red.jpg" in [row["key"] for row in found]
    assert (order := [(int(row["cluster"]), -float(row["cosine"])) for row in found]) == sorted(order)
    run("clusters", out, "num_clusters=2", f"out={tmp_path / 'two.csv'}")
    assert len({(row["cluster"], "red" in row["key"]) for row in rows(tmp_path / "two.csv")}) == 2

    (out / "clusters.csv").write_text((out / "clusters.csv").read_text().replace(",\n", ",mine\n"))
    index = open_index(f"{out}/clusters.csv::{tree}")
    assert {index.key(id): index.class_name(id) for id in range(40)}["=red.jpg"] == "mine"
    with pytest.raises(UsageError, match="not an unchanged output"):
        run("clusters", out)


def test_what_cannot_be_answered_is_refused(data, finished_run, tmp_path):
    run(*train_words(data / "shards", tmp_path, "max_steps=2"))
    image = data / "val/red/000.jpg"
    for words, message in [
        (["neighbours", tmp_path, image], "still random"),
        (["neighbours", finished_run, tmp_path / "config.yaml"], "not an image"),
        (["neighbours", finished_run, "top=3"], "usage"),
        (["neighbours", finished_run, image, "tpo=3"], "did you mean top"),
        (["clusters", finished_run / "export"], "no bank"),
        (["clusters", finished_run, f"data.train={data / 'val'}"], "does not hold the images"),
    ]:
        with pytest.raises(UsageError, match=message):
            run(*words)
