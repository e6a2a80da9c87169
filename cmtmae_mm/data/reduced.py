"""Reduced copies of large photos, so that each is decoded once."""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from cmtmae_mm.data.decode import Box, Member, kept_open, measure, read_crop, read_whole
from cmtmae_mm.data.sources.files import ImageFiles

REDUCED_FOLDER = "reduced_copies"
LONGEST = 2  # a longer strip is read as it is, so that no copy is larger than its slot
SMALLEST_GAIN = 2  # along each side

ChooseBox = Callable[[int, int], Box]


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

    def crop(self, image: int, size: tuple[int, int], choose_box: ChooseBox) -> Tensor:
        """As `read_crop`. A photo that is not large is opened once, and nothing else is."""
        source, reading = self.files.source(image), self.files.reading
        try:
            status = (source.shard if isinstance(source, Member) else source).stat()
        except OSError:
            return read_crop(source, size, choose_box, reading)  # which names the cause
        length = source.size if isinstance(source, Member) else status.st_size
        fewest_pixels = SMALLEST_GAIN**2 * math.prod(self.size)  # of a large photo
        if 8 * length < fewest_pixels:  # less than a bit for each
            return read_crop(source, size, choose_box, reading)
        stamp = repr((str(source), length, status.st_mtime_ns, self.size, reading))
        record = {"image": str(image), "stamp": stamp}
        # Beside reading a heavy file, looking for a copy in vain costs little.
        if length > fewest_pixels and (copy := self._find(image, record)[0]) is not None:
            return _cut_out(copy, size, choose_box)
        with kept_open(source) as file:
            if not (reduced := self._reduced_size(*measure(file, decode=False)[:2])):
                return read_crop(file, size, choose_box, reading)
            copy, slot = self._find(image, record)
            if copy is None:
                _keep(copy := read_whole(file, reduced, reading).contiguous(), slot, record)
        return _cut_out(copy, size, choose_box)

    def _reduced_size(self, across: int, down: int) -> tuple[int, int] | None:
        gain, most = sorted((across / self.size[1], down / self.size[0]))
        if gain < SMALLEST_GAIN or most > LONGEST * gain:
            return None
        return math.ceil(down / gain), math.ceil(across / gain)

    def _find(self, image: int, record: dict[str, str]) -> tuple[Tensor | None, Path | None]:
        """The image's copy if there is one, and else the file that it may take."""
        slot = self._slot(image)
        with suppress(OSError, SafetensorError), safe_open(slot or "", "pt") as file:
            if file.metadata() == record:
                return file.get_tensor("pixels"), None
            owner = int(file.metadata()["image"])  # whose slot moves if the budget changes
            slot = None if owner != image and self._slot(owner) == slot else slot
        return None, slot

    def _slot(self, image: int) -> Path | None:
        pixels = LONGEST * (self.size[0] + 1) * (self.size[1] + 1)
        slots = int(self.budget // (self.files.reading.channels * pixels + 4096))
        return self.folder / f"{image % slots}.safetensors" if self.folder and slots else None


def _cut_out(copy: Tensor, size: tuple[int, int], choose_box: ChooseBox) -> Tensor:
    """As `read_crop`, from a copy."""
    height, width, _ = copy.shape
    left, top, right, bottom = choose_box(width, height)
    rows = slice(int(top * height), math.ceil(bottom * height))
    part = copy[None, rows, int(left * width) : math.ceil(right * width)].contiguous()
    resized = F.interpolate(part.permute(0, 3, 1, 2), size, mode="bicubic", antialias=True)
    return resized[0].permute(1, 2, 0)


def _keep(pixels: Tensor, slot: Path | None, record: dict[str, str]) -> None:
    """On a full disk the photo is decoded again next time."""
    if slot is None:
        return
    partial = slot.with_suffix(f".{os.getpid()}")
    with suppress(OSError, SafetensorError):
        try:
            slot.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(save({"pixels": pixels}, record))  # `save_file` ignores the umask
            partial.replace(slot)
        finally:
            partial.unlink(missing_ok=True)
