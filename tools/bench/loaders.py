"""The loading contenders: from files to a uint8 batch of 224 px crops, on one core."""

from collections.abc import Callable
from itertools import count

import cv2
import torch
from mmengine.dataset import Compose, default_collate
from mmengine.registry import init_default_scope

from bench.setting import Setting, Work
from cmtmae_mm.data import ImageCrops
from cmtmae_mm.data.sampler import Draw
from cmtmae_mm.data.sources.folders import find_images

BATCH_SIZE = 240
MAE_PIPELINE = [
    {"type": "LoadImageFromFile"},
    {
        "type": "RandomResizedCrop",
        "scale": 224,
        "crop_ratio_range": (0.2, 1.0),
        "backend": "pillow",
        "interpolation": "bicubic",
    },
    {"type": "RandomFlip", "prob": 0.5},
    {"type": "PackInputs"},
]


def _on_one_core(load: Callable[[list[Draw]], object], images: int) -> Work:
    torch.set_num_threads(1)
    cv2.setNumThreads(0)

    def work(step_done: Callable[[], None]) -> None:
        for first in count(step=BATCH_SIZE):
            load([Draw(slot % images, slot) for slot in range(first, first + BATCH_SIZE)])
            step_done()

    return work


def stock(setting: Setting) -> Work:
    init_default_scope("mmpretrain")
    pipeline, files = Compose(MAE_PIPELINE), find_images(setting.images)

    def load(draws: list[Draw]) -> object:
        return default_collate([pipeline({"img_path": str(files.path(i))}) for i, _ in draws])

    return _on_one_core(load, len(files))


def ours(setting: Setting) -> Work:
    crops = ImageCrops(str(setting.images), (224, 224))
    return _on_one_core(crops.__getitem__, len(crops))
