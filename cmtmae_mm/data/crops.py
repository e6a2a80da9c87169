"""The pre-training data: batches of random crops, as uint8."""

import math
import shutil
from collections.abc import Sequence
from functools import partial
from numbers import Integral
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import torch
from mmengine.dataset import Compose
from mmpretrain.registry import DATASETS
from mmpretrain.structures import DataSample
from torch import Tensor
from torch.utils.data import Dataset

from cmtmae_mm.data.decode import CropBox, DamagedImage, read_crop
from cmtmae_mm.data.fits import centre_box
from cmtmae_mm.data.loading import load_or_substitute
from cmtmae_mm.data.reduced import ReducedCopies
from cmtmae_mm.data.sampler import Draw
from cmtmae_mm.data.sources.files import sample_photos
from cmtmae_mm.data.sources.gather import Images
from cmtmae_mm.data.sources.listing import Listing, listing_for_run
from cmtmae_mm.data.teacher_store import TeacherStore
from cmtmae_mm.errors import UserError
from cmtmae_mm.image_options import ImageOptions
from cmtmae_mm.runtime.devices import GIB

BROWSED_SIZE = 224, 224  # for a tool that builds no model. Training refuses a missing size.
MAX_STRETCH = 4 / 3  # of a crop's aspect ratio, as in MAE
BOX_ATTEMPTS = 10  # as in torchvision


@DATASETS.register_module()
class ImageCrops(Dataset):
    """Random resized crops of a set of images.

    Our loop indexes it by a whole batch of draws, whose crops depend only on the seed. Under a
    stock loader or wrapper it gives one sample at a time, as a stock pipeline would.

    Args:
        data_root: Any IMAGES, as the commands take them; None gives the sample photos.
        size: Height and width. `PretrainRunner` supplies the model's.
        area: The range of the crop's share of the picture.
        crops_per_image: Give each image only this many fixed crops, whatever the seed, so that
            the teacher's outputs can be cached on disk.
        max_images: Use no more than this many, evenly spaced.
        exclude, bands, range: As the commands' options.
        listing: A saved list of these images. `PretrainRunner` supplies the run's own.
        copies_gib: The most disk for reduced copies of large photos, under `PretrainRunner`.
    """

    def __init__(
        self,
        data_root: Images | None,
        size: tuple[int, int] | None = None,
        area: tuple[float, float] = (0.2, 1.0),
        flip: bool = True,
        seed: int = 0,
        crops_per_image: int | None = None,
        max_images: int | None = None,
        exclude: Sequence[str] | None = None,
        bands: Sequence[int] | str | None = None,
        range: Sequence[float] | str | None = None,
        listing: str | None = None,
        copies_gib: float = 20,
    ) -> None:
        _check_settings(area, crops_per_image, copies_gib)
        options = ImageOptions.of({"bands": bands, "range": range})
        height, width = size or BROWSED_SIZE
        self.size = height, width
        self.area = area[0], area[1]
        self.flip = flip
        self.seed = seed
        self.crops_per_image = crops_per_image
        self.copies_gib = copies_gib

        self.listing: Listing | None = None
        if data_root is None:
            self.files = sample_photos()
        else:
            self.listing = listing_for_run(data_root, exclude, options, listing)
            self.files = self.listing.files
        if max_images is not None:
            self.files = self.files.spread(max_images)

        # In a copy of this size, even the smallest crop has its full resolution.
        smallest_side = math.sqrt(area[0])
        copy_size = math.ceil(height / smallest_side), math.ceil(width / smallest_side)
        self.copies = ReducedCopies(self.files, copy_size)
        self.stores: dict[str, TeacherStore] = {}  # by the key of their outputs in a batch
        self.metainfo: dict[str, Any] = {}
        self.pipeline = Compose([self._stock_crop])  # which mmpretrain's browse_dataset.py watches

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, draws: Any) -> dict[str, Any]:
        """Returns the batch for a list of draws, or a stock sample for one index."""
        if isinstance(draws, Integral):
            return self._stock_sample(int(draws))
        return self._batch(draws)

    def crop(self, draw: Draw) -> Tensor:
        """Returns the draw's crop, as uint8 (height, width, C)."""
        random = self._generator(draw)
        height, width = self.size
        choose_box = partial(
            random_box,
            aspect=width / height,
            area=self.area,
            random=random,
            centres_in_strips=self.files.has_simple_crops,
        )
        if self.files.has_simple_crops:
            source = self.files.source(draw.image)
            pixels = read_crop(source, self.size, choose_box, self.files.reading)
        else:
            pixels = self.copies.crop(draw.image, self.size, choose_box)
        if self.flip and random.random() < 0.5:
            return pixels.flip(1)
        return pixels

    def keep_copies_in(self, folder: Path) -> None:
        """Lets reduced copies take up to half of the free disk. Checkpoints need the rest."""
        free_bytes = shutil.disk_usage(folder.parent).free
        kept_bytes = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
        self.copies.folder = folder
        self.copies.budget = min(self.copies_gib * GIB, (free_bytes + kept_bytes) / 2)

    def _generator(self, draw: Draw) -> Random:
        if self.crops_per_image:
            return Random(f"{draw.image}/{draw.visit % self.crops_per_image}")
        return Random(f"{draw.image}/{self.seed}/{draw.visit}")

    def _batch(self, draws: Sequence[Draw]) -> dict[str, Any]:
        """Returns `inputs` (B, C, height, width), the `damaged` images, and any stored outputs."""
        loaded = load_or_substitute(self._crop_unless_hole, draws, len(self))
        batch: dict[str, Any] = {
            "inputs": torch.stack(loaded.samples).permute(0, 3, 1, 2),
            "damaged": loaded.damaged,
        }
        for key, store in self.stores.items():
            batch[key] = store.read([self._store_row(draw) for draw in loaded.draws])
        return batch

    def _crop_unless_hole(self, draw: Draw) -> Tensor:
        """Returns the draw's crop, which counts as damaged if a store has no outputs for it."""
        pixels = self.crop(draw)
        if any(store.is_hole(self._store_row(draw)) for store in self.stores.values()):
            path = self.files.path(draw.image)
            raise DamagedImage(f"{path} could not be read when the teacher's outputs were stored.")
        return pixels

    def _store_row(self, draw: Draw) -> int:
        crops_per_image = self.crops_per_image or 1
        return draw.image * crops_per_image + draw.visit % crops_per_image

    # What stock loaders, data set wrappers and tools need.

    def full_init(self) -> None:
        """Does nothing, since the images are listed already."""

    def get_data_info(self, index: int) -> dict[str, Any]:
        return {"img_path": str(self.files.path(index))}

    def _stock_sample(self, index: int) -> dict[str, Any]:
        pixels = torch.from_numpy(self.pipeline({"index": index})["img"])
        sample = DataSample(metainfo=self.get_data_info(index))
        return {"inputs": pixels.permute(2, 0, 1), "data_samples": sample}

    def _stock_crop(self, sample: dict[str, Any]) -> dict[str, Any]:
        """Crops as a stock pipeline does: in BGR, and by NumPy's global generator."""
        pixels = self.crop(Draw(sample["index"], visit=np.random.randint(2**31)))
        if pixels.shape[2] == 3:
            pixels = pixels.flip(2)
        return {"img": pixels.numpy()}


