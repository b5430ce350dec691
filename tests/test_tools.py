import importlib
import json
from pathlib import Path

import pytest
from PIL import Image

from tests.support import TINY
from tools.comparisons import race

ROOT = Path(__file__).parents[1]
SCRIPTS = sorted(".".join(path.relative_to(ROOT).with_suffix("").parts) for path in ROOT.glob("tools/**/*.py"))


@pytest.mark.parametrize("script", SCRIPTS)
def test_every_script_finds_what_it_imports_and_says_what_it_is_for(script):
    assert importlib.import_module(script).__doc__


@pytest.mark.slow
def test_the_race_trains_every_contender_and_draws_them(data, tmp_path):
    toy = [word for word in TINY if "epochs" not in word]
    words = [str(data / "shards"), str(data / "val"), str(tmp_path), *toy, "--epochs", "2", "--seconds", "0.2"]
    race.main([*words, "--optimizers", "muon:0.001", "--trial-seconds", "0.05"])
    results = [json.loads(path.read_text()) for path in tmp_path.glob("result-*.json")]
    assert sorted(each["name"] for each in results) == ["BYOL", "FastSiam", "SimCLR", "dist_la"]
    assert all(each["epochs"] > 0 and min(each[name] for name in race.MEASURES) > 50 for each in results)
    assert len(list(tmp_path.glob("trial-*.json"))) == 6 and Image.open(tmp_path / "race.png").width > 1000
