"""mmengine with names that are not UTF-8, and with configs that Windows saved.

Can go when `LocalVisBackend` stops handing paths to OpenCV, which crashes on such a name, and
when `Config` skips a byte-order mark.
"""

from pathlib import Path
from typing import IO, Any

import numpy as np
from mmengine.config import config
from mmengine.visualization import LocalVisBackend
from mmengine.visualization.vis_backend import force_init_env
from PIL import Image


@force_init_env
def _add_image(backend: Any, name: str, image: np.ndarray, step: int = 0, **options: Any) -> None:
    path = Path(backend._img_save_dir, f"{name}_{step}.png")
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(image).save(path)


def _open(file: Any, mode: str = "r", **options: Any) -> IO:
    if mode == "r":
        options["encoding"] = "utf-8-sig"
    return open(file, mode, **options)


LocalVisBackend.add_image = _add_image
config.open = _open
