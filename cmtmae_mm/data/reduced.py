"""Keeps reduced copies of large photos on disk, so that each photo is decoded once."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from cmtmae_mm.data.decode import (
    ChooseBox,
    Dimensions,
    Member,
    kept_open,
    measure,
    read_crop,
    read_whole,
    resize_pixels,
)
from cmtmae_mm.data.sources.files import ImageFiles

REDUCED_FOLDER = "reduced_copies"
LEAST_REDUCTION = 2  # along each side; a photo is large if it can be reduced by this
LONGEST_COPY = 2  # in units of `size`; a longer strip is read as it is, so that a copy fits a slot
SLOT_OVERHEAD = 4096  # bytes beside the pixels


class _Lookup(NamedTuple):
    """An image's copy if there is one, and else the slot that a new copy may take, if any."""

    copy: Tensor | None = None
    free_slot: Path | None = None


@dataclass
class ReducedCopies:
    """Crops a large photo from its reduced copy, which is kept if there is room.

    The crop comes from the copy either way, so keeping it changes no result. The budget is divided
    into slots of one file each. Image i has slot i modulo their number, unless another image took
    it first. Workers and ranks thus keep to the budget without talking.
    """

    files: ImageFiles
    size: tuple[int, int]  # the least height and width of a copy
    folder: Path | None = None
    budget: float = 0  # bytes

    def crop(self, image: int, size: tuple[int, int], choose_box: ChooseBox) -> Tensor:
        """Returns a crop as `read_crop` does. For a photo that is not large, only it is opened."""
        source = self.files.source(image)
        reading = self.files.reading
        try:
            status = (source.shard if isinstance(source, Member) else source).stat()
        except OSError:
            return read_crop(source, size, choose_box, reading)  # which names the cause
        file_bytes = source.size if isinstance(source, Member) else status.st_size
        pixels_if_large = LEAST_REDUCTION**2 * math.prod(self.size)
        if 8 * file_bytes < pixels_if_large:  # that would be less than a bit for each pixel
            return read_crop(source, size, choose_box, reading)

        stamp = repr((str(source), file_bytes, status.st_mtime_ns, self.size, reading))
        metadata = {"image": str(image), "stamp": stamp}
        if file_bytes > pixels_if_large:  # beside reading so much, a vain look-up costs little
            copy = self._look_up(image, metadata).copy
            if copy is not None:
                return _crop_of_copy(copy, size, choose_box)

        with kept_open(source) as file:
            copy_size = self._copy_size(measure(file, decode=False))
            if copy_size is None:
                return read_crop(file, size, choose_box, reading)
            copy, free_slot = self._look_up(image, metadata)
            if copy is None:
                copy = read_whole(file, copy_size, reading).contiguous()
                if free_slot:
                    _keep(copy, free_slot, metadata)
        return _crop_of_copy(copy, size, choose_box)

    def _copy_size(self, photo: Dimensions) -> tuple[int, int] | None:
        """Returns the height and width of the photo's copy, or None if it gets none."""
        least_height, least_width = self.size
        excess = photo.width / least_width, photo.height / least_height
        reduction = min(excess)
        if reduction < LEAST_REDUCTION or max(excess) > LONGEST_COPY * reduction:
            return None
        return math.ceil(photo.height / reduction), math.ceil(photo.width / reduction)

    def _look_up(self, image: int, metadata: dict[str, str]) -> _Lookup:
        slot = self._slot(image)
        if slot is None:
            return _Lookup()
        try:
            with safe_open(slot, "pt") as file:
                if file.metadata() == metadata:
                    return _Lookup(copy=file.get_tensor("pixels"))
                occupant = int(file.metadata()["image"])
        except (OSError, SafetensorError):  # the slot is empty, or its file is cut
            return _Lookup(free_slot=slot)
        # Another image keeps the slot, unless a change of the budget has given it a new one.
        is_taken = occupant != image and self._slot(occupant) == slot
        return _Lookup() if is_taken else _Lookup(free_slot=slot)

    def _slot(self, image: int) -> Path | None:
        height, width = self.size
        most_pixels = LONGEST_COPY * (height + 1) * (width + 1)
        slot_bytes = self.files.reading.channels * most_pixels + SLOT_OVERHEAD
        slots = int(self.budget // slot_bytes)
        if self.folder is None or slots == 0:
            return None
        return self.folder / f"{image % slots}.safetensors"


def _crop_of_copy(copy: Tensor, size: tuple[int, int], choose_box: ChooseBox) -> Tensor:
    height, width, _ = copy.shape
    box = choose_box(width, height)
    rows = slice(int(box.top * height), math.ceil(box.bottom * height))
    columns = slice(int(box.left * width), math.ceil(box.right * width))
    return resize_pixels(copy[rows, columns].contiguous(), size)


def _keep(copy: Tensor, slot: Path, metadata: dict[str, str]) -> None:
    """Writes a copy to its slot. If that fails, as on a full disk, it is made again next time."""
    partial = slot.with_suffix(f".{os.getpid()}")
    with suppress(OSError, SafetensorError):
        try:
            slot.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(save({"pixels": copy}, metadata))  # `save_file` ignores the umask
            partial.replace(slot)
        finally:
            partial.unlink(missing_ok=True)
