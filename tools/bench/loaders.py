"""The loading contenders: from files to a uint8 batch of 224 px crops, on one core."""

from collections.abc import Callable
from itertools import count

import cv2
import torch
from mmengine.dataset import Compose, default_collate
from mmengine.registry import init_default_scope
from PIL import Image

from bench.setting import Setting, Work
from cmtmae_mm.data.crops import ImageCrops
from cmtmae_mm.data.decode import read_image
from cmtmae_mm.data.sampler import Draw
from cmtmae_mm.data.sources.folders import find_images
from cmtmae_mm.data.sources.samples import sample_photos

BATCH_SIZE = 240
LARGE_PHOTOS, LARGE_SIZE = 12, (4032, 3024)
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


def _on_one_core(load: Callable[[list[Draw]], object], images: int, batch: int) -> Work:
    torch.set_num_threads(1)
    cv2.setNumThreads(0)

    def work(step_done: Callable[[], None]) -> None:
        for first in count(step=batch):
            load([Draw(slot % images, slot) for slot in range(first, first + batch)])
            step_done()

    return work


def stock(setting: Setting, batch: int = BATCH_SIZE) -> Work:
    init_default_scope("mmpretrain")
    pipeline, files = Compose(MAE_PIPELINE), find_images(setting.images)

    def load(draws: list[Draw]) -> object:
        return default_collate([pipeline({"img_path": str(files.path(i))}) for i, _ in draws])

    return _on_one_core(load, len(files), batch)


def ours(setting: Setting, batch: int = BATCH_SIZE) -> Work:
    crops = ImageCrops(str(setting.images), (224, 224))
    crops.keep_copies_in(setting.scratch / f"copies-{batch}")
    return _on_one_core(crops.__getitem__, len(crops), batch)


def stock_large(setting: Setting) -> Work:
    return stock(_with_large_photos(setting), LARGE_PHOTOS)


def ours_large(setting: Setting) -> Work:
    """A step is one pass, so the step that warms up is the only first pass."""
    return ours(_with_large_photos(setting), LARGE_PHOTOS)


def _with_large_photos(setting: Setting) -> Setting:
    """12 megapixels, with the grain that makes a phone's file about 3 MB."""
    if not (folder := setting.scratch / "large").exists():
        folder.mkdir()
        grain = Image.effect_noise(LARGE_SIZE, 64).convert("RGB")
        for index in range(LARGE_PHOTOS):
            photo = read_image(sample_photos().path(index)).resize(LARGE_SIZE)
            Image.blend(photo, grain, 0.06).save(folder / f"{index}.jpg", quality=92)
    return setting._replace(images=folder)
