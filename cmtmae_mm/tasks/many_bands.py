"""Lets the stock pipelines and preprocessors take more than three channels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from mmengine.dataset import Compose
from mmengine.registry import MODELS as ANY_MODELS
from mmpretrain.registry import MODELS, TRANSFORMS
from PIL import Image

from cmtmae_mm.data.pipelines import type_name
from cmtmae_mm.tasks.config_parts import ConfigParts
from cmtmae_mm.tasks.predictions import width_and_height


def with_many_bands(parts: ConfigParts) -> ConfigParts:
    """Wraps a task's preprocessor and its resizing steps in the two types below."""
    stock = {"type": "ClsDataPreprocessor", **parts.model["data_preprocessor"]}
    mean, std = stock.pop("mean"), stock.pop("std")
    wrapped = {"type": "mmpretrain.BandsPreprocessor", "stock": stock, "mean": mean, "std": std}
    return parts._replace(
        model=parts.model | {"data_preprocessor": wrapped},
        train_steps=list(map(_for_many_bands, parts.train_steps)),
        val_steps=list(map(_for_many_bands, parts.val_steps)),
    )


def _for_many_bands(step: dict) -> dict:
    if "Resize" in type_name(step):
        return {"type": "mmpretrain.ResizeBands", "resize": step}
    return step


@TRANSFORMS.register_module()
class ResizeBands:
    """Runs a stock `resize`, which cannot take many channels, and resizes each band alike."""

    def __init__(self, resize: dict) -> None:
        self.resize = Compose([resize])

    def __call__(self, results: dict) -> dict:
        image = results["img"]
        results = self.resize({**results, "img": np.ascontiguousarray(image[..., :3])})
        size = width_and_height(results["img"])
        bands = [
            np.asarray(Image.fromarray(band).resize(size, Image.Resampling.BICUBIC))
            for band in image.transpose(2, 0, 1)
        ]
        return {**results, "img": np.dstack(bands)}


@MODELS.register_module(name="BandsPreprocessor")
def bands_preprocessor(
    stock: dict, mean: Sequence[float], std: Sequence[float], **more: Any
) -> Any:
    """Builds the `stock` one with statistics for each channel. mmdet's takes three at most."""
    no_swap = {key: False for key in ("to_rgb", "bgr_to_rgb") if key in stock}
    preprocessor = ANY_MODELS.build(stock | more | no_swap | {"mean": [0.0], "std": [1.0]})
    preprocessor.mean, preprocessor.std = torch.tensor([mean, std]).view(2, -1, 1, 1)
    return preprocessor
