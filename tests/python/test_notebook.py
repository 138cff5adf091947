"""Runs the notebook from top to bottom, in a kernel as Jupyter does."""

from pathlib import Path

import nbclient
import nbformat

NOTEBOOK = Path(__file__).parents[2] / "examples" / "tour.ipynb"


def test_the_tour_runs_and_shows_tables(tmp_path):
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=300)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    table, comparison = (
        output.data["text/html"] for output in outputs if "text/html" in output.get("data", {})
    )
    assert table.count("weight_quantizer") == 12
    assert "PEIR" in comparison
    assert "12 weights" in outputs[-1].text
