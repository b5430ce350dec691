"""Files, names and commands are the same on Windows, macOS and Linux."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import dist_la
from dist_la.config import arguments
from dist_la.config.locations import for_storage, from_storage
from dist_la.data.sources.scan_cache import cache_folder
from dist_la.disk import files, outputs
from dist_la.disk.checkpoints import list_checkpoints, prune_checkpoints
from dist_la.errors import UsageError
from dist_la.runtime.system import IS_LINUX, IS_WINDOWS, quoted_for_windows, shell_line
from tests.data.support import contents, items, opened, write_files
from tests.support import STATE_VARIABLE, write_tar, write_tree

only_on_windows = pytest.mark.skipif(not IS_WINDOWS, reason="tests a rule that only Windows has")
KEYS = ["B/1.jpg", "a/1.jpg", "a0/1.jpg", "ä ö/1.jpg"]  # `\` would sort after `0`, and Windows ignores case


@pytest.fixture
def sources(tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path / "für alle", {f"images/{key}": key for key in KEYS}))
    rows = [f"{key.replace('/', chr(92))},{key.partition('/')[0]}\r\n" for key in KEYS]
    write_files(Path(), {"list.csv": "".join(rows)})
    with zipfile.ZipFile("all.zip", "w") as archive:
        for key in KEYS:
            archive.writestr(f"one/two/{key}", key)


@pytest.mark.parametrize(
    ("source", "fingerprint"),
    [
        ("images", "d5af407cd8dd6530"),
        ("images/*/*.jpg", "d5af407cd8dd6530"),
        ("images/{B,a,a0,ä ö}", "d5af407cd8dd6530"),
        ("list.csv::{here}/images", "d5af407cd8dd6530"),
        ("file://{here}/images", "d5af407cd8dd6530"),
        ("all.zip/one/two", "b02dad408d3d0435"),
    ],
)
def test_a_source_has_the_same_keys_order_and_fingerprint_everywhere(sources, source, fingerprint):
    """The fingerprints are those that release 0.3 gives on Linux."""
    for spelt in (source, source.replace("/", os.sep).replace("file:\\\\", "file:///")):
        settings = arguments.parse(["pack", spelt.replace("{here}", str(Path.cwd())), "shards"])[1]
        assert items(settings.source) == [(key, key.partition("/")[0]) for key in KEYS]
        assert contents(settings.source) == {key: key.encode() for key in KEYS}
        assert opened(settings.source).fingerprint == fingerprint


def test_an_archive_is_named_without_its_folder_and_may_hold_names_that_are_not_utf_8(tmp_path):
    for name in ("cat", "dog"):
        write_tar(tmp_path / f"{name}.tar", {f"{name}\udce9.jpg": b"x"})
    with tarfile.open(tmp_path / "cat.tar") as tar:
        assert tar.getnames() == ["cat\udce9.jpg"]
    assert items(tmp_path) == [("cat\udce9.jpg", "cat"), ("dog\udce9.jpg", "dog")]


@only_on_windows
def test_a_missing_drive_is_named():
    drive = next(f"{letter}:" for letter in "QRSTUV" if not Path(f"{letter}:/").exists())
    with pytest.raises(UsageError, match=f"no drive {drive}"):
        opened(f"{drive}\\photos")


def test_a_file_holds_exactly_the_bytes_that_were_written(tmp_path):
    """In text mode, Windows would change the line ends and cut off the last byte."""
    files.write_text(tmp_path / "a", "ä\n\x1a")
    assert (tmp_path / "a").read_bytes() == b"\xc3\xa4\n\x1a"


def test_a_file_can_be_replaced_while_its_tensors_are_in_use(tmp_path):
    files.write_tensors(path := tmp_path / "a.safetensors", {"x": torch.zeros(3)})
    old = files.read_tensors(path)[0]
    files.write_tensors(path, {"x": torch.ones(3)})
    assert (old["x"].sum(), files.read_tensors(path)[0]["x"].sum()) == (0, 3)


def test_a_program_may_change_and_delete_folders_whose_results_it_still_holds(finished_run, tmp_path):
    images, out = write_tree(tmp_path / "images", {"red": 3, "blue": 3}), tmp_path / "out"
    first = dist_la.embed(finished_run, data=images, out=out / "features")
    sorter = dist_la.Classifier.fit(finished_run, data=images, out=out / "sorter", folds=0)
    predictions = sorter.predict_details(images, out=out / "a.csv")
    second = dist_la.embed(finished_run, data=write_tree(images, {"yellow": 2}), out=out / "features")
    sorter.add(images, folds=0)
    shutil.rmtree(out)
    np.testing.assert_array_equal(first.vectors, second.vectors[:6])
    assert predictions.classes[:, 0].tolist() == ["blue"] * 3 + ["red"] * 3


def test_a_write_waits_for_a_brief_reader(tmp_path):
    files.write_text(path := tmp_path / "a", "old")
    closing = threading.Timer(0.05, path.open("rb").close)
    closing.start()
    files.write_text(path, "new")
    closing.join()
    assert path.read_text() == "new"


@only_on_windows
def test_a_table_that_is_open_elsewhere_is_refused_before_any_work_and_stays(tmp_path):
    outputs.write_bytes(path := tmp_path / "a.csv", b"old", "predict")
    with path.open("rb"):
        for attempt in (lambda: outputs.check(path, "predict"), lambda: outputs.write_bytes(path, b"new", "predict")):
            with pytest.raises(UsageError, match="has it open, close it"):
                attempt()
    outputs.check(path, "predict")
    assert path.read_bytes() == b"old" and not list(tmp_path.glob("*.partial"))


def test_an_old_checkpoint_that_is_being_read_does_not_end_training(tmp_path):
    write_files(tmp_path, {f"step-00000000{step}/model": "" for step in (1, 2)})
    with (tmp_path / "step-000000001/model").open("rb"):
        prune_checkpoints(tmp_path, 1)
    prune_checkpoints(tmp_path, 1)
    assert list_checkpoints(tmp_path) == [tmp_path / "step-000000002"]


def test_a_printed_command_gives_its_words_back_through_the_shell():
    words = ["plain", r"data=C:\für alle\a.csv::D:\b c" + "\\", r"\\host\c$\x", "x={0,1}*", "old=R&D (it's) <a|b>^;#"]
    line = shell_line([sys.executable, "-c", "import json,sys;print(json.dumps(sys.argv[1:]))", *words])
    assert json.loads(subprocess.check_output(line, shell=True)) == words


def test_the_settings_that_messages_advise_mean_the_same_in_every_shell():
    """cmd.exe passes single quotes on, so a pattern in them would match nothing."""
    code = "".join(path.read_text("utf-8") for path in Path(dist_la.__file__).parent.rglob("*.py"))
    advised = sorted(set(re.findall(r"""\b\w+\.\w+=(?:"[^"\s]+"|'[^'\s]+')""", code)))
    assert advised and not [setting for setting in advised if "'" in setting]
    line = " ".join([shell_line([sys.executable, "-c", "import json,sys;print(json.dumps(sys.argv[1:]))"]), *advised])
    assert json.loads(subprocess.check_output(line, shell=True)) == [setting.replace('"', "") for setting in advised]


