"""The pre-training data: batches of random crops, as uint8."""

from collections.abc import Sequence
from functools import partial
from random import Random
from typing import Any

import torch
from mmpretrain.registry import DATASETS
from torch import Tensor
from torch.utils.data import Dataset

from cmtmae_mm.data.boxes import random_box
from cmtmae_mm.data.decode import DamagedImage, read_crop
from cmtmae_mm.data.sampler import Draw
from cmtmae_mm.data.sources.folders import find_images
from cmtmae_mm.data.sources.samples import sample_photos
from cmtmae_mm.data.teacher_store import TeacherStore
from cmtmae_mm.errors import UserError

MAX_SUBSTITUTES = 100


@DATASETS.register_module()
class ImageCrops(Dataset):
    """Indexed by a whole batch of draws. A crop depends only on the seed and the draw.

    Args:
        data_root: Any folder of images; None gives the sample photos.
        size: Height and width. The training loop supplies the model's.
        area: The range of the crop's share of the picture.
        views: Give each image only this many fixed crops, whatever the seed, so that the
            teacher's outputs can be stored (fast recipe).
    """

    def __init__(
        self,
        data_root: str | None,
        size: tuple[int, int],
        area: tuple[float, float] = (0.2, 1.0),
        flip: bool = True,
        views: int | None = None,
        seed: int = 0,
    ) -> None:
        if not 0 < area[0] <= area[1] <= 1:
            raise UserError(f"dataset.area is {area}; it must be a rising pair in (0, 1].")
        if views is not None and views < 1:
            raise UserError(f"dataset.views is {views}; it must be 1 or more, or None.")
        self.files = sample_photos() if data_root is None else find_images(data_root)
        self.size, self.area, self.flip = (size[0], size[1]), (area[0], area[1]), flip
        self.views, self.seed = views, seed
        self.store: TeacherStore | None = None

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, draws: Sequence[Draw]) -> dict[str, Any]:
        """`inputs` (B, 3, height, width), why each `damaged` file was replaced, and `teacher`."""
        damaged: dict[int, str] = {}
        used, crops = zip(*(self._crop_or_substitute(draw, damaged) for draw in draws), strict=True)
        batch = {"inputs": torch.stack(crops).permute(0, 3, 1, 2), "damaged": damaged}
        if self.store and self.views:
            rows = [image * self.views + visit % self.views for image, visit in used]
            return {**batch, "teacher": self.store.read(rows)}
        return batch

    def _crop_or_substitute(self, draw: Draw, damaged: dict[int, str]) -> tuple[Draw, Tensor]:
        """Another image takes a damaged one's place, so every rank keeps full batches."""
        image, visit = draw
        for attempt in range(MAX_SUBSTITUTES):
            try:
                return Draw(image, visit), self._crop(image, visit)
            except DamagedImage as error:
                damaged[image] = last = str(error)
                image = Random(f"{draw}/{attempt}").randrange(len(self))
        raise UserError(
            f"No readable image in {self.files.root} after {MAX_SUBSTITUTES} tries. {last}"
        )

    def _crop(self, image: int, visit: int) -> Tensor:
        view = visit % self.views if self.views else f"{self.seed}/{visit}"
        random = Random(f"{image}/{view}")
        box = partial(random_box, aspect=self.size[1] / self.size[0], area=self.area, random=random)
        pixels = read_crop(self.files.path(image), self.size, box)
        return pixels.flip(1) if self.flip and random.random() < 0.5 else pixels
