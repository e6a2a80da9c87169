"""Two encoders' masks side by side."""

from pathlib import Path

from cmtmae_mm.evaluation.davis.videos import list_videos, read_mask
from cmtmae_mm.viz.comparison import Row, draw_comparison, shown_frames
from cmtmae_mm.weights.atomic import atomic_write

COMPARE_FOLDER = "compare"


def write_comparisons(
    root: Path, split: str, results: list[tuple[str, Path]], output: Path
) -> None:
    """`output/VIDEO.png`, with a row for each heading and folder of masks in `results`."""
    for video in list_videos(root, split):
        shown = shown_frames(len(video.frames))
        truth = [video.masks[index] for index in shown]
        rows: list[Row] = [("Frames", None), ("Ground truth", list(map(read_mask, truth)))]
        for heading, folder in results:
            rows.append((heading, [read_mask(folder / video.name / path.name) for path in truth]))
        with atomic_write(output / f"{video.name}.png") as partial:
            draw_comparison([video.frames[index] for index in shown], rows).save(partial, "PNG")
