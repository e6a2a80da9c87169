"""The paper's DAVIS figure: frames, truth and each encoder's masks, in rows."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from cmtmae_mm.data.decode import read_image
from cmtmae_mm.evaluation.davis.videos import Video, list_videos, read_mask
from cmtmae_mm.runtime.outputs import Outputs, output_folder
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


COMPARE_FOLDER = "compare"


def write_comparisons(
    root: Path, split: str, results: list[tuple[str, Path]], output: Path
) -> None:
    """`output/VIDEO.png`, with a row for each heading and folder of masks in `results`."""
    videos = list_videos(root, split)
    names = tuple(f"{video.name}.png" for video in videos)
    with output_folder(output, Outputs("davis", ".cmtmae.davis", names)) as folder:
        for name, video in zip(names, videos, strict=True):
            with folder.write(name) as partial:
                _compare(video, results).save(partial, "PNG")


def _compare(video: Video, results: list[tuple[str, Path]]) -> Image.Image:
    shown = shown_frames(len(video.frames))
    truth = [video.masks[index] for index in shown]
    rows: list[Row] = [("Frames", None), ("Ground truth", list(map(read_mask, truth)))]
    for heading, folder in results:
        rows.append((heading, [read_mask(folder / video.name / path.name) for path in truth]))
    return draw_comparison([video.frames[index] for index in shown], rows)
