"""Measures `finetune` with all the labels and default options. docs/finetuning.md has the results.

    python tools/all_labels.py DATA --work-dir D [CASE ...]

DATA holds elpv, bccd and DAVIS. A case is a data set, a start and a seed. The ResNet is the
control. Its steps are quicker, so it gets as many epochs as take the ViT's time.
Results are added to D/results.json as they come, and a stopped case resumes.
"""

import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from few_labels import STUDENTS, VIDEOS, run_cases
from PIL import Image, ImageChops, ImageFilter

import cmtmae_mm

SMALL_FRAME = (427, 240)  # half of DAVIS's
ALONG_A_CANVAS = 3
RESNET_EPOCHS = {"bccd": 11, "davis": 23, "schoolgirls": 26}
CASES = (
    "elpv-dinov2:0",
    *(
        f"{name}-{student}:{seed}"
        for seed in range(2)
        for name in RESNET_EPOCHS
        for student in STUDENTS
    ),
    *(f"{name}-dinov2:0" for name in ("outlines", "pasted_outlines")),
)
Pair = tuple[Image.Image, Image.Image]  # a photo and its mask


def frames(data: Path, videos: tuple[str, ...], split: str) -> Iterator[Pair]:
    """The last third of each video is for scoring."""
    for video in videos:
        files = sorted(data.glob(f"DAVIS/JPEGImages/480p/{video}/*"))
        first_scored = 2 * len(files) // 3
        for file in files[:first_scored] if split == "train" else files[first_scored:]:
            mask = data / "DAVIS/Annotations/480p" / video / f"{file.stem}.png"
            yield Image.open(file), Image.open(mask)


def davis(data: Path, split: str) -> Iterator[Pair]:
    """A swan and a car as one class."""
    for photo, mask in frames(data, VIDEOS, split):
        yield photo, mask.convert("L").point(lambda level: 255 * bool(level))


def schoolgirls(data: Path, split: str) -> Iterator[Pair]:
    """Each of seven objects is a class."""
    return frames(data, ("schoolgirls",), split)


def outlines(data: Path, split: str) -> Iterator[Pair]:
    """A thin and rare class: a band of three pixels along the edge of the swan and the car."""
    for photo, mask in davis(data, split):
        small = mask.resize(SMALL_FRAME, Image.Resampling.NEAREST)
        outer, inner = (
            small.filter(ImageFilter.MaxFilter(5)),
            small.filter(ImageFilter.MinFilter(3)),
        )
        yield photo.resize(SMALL_FRAME), ImageChops.difference(outer, inner)


def pasted_outlines(data: Path, split: str) -> Iterator[Pair]:
    """The same photos in canvases. The last one is partly black."""
    pairs, (width, height) = list(outlines(data, split)), SMALL_FRAME
    size = ALONG_A_CANVAS * width, ALONG_A_CANVAS * height
    count = math.ceil(len(pairs) / ALONG_A_CANVAS**2)
    canvases = [(Image.new("RGB", size), Image.new("L", size)) for _ in range(count)]
    for index, pair in enumerate(pairs):
        number, place = divmod(index, ALONG_A_CANVAS**2)
        row, column = divmod(place, ALONG_A_CANVAS)
        for canvas, image in zip(canvases[number], pair, strict=True):
            canvas.paste(image, (column * width, row * height))
    return iter(canvases)


def written(source: Callable[[Path, str], Iterator[Pair]], data: Path, folder: Path) -> Path:
    """Writes the split that `folder` is named after."""
    for index, pair in enumerate(source(data, folder.name)):
        for kind, image in zip(("images", "masks"), pair, strict=True):
            (folder / kind).mkdir(parents=True, exist_ok=True)
            image.save(folder / kind / f"{index}.png", compress_level=1)
    return folder


def run_case(case: str, data: Path, folder: Path) -> dict[str, Any]:
    name, student, seed = re.split("[-:]", case)
    splits = "train", "val"
    if name == "elpv":
        task, sets = "classify", [data / "elpv" / split for split in splits]
    elif name == "bccd":
        task, sets = "detect", [data / f"bccd/ImageSets/Main/{split}.txt" for split in splits]
    else:
        sources = {each.__name__: each for each in (davis, schoolgirls, outlines, pasted_outlines)}
        task, sets = "segment", [written(sources[name], data, folder / split) for split in splits]
    train, val = sets
    epochs = RESNET_EPOCHS[name] if student == "resnet" else None
    return cmtmae_mm.finetune(
        task, STUDENTS[student], train, val, epochs=epochs, seed=int(seed), work_dir=folder / "run"
    )


if __name__ == "__main__":
    run_cases(__doc__, CASES, run_case)
