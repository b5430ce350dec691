import os
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

from dist_la.encoders.stored_run import StoredRun
from dist_la.errors import UsageError
from dist_la.jobs.report.bank import measure_density
from tests.support import online_words, run, train_words

NAMES = {"blue": "<img src=x onerror=alert(1)>", "green": "$5 & $10_\\frac", "red": "_é猫\x01"}


def figures(folder):
    assert {path.stem for path in folder.glob("*.svg")} == {path.stem for path in folder.glob("*.png")}
    return {path.stem: " ".join(ElementTree.parse(path).getroot().itertext()) for path in folder.glob("*.svg")}


@pytest.fixture(scope="module")
def page(data, tmp_path_factory):
    """Of a run of each kind, on classes whose names are markup."""
    folder = tmp_path_factory.mktemp("report")
    for split, target in (("train", "shards"), ("val", "val")):
        for colour, name in NAMES.items():
            shutil.copytree(data / split / colour, folder / target / name)
    shutil.copy(data / "val/red/000.jpg", folder / "val" / NAMES["blue"] / "wrong.jpg")
    run(*train_words(folder / "shards", first := folder / "<b>la", f"data.val={folder / 'val'}"))
    run("eval", "linear", first, "layers=conv1,pooled")
    run("eval", "ncm", first, "methods=ncm", "shots=1,5")
    run(*online_words(folder, folder / "er", "method=er"))
    run("report", first, folder / "er", f"out={folder}")
    return folder / "report.html"


def test_every_figure_is_there_and_names_stay_text(page):
    found, html = figures(page.parent / "report-figures"), page.read_text()
    assert set(found) == {
        *("curves", "phases", "density", "probe-by-layer", "new-classes"),
        *(f"run-1-{name}" for name in ("nearest-rightly", "nearest-wrongly", "map", "clusters")),
        *(f"run-2-{name}" for name in ("tasks", "confusion", "buffer")),
    }
    for name in ("run-1-map", "run-2-buffer"):
        assert all(label.replace("\x01", "\ufffd") in found[name] for label in NAMES.values())
    assert html.count("<img") == len(found) and "<b>" not in html and "Left out" not in html


def test_density_equals_a_dense_search(finished_run):
    stored = StoredRun(finished_run)
    local, background, words = measure_density(stored)
    cosines = (stored.bank.rows @ stored.bank.rows.T).fill_diagonal_(-torch.inf).sort(descending=True).values
    assert words == "ranks 1 to 6, and 12 to 50"
    np.testing.assert_allclose(
        [local, background], [cosines[:, :6].mean(dim=1), cosines[:, 11:50].mean(dim=1)], atol=1e-6
    )


def test_without_labels_and_then_without_the_images(data, tmp_path):
    shutil.copytree(data / "train/red", tmp_path / "photos")
    run(*train_words(tmp_path / "photos", out := tmp_path / "run", "method=ir", "epochs=1"))
    run("report", out)
    assert set(figures(out / "report-figures")) == {"curves", "phases", "density", "nearest-some", "map", "clusters"}
    (tmp_path / "photos").rename(tmp_path / "moved")
    run("report", out, f"out={tmp_path / 'later.html'}")
    assert set(figures(tmp_path / "later-figures")) == {"curves", "phases", "density"}
    assert "Left out: found nothing" in (tmp_path / "later.html").read_text()


def test_a_small_labelled_set_serves_unlabelled_training_images(data, tmp_path):
    (tmp_path / "list.txt").write_text("\n".join(map(str, data.glob("train/*/*"))))
    run(*train_words(tmp_path / "list.txt", tmp_path, f"data.val={data / 'val'}", "max_steps=5"))
    run("report", tmp_path, "classes=red,blue")
    found = figures(tmp_path / "report-figures")
    assert "nearest-rightly" in found and "red" in found["map"].split() and "green" not in found["map"].split()


def test_mistakes_are_named(finished_run, tmp_path):
    with pytest.raises(UsageError, match="not a run folder"):
        run("report", finished_run, tmp_path)
    with pytest.raises(UsageError, match=r"no class pink\. The classes: blue, green, red"):
        run("report", finished_run, "classes=red,pink")


@pytest.mark.slow
def test_the_page_in_a_browser(page, tmp_path):
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        assert not os.environ.get("REQUIRE_BROWSER"), "chromium and chromedriver are not on PATH"
        pytest.skip("needs chromium and chromedriver")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    quiet = ["background-networking", "component-update", "sync", "quic", "gpu"]
    flags = ["--headless", "--window-size=1280,800", f"--user-data-dir={tmp_path / 'profile'}", "--no-first-run"]
    for flag in [*flags, *(f"--disable-{name}" for name in quiet), *["--no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        browser.get(shutil.copy(page, tmp_path / "alone.html").as_uri())  # away from its figures' files
        widths = browser.execute_script("return [...document.images].map(image => image.naturalWidth && image.width)")
        assert len(widths) == 12 and min(widths) > 900
        assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")
        assert browser.title == "<b>la, er" and not browser.find_elements("css selector", "b, script")
        assert not browser.get_log("browser")
