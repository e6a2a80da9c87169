"""The paper's DAVIS figure: frames, truth and each encoder's masks, in rows."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from cmtmae_mm.data.decode import read_image
from cmtmae_mm.viz.masks import overlay

COLUMNS, TILE_WIDTH, GAP, HEADING = 6, 320, 4, 24

Row = tuple[str, Sequence[np.ndarray] | None]  # its heading, and a mask for each frame


def shown_frames(count: int) -> list[int]:
    """Evenly spaced, from the first to the last."""
    return np.linspace(0, count - 1, min(COLUMNS, count)).round().astype(int).tolist()


def draw_comparison(frames: Sequence[Path], rows: Sequence[Row]) -> Image.Image:
    pictures = [read_image(frame) for frame in frames]
    size = TILE_WIDTH, max(1, round(TILE_WIDTH * pictures[0].height / pictures[0].width))
    across, down = size[0] + GAP, HEADING + size[1]
    sheet = Image.new("RGB", (across * len(frames) - GAP, down * len(rows)), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(15)
    for row, (heading, masks) in enumerate(rows):
        pen.text((2, row * down + 4), " ".join(heading.split()), "black", font)
        for column, picture in enumerate(pictures):
            tile = picture if masks is None else overlay(picture, masks[column])
            sheet.paste(tile.resize(size), (column * across, row * down + HEADING))
    return sheet
