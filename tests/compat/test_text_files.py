"""mmengine takes configs that Windows saved, and paths that hold any characters."""

import os

import numpy as np
from mmengine.config import Config
from mmengine.visualization import Visualizer
from PIL import Image

from cmtmae_mm.compat.text_files import config_text, read_config, save_images_with_pillow
from tests.forks import Forked


def test_a_config_and_its_bases_may_start_with_a_byte_order_mark(tmp_path):
    texts = {
        "run.py": '_base_ = ["base.py", "base.json"]\nepochs = 2',
        "base.py": 'name = "café"',
        "base.json": '{"seed": 1}',
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text, encoding="utf-8-sig")
    assert read_config(tmp_path / "run.py").to_dict() == {"name": "café", "seed": 1, "epochs": 2}


def test_a_saved_config_keeps_names_that_are_templates_or_no_text(tmp_path):
    paths = {"braces": "{{fileDirname}}/{{{$HOME:x}}}", "latin": os.fsdecode(b"caf\xe9")}
    (tmp_path / "saved.py").write_text(config_text(Config(paths)), encoding="utf-8")
    assert read_config(tmp_path / "saved.py").to_dict() == paths


def test_a_picture_is_saved_in_a_folder_whose_name_is_not_utf_8(tmp_path):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    pixels = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)

    def save():
        visualizer = Visualizer(vis_backends=[dict(type="LocalVisBackend")], save_dir=str(folder))
        save_images_with_pillow(visualizer)
        visualizer.add_image("panels", pixels, step=3)

    Forked(save).result()  # OpenCV would end the process
    assert np.array_equal(Image.open(folder / "vis_data/vis_image/panels_3.png"), pixels)
