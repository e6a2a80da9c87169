"""Lets mmengine take configs that Windows saved, and paths that hold any characters.

Can go when `Config` skips a byte-order mark and escapes its own templates in what it writes, and
when `LocalVisBackend` stops handing paths to OpenCV.
"""

import re
from pathlib import Path
from typing import IO, Any
from unittest.mock import patch

import numpy as np
from mmengine.config import Config
from mmengine.visualization import LocalVisBackend, Visualizer
from mmengine.visualization.vis_backend import force_init_env
from PIL import Image


def read_config(path: Path) -> Config:
    """Reads a config and its `_base_` files, any of which may start with a byte-order mark."""
    # mmengine finds and opens each of these files itself, and takes no encoding for them.
    with patch("mmengine.config.config.open", _open_skipping_mark, create=True):
        return Config.fromfile(path)


def _open_skipping_mark(file: Any, mode: str = "r", **options: Any) -> IO:
    if mode == "r":
        options["encoding"] = "utf-8-sig"
    return open(file, mode, **options)


def config_text(config: Config) -> str:
    """Returns the config as a program that reads back equal, whatever its paths and names hold.

    On reading, mmengine takes `{{` for the start of a template, even within a string. So the first
    brace is written as an escape.
    """
    return re.sub(r"\{(?=\{)", r"\\x7b", config.pretty_text)


def save_images_with_pillow(visualizer: Visualizer) -> None:
    """Turns each `LocalVisBackend`, which is what configs name, into a `PillowVisBackend`."""
    for backend in visualizer._vis_backends.values():
        if type(backend) is LocalVisBackend:
            backend.__class__ = PillowVisBackend


class PillowVisBackend(LocalVisBackend):
    """Saves pictures with Pillow, since OpenCV crashes on a path that is not UTF-8."""

    @force_init_env
    def add_image(self, name: str, image: np.ndarray, step: int = 0, **options: Any) -> None:
        path = Path(self._img_save_dir, f"{name}_{step}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path, compress_level=1)
