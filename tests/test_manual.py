"""The README's commands and the manual's examples, as they are written."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.support import COLOURS, picture, run, write_tree

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.S | re.M)
    return [text for kind, text in found if kind == language]


@pytest.mark.slow
def test_the_readmes_commands(tmp_path, monkeypatch):
    """`submit` needs a cluster, and `adapt`, which downloads its weights, is cut short."""
    monkeypatch.chdir(tmp_path)
    write_tree(tmp_path / "photos", {"blue": 20, "green": 20, "red": 20})
    write_tree(tmp_path / "labelled", {"blue": 5, "green": 5, "red": 5}, seed=1)
    write_tree(tmp_path, {"yellow": 5}).joinpath("yellow").rename("herons")
    picture(9, COLOURS["yellow"]).save(tmp_path / "photos/heron.jpg")
    lines = [line for block in blocks(PAGES[0], "") for line in block.splitlines() if line.startswith("dist-la ")]
    for words in (shlex.split(line, comments=True)[1:] for line in lines):
        if words[0] != "submit":
            run(*words, *["max_steps=2", "image.size=32"] * ("adapt" in words))
    predicted = dict(line.split(",")[:2] for line in (tmp_path / "predictions.csv").read_text().splitlines()[1:])
    assert len(predicted) == 61 and predicted["heron.jpg"] == "heron" and (tmp_path / "runs/a/report.html").exists()


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_the_python_examples(page, finished_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/a").symlink_to(finished_run)
    x, pictures = np.random.default_rng(0).normal(size=(30, 4)), [picture(seed) for seed in range(4)]
    given = {
        **{
            "rows": torch.randn(400, 8),
            "embeddings": F.normalize(torch.randn(3, 8)).requires_grad_(),
            "ids": [1, 2, 3],
        },
        **{"x": x, "y": ["sparrow", "gull"] * 15, "x_new": x + 5, "y_new": ["heron"] * 30, "x_test": x},
        **{"picture": pictures[0], "pictures": pictures, "stream": [(pictures, ["heron", "gull"] * 2)] * 2},
    }
    for example in blocks(page, "python"):
        exec(example, names := dict(given))
        assert len(names) > len(given) + 2  # it has made something beside its imports


def test_links_lead_somewhere():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / name if name else page
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert target.exists() and anchor in ("", *anchors), f"{page.name}: {name}#{anchor}"
