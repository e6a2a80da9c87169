"""mmengine with unusual names, and with configs that Windows saved.

Can go when `LocalVisBackend` stops handing paths to OpenCV, which crashes on one that is not UTF-8,
and when `Config` skips a byte-order mark and escapes its own templates in what it writes.
"""

import re
from pathlib import Path
from types import MethodType
from typing import IO, Any
from unittest.mock import patch

import numpy as np
from mmengine.config import Config, config
from mmengine.visualization import LocalVisBackend, Visualizer
from mmengine.visualization.vis_backend import force_init_env
from PIL import Image


def save_images_with_pillow(visualizer: Visualizer) -> None:
    for backend in visualizer._vis_backends.values():
        if type(backend) is LocalVisBackend:
            backend.add_image = MethodType(_add_image, backend)


def read_config(path: Path) -> Config:
    with patch.object(config, "open", _open, create=True):
        return Config.fromfile(path)


def config_text(config: Config) -> str:
    """The config as a program that reads back equal, whatever its paths and names hold.

    On reading, mmengine takes `{{` for the start of a template, even within a string.
    """
    return re.sub(r"\{(?=\{)", r"\\x7b", config.pretty_text)


@force_init_env
def _add_image(backend: Any, name: str, image: np.ndarray, step: int = 0, **options: Any) -> None:
    path = Path(backend._img_save_dir, f"{name}_{step}.png")
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(image).save(path, compress_level=1)


def _open(file: Any, mode: str = "r", **options: Any) -> IO:
    if mode == "r":
        options["encoding"] = "utf-8-sig"
    return open(file, mode, **options)
