"""An adapted run, which the tests of adapting and of the verdict share."""

import numpy as np
import pytest
import torch
from PIL import Image

from cmtmae_mm.cli import main
from tests.weights import public_models as public


def skip_charts(monkeypatch):
    """The report's charts take half of a tiny run's time."""
    monkeypatch.setattr("cmtmae_mm.viz.report.draw_charts", lambda *arguments: [])


@pytest.fixture(autouse=True)
def without_charts(monkeypatch):
    skip_charts(monkeypatch)


@pytest.fixture(scope="session")
def public_start(tmp_path_factory):
    torch.manual_seed(0)
    return public.save_transformers(tmp_path_factory.mktemp("start"), "dinov2_with_registers")


@pytest.fixture(scope="session")
def noise(tmp_path_factory):
    """Classes of 10 and 20 images that nothing tells apart, so every encoder makes mistakes."""
    root = tmp_path_factory.mktemp("noise")
    random = np.random.default_rng(0)
    for index in range(30):
        folder = root / ("<b" if index < 10 else "<")
        folder.mkdir(exist_ok=True)
        pixels = random.integers(256, size=(8, 8, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{index}.png")
    return root


@pytest.fixture(scope="session")
def adapt_command(photos, public_start, noise, tmp_path_factory):
    """Its last argument is the work folder."""
    sizes = ["--epochs", 4, "--batch-size", 8, "--image-size", 24]
    places = ["--init", public_start, "--val", noise, "--work-dir", tmp_path_factory.mktemp("run")]
    return ["pretrain", photos, *sizes, *places]


@pytest.fixture(scope="session")
def adapted(adapt_command):
    with pytest.MonkeyPatch.context() as monkeypatch:
        skip_charts(monkeypatch)
        assert main(list(map(str, adapt_command))) == 0
    return adapt_command[-1]
