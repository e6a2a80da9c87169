import gc
import os
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from threading import Thread
from unittest.mock import Mock

import mmengine.config.config
import numpy as np
import pytest
import torch
from hypothesis import settings
from mmengine.registry import DefaultScope
from PIL import Image

from cmtmae_mm.cli import main
from cmtmae_mm.data.decode import read_image
from cmtmae_mm.data.sources.files import sample_photos
from cmtmae_mm.viz.masks import palette_image
from tests.support import make_clip, run_config, train

# With this, `auto` is fp32 on every CPU, here and in child processes.
os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX512_CORE_VNNI"

pytest_plugins = ["tests.simulated.plugin", "tests.finetuning.fixtures"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all that was imported
    # Laying out a config's text takes two fifths of a tiny run. Subprocesses still do it.
    mmengine.config.config.FormatCode = lambda text, **options: (text, False)


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    with DefaultScope.overwrite_default_scope("mmpretrain"):
        yield


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    return make_clip(tmp_path_factory.mktemp("clip"))


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Two class folders of eight crops each."""
    root = tmp_path_factory.mktemp("photos")
    for name, index in (("astronaut", 0), ("cat", 1)):
        (root / name).mkdir()
        photo = read_image(sample_photos().path(index)).resize((96, 96))
        for shift in range(8):
            photo.crop((4 * shift, 0, 4 * shift + 64, 80)).save(root / name / f"{shift}.jpg")
    return root


@pytest.fixture(scope="session")
def red(tmp_path_factory):
    root = tmp_path_factory.mktemp("red")
    (root / "red").mkdir()
    for index in range(4):
        Image.new("RGB", (48, 48), "red").save(root / "red" / f"{index}.png")
    return root


@pytest.fixture
def web(tmp_path, monkeypatch):
    """Serves `tmp_path` on this machine, and gives its URL."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def davis(tmp_path):
    """A red and a blue square that move over grey."""
    root = tmp_path / "DAVIS"
    for folder in ("ImageSets/2017", "JPEGImages/480p/squares", "Annotations/480p/squares"):
        (root / folder).mkdir(parents=True)
    (root / "ImageSets/2017/val.txt").write_bytes(b"\xef\xbb\xbfsquares \r\n\r\n")
    for frame in range(5):
        mask = np.zeros((96, 128), np.uint8)
        mask[8:40, 8 + 16 * frame : 40 + 16 * frame] = 1
        mask[56:88, 88 - 16 * frame : 120 - 16 * frame] = 2
        colours = np.uint8([[128] * 3, [255, 0, 0], [0, 0, 255]])[mask]
        Image.fromarray(colours).save(root / f"JPEGImages/480p/squares/{frame:05}.jpg")
        palette_image(mask).save(root / f"Annotations/480p/squares/{frame:05}.png")
    return root


@pytest.fixture(scope="session")
def trained(clip, photos, tmp_path_factory):
    """A folder with both stages of a tiny unbroken run."""
    folder = tmp_path_factory.mktemp("trained")
    for stage in (1, 2):
        train(run_config(clip, photos, folder, stage))
    return folder


@pytest.fixture(scope="session")
def mini_run(clip, photos, tmp_path_factory):
    """The work folder of `cmtmae pretrain` with the mini model."""
    folder = tmp_path_factory.mktemp("mini")
    options = [
        "--teacher",
        clip,
        "--epochs",
        2,
        "--batch-size",
        8,
        "--val",
        photos,
        "--model",
        "mini",
        "--recipe",
        "paper",
    ]
    assert main(list(map(str, ["pretrain", photos, "--work-dir", folder, *options]))) == 0
    return folder


@pytest.fixture
def cmtmae(capsys):
    """Runs a command that must succeed, and returns its standard output."""

    def call(*arguments):
        capsys.readouterr()
        code = main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        assert code == 0, err
        return out

    return call


@pytest.fixture
def refused(capsys):
    """Runs a command that must end as a user's mistake, and returns the message."""

    def call(*arguments):
        capsys.readouterr()
        try:
            code = main(list(map(str, arguments)))
        except SystemExit as stop:
            code = stop.code
        message = capsys.readouterr().err.partition("Error: ")[2]
        assert code == 2
        assert 1 <= len(message.splitlines()) <= 2
        return message

    return call


@pytest.fixture
def warnings(monkeypatch):
    monkeypatch.setattr("cmtmae_mm.runtime.console._warn_once", said := Mock())
    return lambda: "\n".join(call.args[1] for call in said.call_args_list)
