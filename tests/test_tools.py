import importlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SCRIPTS = sorted(".".join(path.relative_to(ROOT).with_suffix("").parts) for path in ROOT.glob("tools/**/*.py"))


@pytest.mark.parametrize("script", SCRIPTS)
def test_every_script_finds_what_it_imports_and_says_what_it_is_for(script):
    assert importlib.import_module(script).__doc__
