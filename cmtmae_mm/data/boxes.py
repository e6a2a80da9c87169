"""Where to crop."""

import math
from random import Random

from cmtmae_mm.data.decode import Box

MAX_STRETCH = 4 / 3


def centre_box(width: int, height: int, aspect: float, share: float = 1.0) -> Box:
    """The largest centred box whose width is `aspect` times its height, shrunk by `share`."""
    across = share * min(1, aspect * height / width)
    down = share * min(1, width / (aspect * height))
    return (1 - across) / 2, (1 - down) / 2, (1 + across) / 2, (1 + down) / 2


def random_box(
    width: int,
    height: int,
    aspect: float,
    area: tuple[float, float],
    random: Random,
    format1: bool = False,
) -> Box:
    """MAE's random resized crop around `aspect`. torchvision's takes no generator of its own.

    Where that finds no room, as in a strip, `area` is a share of the largest box that fits. A run
    of format version 1 keeps its centred box there.
    """
    for _ in range(10):
        pixels = width * height * random.uniform(*area)
        ratio = aspect * MAX_STRETCH ** random.uniform(-1, 1)
        across, down = math.sqrt(pixels * ratio) / width, math.sqrt(pixels / ratio) / height
        if across <= 1 and down <= 1:
            left, top = random.uniform(0, 1 - across), random.uniform(0, 1 - down)
            return left, top, left + across, top + down
    nearest = min(max(width / height, aspect / MAX_STRETCH), aspect * MAX_STRETCH)
    if format1:
        return centre_box(width, height, nearest)
    margin_x, margin_y, _, _ = centre_box(width, height, nearest, math.sqrt(random.uniform(*area)))
    left, top = random.uniform(0, 2 * margin_x), random.uniform(0, 2 * margin_y)
    return left, top, left + 1 - 2 * margin_x, top + 1 - 2 * margin_y