def test_powershell_is_given_nothing_to_expand():
    assert quoted_for_windows('old=$(calc) $x `a "b" ”') == '"old=`$(calc) `$x ``a ""b"" `”"'


def test_an_evaluations_path_keeps_its_separators():
    _, settings = arguments.parse(["train", "auto", "data=x", "out=y", f"evaluate.jobs=knn data.val={Path('a/b')}"])
    assert str(Path("a/b")) in settings.stored()["evaluate"]["jobs"][0]


def test_piped_output_is_utf_8_whatever_the_code_page():
    words = [sys.executable, "-m", "dist_la", "train", "--help"]
    shown = subprocess.check_output(words, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert not shown.decode().isascii()


@pytest.mark.skipif(not IS_LINUX, reason="only Linux had releases with these places")
def test_linux_keeps_its_cache_and_private_records_where_they_were(tmp_path, monkeypatch):
    for name in ("DIST_LA_CACHE", "XDG_CACHE_HOME", "XDG_STATE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    for_storage("https://host/secret/0.tar")
    assert cache_folder() == tmp_path / ".cache/dist_la" and (tmp_path / ".local/state/dist_la/sources/salt").exists()


@pytest.mark.skipif(IS_WINDOWS, reason="there these are ordinary paths")
@pytest.mark.parametrize("stored", [r"C:\photos", r"\\server\photos", r"C:\a.csv::D:\photos"])
def test_a_run_from_windows_asks_for_its_images(stored):
    with pytest.raises(UsageError, match=r"data\.val is .*, a path on Windows\. Give its place"):
        from_storage(stored, "data.val")


@only_on_windows
def test_a_run_folder_cannot_choose_a_network_share(tmp_path, monkeypatch):
    """Opening one would send the user's login to its server. Nothing is opened here."""
    monkeypatch.setenv(STATE_VARIABLE, str(tmp_path))
    for stored in (r"\\localhost\photos\a", "//localhost/photos/a"):
        with pytest.raises(UsageError, match="your Windows login"):
            from_storage(stored, "data.val")
    for_storage(r"\\LOCALHOST\photos\b")
    assert from_storage(r"\\localhost\photos\a", "data.val") == r"\\localhost\photos\a"
