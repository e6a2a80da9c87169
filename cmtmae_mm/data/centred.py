"""Centre crops of a list of images, for evaluation."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from cmtmae_mm.data.boxes import centre_box
from cmtmae_mm.data.decode import DamagedImage, read_crop
from cmtmae_mm.data.sources.folders import ImageFiles
from cmtmae_mm.errors import UserError
from cmtmae_mm.runtime.log import warn
from cmtmae_mm.weights.spec import CROP_SHARE


class Batch(NamedTuple):
    names: list[str]
    images: Tensor  # uint8 (B, 3, height, width)


def centre_crop(path: Path | Image.Image, size: tuple[int, int]) -> Tensor:
    box = partial(centre_box, aspect=size[1] / size[0], share=CROP_SHARE)
    return read_crop(path, size, box).permute(2, 0, 1)


class _CentreCrops(Dataset):
    def __init__(self, files: ImageFiles, size: tuple[int, int]) -> None:
        self.files, self.size = files, size

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[str, Tensor | str]:
        try:
            return self.files[index], centre_crop(self.files.path(index), self.size)
        except DamagedImage as error:
            return self.files[index], str(error)


def _collate(items: list[tuple[str, Tensor | str]]) -> tuple[Batch | None, list[str]]:
    good = {name: crop for name, crop in items if isinstance(crop, Tensor)}
    batch = Batch(list(good), torch.stack(list(good.values()))) if good else None
    return batch, [reason for _, reason in items if isinstance(reason, str)]


def centred_batches(
    files: ImageFiles, size: tuple[int, int], batch_size: int = 64, workers: int = 0
) -> Iterator[Batch]:
    """The files in order. A damaged one is named and left out."""
    crops, found = _CentreCrops(files, size), False
    for batch, reasons in DataLoader(crops, batch_size, num_workers=workers, collate_fn=_collate):
        for reason in reasons:
            warn(f"Skipped: {reason}")
        if batch:
            found = True
            yield batch
    if not found:
        raise UserError(f"None of the images in {files.root} can be read.")
