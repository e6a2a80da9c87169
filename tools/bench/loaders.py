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
from cmtmae_mm.data.sources.files import sample_photos
from cmtmae_mm.data.sources.folders import find_images

LARGE_PHOTOS = 12
LARGE_SIZE = (4032, 3024)  # 12 megapixels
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


def stock(setting: Setting, batch_size: int) -> Work:
    """Loads through mmpretrain's pipeline for MAE."""
    init_default_scope("mmpretrain")
    pipeline = Compose(MAE_PIPELINE)
    files = find_images(setting.images)

    def load(draws: list[Draw]) -> object:
        samples = [pipeline({"img_path": str(files.path(image))}) for image, _ in draws]
        return default_collate(samples)

    return _on_one_core(load, len(files), batch_size)


def ours(setting: Setting, batch_size: int) -> Work:
    crops = ImageCrops(str(setting.images), (224, 224))
    crops.keep_copies_in(setting.scratch / f"copies-{batch_size}")
    return _on_one_core(crops.__getitem__, len(crops), batch_size)


def stock_large(setting: Setting) -> Work:
    return stock(_with_large_photos(setting), LARGE_PHOTOS)


def ours_large(setting: Setting) -> Work:
    """Loads all the large photos in each step, so only the step that warms up meets them anew."""
    return ours(_with_large_photos(setting), LARGE_PHOTOS)


def _on_one_core(load: Callable[[list[Draw]], object], images: int, batch_size: int) -> Work:
    torch.set_num_threads(1)
    cv2.setNumThreads(0)

    def work(step_done: Callable[[], None]) -> None:
        for first in count(step=batch_size):
            load([Draw(slot % images, slot) for slot in range(first, first + batch_size)])
            step_done()

    return work


def _with_large_photos(setting: Setting) -> Setting:
    """Returns the setting with photos that have the size and grain of a phone's 3 MB files."""
    folder = setting.scratch / "large"
    if not folder.exists():
        folder.mkdir()
        grain = Image.effect_noise(LARGE_SIZE, 64).convert("RGB")
        for index in range(LARGE_PHOTOS):
            photo = read_image(sample_photos().path(index)).resize(LARGE_SIZE)
            Image.blend(photo, grain, 0.06).save(folder / f"{index}.jpg", quality=92)
    return setting._replace(images=folder)
