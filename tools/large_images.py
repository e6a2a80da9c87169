"""Measures tiles, on BCCD's photos pasted into large canvases.

python tools/large_images.py BCCD --work-dir D
"""

import json
import resource
import subprocess
import sys
import time
from argparse import ArgumentParser
from itertools import cycle
from pathlib import Path

from PIL import Image

from cmtmae_mm.labels.boxes import read_boxes

WIDTH, HEIGHT, SIDE = 640, 480, 4  # of a photo, and the photos along a canvas


def pasted(samples: list[dict], side: int) -> Image.Image:
    canvas = Image.new("RGB", (side * WIDTH, side * HEIGHT), "white")
    for index, sample in enumerate(samples):
        canvas.paste(Image.open(sample["img_path"]), (index % side * WIDTH, index // side * HEIGHT))
    return canvas


def write_canvases(split: Path, folder: Path) -> None:
    """With YOLO's labels. The last one is partly white."""
    classes, samples = read_boxes(split)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "classes.txt").write_text("\n".join(classes))
    for start in range(0, len(samples), SIDE**2):
        own, rows = samples[start : start + SIDE**2], []
        pasted(own, SIDE).save(folder / f"{start}.jpg", quality=95)
        for index, sample in enumerate(own):
            for each in sample["instances"]:
                left, top, right, bottom = each["bbox"]
                x, y = (
                    index % SIDE + (left + right) / 2 / WIDTH,
                    index // SIDE + (top + bottom) / 2 / HEIGHT,
                )
                shares = x, y, (right - left) / WIDTH, (bottom - top) / HEIGHT
                rows.append(" ".join(map(str, [each["bbox_label"], *(v / SIDE for v in shares)])))
        (folder / f"{start}.txt").write_text("\n".join(rows))


def timed(*command: object) -> float:
    start = time.monotonic()
    subprocess.run([sys.executable, "-m", "cmtmae_mm", *map(str, command)], check=True)
    return time.monotonic() - start


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("bccd", type=Path)
    parser.add_argument("--encoder", default="facebook/dinov2-small")
    parser.add_argument("--work-dir", type=Path, required=True)
    options = parser.parse_args()
    lists, folder = options.bccd / "ImageSets/Main", options.work_dir
    for split in ("train", "val"):
        write_canvases(lists / f"{split}.txt", folder / "canvases" / split)
    labels = "--train", folder / "canvases"
    seconds = timed("finetune", "detect", options.encoder, *labels, "--work-dir", folder / "run")
    results = {"finetune_minutes": seconds / 60}
    for side in (9, 18):  # 25 and 100 megapixels
        samples = cycle(read_boxes(lists / "val.txt").samples)
        pasted([next(samples) for _ in range(side**2)], side).save(photo := folder / f"{side}.jpg")
        results[f"predict_seconds_{side}"] = timed(
            "predict", folder / "run", photo, "-o", folder / "out"
        )
    results["peak_gib"] = (
        resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
    )  # of any command
    print(json.dumps(results))


if __name__ == "__main__":
    main()
