"""Lets the stock pipelines and preprocessors take more than three channels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from mmengine.dataset import Compose
from mmengine.registry import MODELS as ANY_MODELS
from mmpretrain.registry import MODELS, TRANSFORMS
from PIL import Image


@TRANSFORMS.register_module()
class ResizeBands:
    """Runs a stock `resize`, which cannot take many channels, and resizes each band alike."""

    def __init__(self, resize: dict) -> None:
        self.resize = Compose([resize])

    def __call__(self, results: dict) -> dict:
        bands = results["img"]
        results = self.resize({**results, "img": np.ascontiguousarray(bands[..., :3])})
        size = results["img"].shape[1::-1]
        planes = (Image.fromarray(band) for band in bands.transpose(2, 0, 1))
        return {
            **results,
            "img": np.dstack(
                [np.asarray(p.resize(size, Image.Resampling.BICUBIC)) for p in planes]
            ),
        }


@MODELS.register_module(name="BandsPreprocessor")
def bands_preprocessor(
    stock: dict, mean: Sequence[float], std: Sequence[float], **more: Any
) -> Any:
    """The stock one, with a mean and a deviation for each channel. mmdet's takes three at most."""
    plain: dict = {key: False for key in ("to_rgb", "bgr_to_rgb") if key in stock}
    built = ANY_MODELS.build({**stock, **more, **plain, "mean": [0.0], "std": [1.0]})
    built.mean, built.std = torch.tensor([mean, std]).view(2, -1, 1, 1)
    return built
