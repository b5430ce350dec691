"""The manual's notebook, in a real Jupyter kernel."""

import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient


@pytest.mark.slow
def test_the_notebook_goes_from_images_to_predictions(tmp_path):
    notebook = nbformat.read(Path(__file__).parents[1] / "docs/walkthrough.ipynb", as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(re.search(r"^\s*[!%]|subprocess", cell.source, re.M) for cell in code)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    shown = "".join(output.get("text", "") for cell in code for output in cell.outputs)
    assert int(re.search(r"(\d+)% of the 570 images", shown)[1]) > 50  # five times chance
    assert "%|" in shown and "Warning" not in shown  # a progress bar, and nothing that looks like a fault
    assert re.fullmatch(r"\['\d'\]", code[-1].outputs[-1]["data"]["text/plain"])
    assert len((tmp_path / "predictions.csv").read_text().splitlines()) == 601
