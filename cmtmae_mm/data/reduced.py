"""Reduced copies of large photos, so that each is decoded once."""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from cmtmae_mm.data.decode import Box, Member, measure, read_whole
from cmtmae_mm.data.sources.files import ImageFiles

REDUCED_FOLDER = "reduced_copies"
LONGEST = 2  # a longer strip is read as it is, so that no copy is larger than its slot
SMALLEST_GAIN = 2  # along each side


@dataclass
class ReducedCopies:
    """A large photo is always cropped from its copy, so keeping that changes no result.

    Image i has the file i modulo the number that fit the budget, unless another took it first.
    Workers and ranks thus keep to the budget without talking.
    """

    files: ImageFiles
    size: tuple[int, int]  # at which the largest crop leaves the smallest its full resolution
    folder: Path | None = None
    budget: float = 0  # bytes

    def get(self, image: int) -> Tensor | None:
        """uint8 (height, width, 3), or None for a photo that is not large."""
        source, (height, width) = self.files.source(image), self.size
        try:
            status = (source.shard if isinstance(source, Member) else source).stat()
        except OSError:
            return None  # the decoder names the cause
        length = source.size if isinstance(source, Member) else status.st_size
        if 8 * length < SMALLEST_GAIN**2 * height * width:  # less than a bit for each pixel
            return None
        stamp = repr((str(source), length, status.st_mtime_ns, self.size, self.files.reading))
        record, slot = {"image": str(image), "stamp": stamp}, self._slot(image)
        with suppress(OSError, SafetensorError), safe_open(slot or "", "pt") as file:
            if file.metadata() == record:
                return file.get_tensor("pixels")
            owner = int(file.metadata()["image"])  # whose slot moves if the budget changes
            slot = None if owner != image and self._slot(owner) == slot else slot
        across, down, _ = measure(source, decode=False)
        gain, most = sorted((across / width, down / height))
        if gain < SMALLEST_GAIN or most > LONGEST * gain:
            return None
        reduced = math.ceil(down / gain), math.ceil(across / gain)
        pixels = read_whole(source, reduced, self.files.reading).contiguous()
        if slot:
            _keep(pixels, slot, record)
        return pixels

    def _slot(self, image: int) -> Path | None:
        slots = int(self.budget // (3 * LONGEST * (self.size[0] + 1) * (self.size[1] + 1) + 4096))
        return self.folder / f"{image % slots}.safetensors" if self.folder and slots else None


def cut_out(copy: Tensor, size: tuple[int, int], choose_box: Callable[[int, int], Box]) -> Tensor:
    """As `read_crop`, from a copy."""
    height, width, _ = copy.shape
    left, top, right, bottom = choose_box(width, height)
    rows = slice(int(top * height), math.ceil(bottom * height))
    part = copy[None, rows, int(left * width) : math.ceil(right * width)].contiguous()
    resized = F.interpolate(part.permute(0, 3, 1, 2), size, mode="bicubic", antialias=True)
    return resized[0].permute(1, 2, 0)


def _keep(pixels: Tensor, slot: Path, record: dict[str, str]) -> None:
    """On a full disk the photo is decoded again next time."""
    partial = slot.with_suffix(f".{os.getpid()}")
    with suppress(OSError, SafetensorError):
        try:
            slot.parent.mkdir(parents=True, exist_ok=True)
            save_file({"pixels": pixels}, partial, record)
            partial.replace(slot)
        finally:
            partial.unlink(missing_ok=True)
