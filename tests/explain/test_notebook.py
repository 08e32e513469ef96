"""The example notebook runs in a real kernel, and shows what its text says."""

import re
from pathlib import Path

import pytest

import pydecode

nbformat = pytest.importorskip("nbformat")
NOTEBOOK = Path(__file__).parents[2] / "examples" / "decoding.ipynb"


def test_the_notebook_is_stored_without_outputs():
    assert not any(cell.get("outputs") for cell in nbformat.read(NOTEBOOK, 4).cells)


@pytest.mark.models
@pytest.mark.slow
def test_the_notebook_runs_and_shows_its_pictures_and_tables(tmp_path, monkeypatch):
    for extra in ("torch", "transformers", "matplotlib", "ipykernel"):
        pytest.importorskip(extra)
    nbclient = pytest.importorskip("nbclient")
    monkeypatch.setenv("PYTHONPATH", str(Path(pydecode.__file__).parents[1]), prepend=":")
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbclient.execute(nbformat.read(NOTEBOOK, 4), cwd=str(tmp_path))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    shown = [output.get("data", {}) for output in outputs]
    assert sum("image/png" in data for data in shown) == 6
    assert sum("<table" in data.get("text/html", "") for data in shown) == 2
    printed = "".join(output.get("text", "") for output in outputs)
    greedy, beams = map(float, re.findall(r"logprob (-[\d.]+)", printed))
    assert beams > greedy + 1
