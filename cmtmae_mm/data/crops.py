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

from cmtmae_mm.data.decode import DamagedImage, read_crop
from cmtmae_mm.data.fits import random_box
from cmtmae_mm.data.reduced import ReducedCopies
from cmtmae_mm.data.sampler import Draw
from cmtmae_mm.data.sources.gather import Images
from cmtmae_mm.data.sources.listing import own_listing
from cmtmae_mm.data.sources.samples import sample_photos
from cmtmae_mm.data.substitutes import load_or_substitute
from cmtmae_mm.data.teacher_store import TeacherStore
from cmtmae_mm.errors import UserError
from cmtmae_mm.image_options import ImageOptions
from cmtmae_mm.runtime.devices import GIB

BROWSED_SIZE = 224, 224  # for a tool that builds no model. Training refuses a missing size.


@DATASETS.register_module()
class ImageCrops(Dataset):
    """Our loop indexes it by a whole batch of draws, whose crops depend only on the seed.

    Under a stock loader or wrapper it gives one sample at a time, as a stock pipeline would.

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
        size = size or BROWSED_SIZE
        if not 0 < area[0] <= area[1] <= 1:
            raise UserError(f"dataset.area is {area}; it must be a rising pair in (0, 1].")
        if crops_per_image is not None and crops_per_image < 1:
            raise UserError(
                f"dataset.crops_per_image is {crops_per_image}; it must be 1 or more, or None."
            )
        given = ImageOptions.of({"bands": bands, "range": range})
        self.listing = (
            None if data_root is None else own_listing(data_root, exclude, given, listing)
        )
        self.files = self.listing.files if self.listing else sample_photos()
        if max_images is not None:
            self.files = self.files.spread(max_images)
        self.size, self.area, self.flip = (size[0], size[1]), (area[0], area[1]), flip
        self.crops_per_image, self.seed = crops_per_image, seed
        self.stores: dict[str, TeacherStore] = {}  # by the key of their outputs in a batch
        if not copies_gib >= 0:
            raise UserError(f"dataset.copies_gib is {copies_gib}; it must be 0 or more.")
        height, width = (math.ceil(side / math.sqrt(area[0])) for side in self.size)
        self.copies, self.copies_gib = ReducedCopies(self.files, (height, width)), copies_gib
        self.metainfo: dict[str, Any] = {}
        self.pipeline = Compose([self._stock_crop])  # which mmpretrain's browse_dataset.py watches

    def keep_copies_in(self, folder: Path) -> None:
        """They leave half of the free disk to the checkpoints."""
        room = shutil.disk_usage(folder.parent).free / 2
        room += sum(file.stat().st_size for file in folder.glob("*.safetensors")) / 2
        self.copies.folder, self.copies.budget = folder, min(self.copies_gib * GIB, room)

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, draws: Any) -> dict[str, Any]:
        if not isinstance(draws, Integral):
            return self._batch(draws)
        pixels = torch.from_numpy(self.pipeline({"index": int(draws)})["img"])
        sample = DataSample(metainfo=self.get_data_info(int(draws)))
        return {"inputs": pixels.permute(2, 0, 1), "data_samples": sample}

    def _stock_crop(self, sample: dict[str, Any]) -> dict[str, Any]:
        """In BGR, as a stock pipeline's."""
        pixels = self.crop(Draw(sample["index"], np.random.randint(2**31)))
        return {"img": (pixels.flip(2) if pixels.shape[2] == 3 else pixels).numpy()}

    def full_init(self) -> None:
        """For mmengine's data set wrappers, like `get_data_info`."""

    def get_data_info(self, index: int) -> dict[str, Any]:
        return {"img_path": str(self.files.path(index))}

    def _batch(self, draws: Sequence[Draw]) -> dict[str, Any]:
        """RGB `inputs` (B, 3, height, width), why each `damaged` file failed, and any outputs."""
        used, crops, damaged = load_or_substitute(self._stored_crop, draws, len(self))
        batch = {"inputs": torch.stack(crops).permute(0, 3, 1, 2), "damaged": damaged}
        rows = list(map(self._row, used))
        return batch | {key: store.read(rows) for key, store in self.stores.items()}

    def _row(self, draw: Draw) -> int:
        fixed = self.crops_per_image or 1
        return draw.image * fixed + draw.visit % fixed

    def _stored_crop(self, draw: Draw) -> Tensor:
        pixels = self.crop(draw)
        if any(store.is_hole(self._row(draw)) for store in self.stores.values()):
            path = self.files.path(draw.image)
            raise DamagedImage(f"{path} could not be read when the teacher's outputs were stored.")
        return pixels

    def crop(self, draw: Draw) -> Tensor:
        image, visit = draw
        crop = visit % self.crops_per_image if self.crops_per_image else f"{self.seed}/{visit}"
        random = Random(f"{image}/{crop}")
        box = partial(
            random_box,
            aspect=self.size[1] / self.size[0],
            area=self.area,
            random=random,
            centres_in_strips=self.files.has_simple_crops,
        )
        if self.files.has_simple_crops:
            pixels = read_crop(self.files.source(image), self.size, box, self.files.reading)
        else:
            pixels = self.copies.crop(image, self.size, box)
        return pixels.flip(1) if self.flip and random.random() < 0.5 else pixels
