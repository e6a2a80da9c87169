"""Object masks as pictures."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from cmtmae_mm.data.decode import read_image
from cmtmae_mm.runtime.files import encoded

OVERLAY_OPACITY = 150  # of 255
GIF_SIDE = 480
MAX_GIF_FRAMES = 100
FRAME_MILLISECONDS = 50


def _voc_colour(number: int) -> tuple[int, ...]:
    """Deals a number's bits out to red, green and blue in turn, from their highest bit down."""
    colour = [0, 0, 0]
    for bit in range(8):
        place, channel = divmod(bit, 3)
        if number & (1 << bit):
            colour[channel] += 128 >> place
    return tuple(colour)


def colours(classes: int) -> list[tuple[int, ...]]:
    """Returns PASCAL VOC's colours, which DAVIS uses too. They repeat after 256."""
    return [_voc_colour(number) for number in range(classes)]


PALETTE = [level for colour in colours(256) for level in colour]  # as Pillow takes it


def palette_image(mask: np.ndarray) -> Image.Image:
    image = Image.fromarray(mask.astype(np.uint8))
    image.putpalette(PALETTE)
    return image


def overlay(frame: Image.Image, mask: np.ndarray) -> Image.Image:
    """Tints each object in a bright form of its colour."""
    tints = palette_image(mask).convert("RGB").point(lambda level: min(255, 2 * level))
    opacity = Image.fromarray((mask > 0).astype(np.uint8) * OVERLAY_OPACITY)
    return Image.composite(tints, frame, opacity)


def overlay_animation(frames: Sequence[Path], masks: Sequence[Path]) -> bytes:
    """Returns a GIF of the masks over the frames."""
    stride = math.ceil(len(frames) / MAX_GIF_FRAMES)  # Pillow holds all its frames in memory
    first, *rest = map(_gif_frame, frames[::stride], masks[::stride])
    duration = stride * FRAME_MILLISECONDS
    return encoded(first, "GIF", save_all=True, append_images=rest, duration=duration, loop=0)


def _gif_frame(frame_path: Path, mask_path: Path) -> Image.Image:
    with Image.open(mask_path) as mask:
        frame = overlay(read_image(frame_path), np.asarray(mask))
    frame.thumbnail((GIF_SIDE, GIF_SIDE))
    return frame.quantize(method=Image.Quantize.FASTOCTREE)
