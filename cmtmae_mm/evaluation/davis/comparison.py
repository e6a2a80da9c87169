"""The paper's DAVIS figure: frames, truth and each encoder's masks, in rows."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from cmtmae_mm.data.decode import read_image
from cmtmae_mm.evaluation.davis.videos import Video, list_videos, read_object_mask
from cmtmae_mm.runtime.outputs import Outputs, output_folder
from cmtmae_mm.viz.masks import overlay

COMPARE_FOLDER = "compare"
SHOWN_FRAMES = 6
FRAME_WIDTH = 320
FRAME_GAP = 4
ROW_HEADING_HEIGHT = 24


def write_comparisons(
    root: Path, split: str, results: list[tuple[str, Path]], output: Path
) -> None:
    """Writes `output/VIDEO.png`, with a row for each heading and folder of masks in `results`."""
    videos = {f"{video.name}.png": video for video in list_videos(root, split)}
    with output_folder(output, Outputs("davis", ".cmtmae.davis", tuple(videos))) as folder:
        for name, video in videos.items():
            with folder.write(name) as partial:
                _draw_sheet(_rows(video, results)).save(partial, "PNG")


def _rows(video: Video, results: list[tuple[str, Path]]) -> list[tuple[str, list[Image.Image]]]:
    """Returns each row's heading and pictures, at even steps from the first frame to the last."""
    count = len(video.frames)
    shown = np.linspace(0, count - 1, min(SHOWN_FRAMES, count)).round().astype(int).tolist()
    frames = [read_image(video.frames[index]) for index in shown]
    annotations = [video.masks[index] for index in shown]

    def overlaid(masks: list[Path]) -> list[Image.Image]:
        pairs = zip(frames, masks, strict=True)
        return [overlay(frame, read_object_mask(mask)) for frame, mask in pairs]

    rows = [("Frames", frames), ("Ground truth", overlaid(annotations))]
    for heading, folder in results:
        masks = [folder / video.name / annotation.name for annotation in annotations]
        rows.append((heading, overlaid(masks)))
    return rows


def _draw_sheet(rows: list[tuple[str, list[Image.Image]]]) -> Image.Image:
    _, frames = rows[0]
    frame_height = max(1, round(FRAME_WIDTH * frames[0].height / frames[0].width))
    column_width = FRAME_WIDTH + FRAME_GAP
    row_height = ROW_HEADING_HEIGHT + frame_height
    size = column_width * len(frames) - FRAME_GAP, row_height * len(rows)
    sheet = Image.new("RGB", size, "white")
    pen = ImageDraw.Draw(sheet)
    font = ImageFont.load_default(15)
    for row, (heading, pictures) in enumerate(rows):
        top = row * row_height
        one_line = " ".join(heading.split())
        pen.text((2, top + 4), one_line, fill="black", font=font)
        for column, picture in enumerate(pictures):
            corner = column * column_width, top + ROW_HEADING_HEIGHT
            sheet.paste(picture.resize((FRAME_WIDTH, frame_height)), corner)
    return sheet
