import nbformat
import pytest
from huggingface_hub import hf_hub_download
from nbclient import NotebookClient

from tests.support import ROOT


def test_the_notebook_goes_from_photos_to_a_picture_and_a_model(tmp_path, monkeypatch):
    monkeypatch.delenv("ONEDNN_MAX_CPU_ISA")  # in the precision that a user gets
    try:
        hf_hub_download("facebook/dinov2-small", "model.safetensors")
    except OSError:
        pytest.skip("facebook/dinov2-small cannot be downloaded")
    notebook = nbformat.read(ROOT / "examples/photos_to_model.ipynb", as_version=4)
    NotebookClient(notebook, timeout=900).execute(cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 1
    answers = [line.partition(",")[0] for line in outputs[-1]["text"].splitlines()]
    assert answers == [f"{name}/0.png: {name}" for name in ("brick", "grass", "gravel")]
