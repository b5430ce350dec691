import shutil

import pytest

from tests.support import run


@pytest.fixture(scope="session")
def fitted(data, finished_run, tmp_path_factory):
    """A classifier of blue, green and red, whose run is gone."""
    folder = tmp_path_factory.mktemp("classifier")
    shutil.copytree(finished_run, folder / "run")
    run("classifier", "fit", folder / "run", f"data={data / 'val'}", f"out={folder / 'made'}")
    shutil.rmtree(folder / "run")
    return folder / "made"


@pytest.fixture
def birds(fitted, tmp_path):
    """A copy that a test may change."""
    return shutil.copytree(fitted, tmp_path / "birds")
