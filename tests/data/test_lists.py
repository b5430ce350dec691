"""Lists of images and labels, as people save them."""

import pytest

from dist_la.data.labels.matching import require_labels
from dist_la.errors import UsageError
from tests.data.support import JPEG, items, opened, write_files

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
    return write_files(tmp_path, dict.fromkeys(["a/1 x.jpg", "b/2.JPG", "#1.jpg", "é.jpg"], JPEG)) / "list.csv"


@pytest.mark.parametrize("style", LISTS)
def test_lists_as_people_save_them(listed, style):
    listed.write_bytes(LISTS[style].encode())
    assert items(listed) == [("a/1 x.jpg", "big cat"), ("b/2.JPG", "dog")]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("key,label\n#1.jpg,cat\n#b/2.JPG,cow\n# a remark\nb/2.JPG,dog", [("#1.jpg", "cat"), ("b/2.JPG", "dog")]),
        ("#1.jpg cat\nb/2.JPG dog", [("#1.jpg", "cat"), ("b/2.JPG", "dog")]),
        (",path\n0,a/1 x.jpg\n1,b/2.JPG", [("a/1 x.jpg", None), ("b/2.JPG", None)]),
        ("7,a/1 x.jpg\n3,b/2.JPG", [("a/1 x.jpg", None), ("b/2.JPG", None)]),
        ("0,a/1 x.jpg,1\n1,b/2.JPG,0", [("a/1 x.jpg", "1"), ("b/2.JPG", "0")]),
        ("a/1 x.jpg 3 train\nb/2.JPG 4 train", [("a/1 x.jpg", "3"), ("b/2.JPG", "4")]),
        ("a/1 x.jpg,cat,train\nb/2.JPG,dog,val", [("a/1 x.jpg", "cat"), ("b/2.JPG", "dog")]),
        ("a/1 x.jpg freight train\nb/2.JPG dog", [("a/1 x.jpg", "freight train"), ("b/2.JPG", "dog")]),
        ("a/1 x.jpg,\nb/2.JPG,3.0", [("a/1 x.jpg", None), ("b/2.JPG", "3")]),
        ("e\u0301.jpg,cat\nb/2.JPG,dog", [("é.jpg", "cat"), ("b/2.JPG", "dog")]),
        ("a/1 x.jpg\nb/2.JPG,\nb/2.JPG,dog", [("a/1 x.jpg", None), ("b/2.JPG", "dog")]),
        ('path,label,note\nb/2.JPG,dog,"two\nlines"\n#1.jpg,cat,', [("b/2.JPG", "dog"), ("#1.jpg", "cat")]),
    ],
)
def test_rows_are_neither_lost_nor_given_labels_that_they_lack(listed, text, expected):
    listed.write_text(text)
    assert items(listed) == expected


def test_leading_rows_that_name_other_files_are_counted(listed, caplog):
    listed.write_text("c.raw,cat\nd.raw,cat\nb/2.JPG,dog")
    assert items(listed) == [("b/2.JPG", "dog")] and "2 .raw" in caplog.text


@pytest.mark.parametrize(
    ("text", "words"),
    [("b/2.JPG,dog\nb/2.JPG,cat", "line 2.*both"), ("b/2.JPG,dog,7", "several columns"),
     ("path,label\nb/2.JPG,a,b", "more columns"), ("b/2.JPG,River\na/1 x.jpg,river", "'River' and 'river'"),
     ("b/2.JPG dog train", "a class and a split"), ("b/2.JPG,dog\na/1 x.jpg,NA", "Leave the label empty")],
)  # fmt: skip
def test_a_list_with_doubtful_labels_is_fit_for_training_only(listed, text, words):
    listed.write_text(text)
    index = opened(listed)
    assert index.key(0) == "b/2.JPG" and not index.classes
    with pytest.raises(UsageError, match=words):
        require_labels(index)


@pytest.mark.parametrize(
    ("text", "words"),
    [("hello", "not a list"), ("c/3.jpg dog", "::FOLDER"), ("b/2.JPG dog\nb/3 dog", "line 2"),
     ("b/3 dog\nb/2.JPG dog", "line 1"), ('b/2.JPG,"dog\na/1 x.jpg,cat', "line 1 opens a quotation")],
)  # fmt: skip
def test_a_list_whose_images_are_unclear_is_refused(listed, text, words):
    listed.write_text(text)
    with pytest.raises(UsageError, match=words):
        opened(listed)


def test_a_setting_picks_the_column_of_labels(listed):
    listed.write_text("file,animal,colour\nb/2.JPG,dog,brown")
    assert items(listed, label_column="colour") == [("b/2.JPG", "brown")]


def test_imagenets_flat_validation_folder(listed):
    listed.write_text("ImageId,PredictionString\n2,n01440764 1 2 3 4 n01440764 5 6 7 8 \n")
    assert items(f"{listed}::{listed.parent / 'b'}") == [("2.JPG", "n01440764")]
