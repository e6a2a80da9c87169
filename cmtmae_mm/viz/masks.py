"""Object masks as pictures."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from cmtmae_mm.data.decode import read_image
from cmtmae_mm.runtime.files import encoded

OVERLAY_WIDTH, MAX_OVERLAY_FRAMES, FRAME_MILLISECONDS = 480, 100, 50
# PASCAL VOC's colours, which DAVIS uses: a number's bits are dealt out to red, green and blue.
PALETTE = [
    sum((number >> (3 * level + channel) & 1) << (7 - level) for level in range(3))
    for number in range(256)
    for channel in range(3)
]


def colours(classes: int) -> list[tuple[int, ...]]:
    return [tuple(PALETTE[3 * (number % 256) :][:3]) for number in range(classes)]


def palette_image(mask: np.ndarray) -> Image.Image:
    image = Image.fromarray(mask.astype(np.uint8))
    image.putpalette(PALETTE)
    return image


def overlay_animation(frames: Sequence[Path], masks: Sequence[Path]) -> bytes:
    """A GIF of the masks over the frames. Pillow holds all its frames, so long videos skip some."""
    stride = -(-len(frames) // MAX_OVERLAY_FRAMES)
    first, *rest = map(_gif_frame, frames[::stride], masks[::stride])
    timing = {"duration": stride * FRAME_MILLISECONDS, "loop": 0}
    return encoded(first, "GIF", save_all=True, append_images=rest, **timing)


def overlay(frame: Image.Image, mask: np.ndarray) -> Image.Image:
    bright = palette_image(mask).convert("RGB").point(lambda level: min(255, 2 * level))
    return Image.composite(bright, frame, Image.fromarray((mask > 0).astype(np.uint8) * 150))


def _gif_frame(frame_path: Path, mask_path: Path) -> Image.Image:
    with Image.open(mask_path) as mask:
        frame = overlay(read_image(frame_path), np.asarray(mask))
    frame.thumbnail((OVERLAY_WIDTH, OVERLAY_WIDTH))
    return frame.quantize(method=Image.Quantize.FASTOCTREE)