def _check_settings(
    area: tuple[float, float], crops_per_image: int | None, copies_gib: float
) -> None:
    if not 0 < area[0] <= area[1] <= 1:
        raise UserError(f"dataset.area is {area}; it must be a rising pair in (0, 1].")
    if crops_per_image is not None and crops_per_image < 1:
        raise UserError(
            f"dataset.crops_per_image is {crops_per_image}; it must be 1 or more, or None."
        )
    if not copies_gib >= 0:
        raise UserError(f"dataset.copies_gib is {copies_gib}; it must be 0 or more.")


def random_box(
    width: int,
    height: int,
    aspect: float,
    area: tuple[float, float],
    random: Random,
    centres_in_strips: bool = False,
) -> CropBox:
    """Draws MAE's random resized crop around `aspect`. torchvision's takes no generator.

    Where that finds no room, as in a strip, `area` is a share of the largest box that fits. With
    `centres_in_strips`, the result is that box, centred.
    """
    for _ in range(BOX_ATTEMPTS):
        pixels = width * height * random.uniform(*area)
        ratio = aspect * MAX_STRETCH ** random.uniform(-1, 1)
        box_width = math.sqrt(pixels * ratio) / width
        box_height = math.sqrt(pixels / ratio) / height
        if box_width <= 1 and box_height <= 1:
            left = random.uniform(0, 1 - box_width)
            top = random.uniform(0, 1 - box_height)
            return CropBox(left, top, left + box_width, top + box_height)

    nearest_ratio = min(max(width / height, aspect / MAX_STRETCH), aspect * MAX_STRETCH)
    if centres_in_strips:
        return centre_box(width, height, nearest_ratio)
    side_share = math.sqrt(random.uniform(*area))
    centred = centre_box(width, height, nearest_ratio, side_share)
    spare_width = 2 * centred.left
    spare_height = 2 * centred.top
    left = random.uniform(0, spare_width)
    top = random.uniform(0, spare_height)
    return CropBox(left, top, left + 1 - spare_width, top + 1 - spare_height)
