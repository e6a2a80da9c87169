"""Measures what unlabelled photos give a model with few labels. docs/few-labels.md has the results.

    python tools/few_labels.py DATA --work-dir D [CASE ...]

DATA holds imagenette, elpv, bccd and DAVIS. Each case is one command. It has the default
options, except for the input size on Imagenette.
Results are added to D/results.json as they come, and a stopped case resumes.
"""

import json
import re
import time
from argparse import ArgumentParser
from collections.abc import Callable, Sequence
from pathlib import Path
from random import Random
from typing import Any

from PIL import Image

import cmtmae_mm
from cmtmae_mm.runtime.devices import cores, keep_freed_memory
from cmtmae_mm.runtime.locks import locked

DINO, RESNET = "facebook/dinov2-small", "timm/resnet18.a1_in1k"
VIDEOS = ("blackswan", "car-shadow")
STUDENTS = {"dinov2": DINO, "resnet": RESNET}
EXPERIMENTS = (
    "imagenette-dinov2",
    "imagenette-resnet",
    "elpv",
    "select",
    *(f"{name}-{student}" for name in ("bccd", "davis") for student in STUDENTS),
)
CASES = tuple(f"{name}:{draw}" for name in EXPERIMENTS for draw in range(3))


def linked(photos: list[Path], folder: Path) -> Path:
    """In class folders."""
    for photo in photos:
        if not (link := folder / photo.parent.name / photo.name).exists():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(photo)
    return folder


def drawn(photos: list[Path], each: int, draw: int) -> list[Path]:
    classes = sorted({photo.parent for photo in photos})
    random = Random(draw)
    return [
        p for own in classes for p in random.sample([p for p in photos if p.parent == own], each)
    ]


def imagenette_sets(data: Path, folder: Path) -> tuple[list[Path], Path]:
    pool, val = (sorted(data.glob(f"imagenette/{split}/*/*")) for split in ("train", "val"))
    return drawn(pool, 300, 0), linked(drawn(val, 100, 0), folder / "val")


def imagenette(data: Path, folder: Path, draw: int, student: str) -> dict[str, Any]:
    pool, val = imagenette_sets(data, folder)
    sets = linked(drawn(pool, 2, draw), folder / "train"), val
    unlabelled = linked(pool, folder / "pool")
    options: Any = {
        "unlabelled": unlabelled,
        "image_size": 56 if student == DINO else 64,
        "work_dir": folder / "run",
    }
    return cmtmae_mm.finetune("classify", student, *sets, **options)


def elpv(data: Path, folder: Path, draw: int) -> dict[str, Any]:
    train = linked(drawn(sorted(data.glob("elpv/train/*/*")), 10, draw), folder / "train")
    options: Any = {"unlabelled": data / "elpv/train", "work_dir": folder / "run"}
    return cmtmae_mm.finetune("classify", RESNET, train, data / "elpv/val", **options)


def bccd(data: Path, folder: Path, draw: int, student: str) -> dict[str, Any]:
    root = data / "bccd"
    names = (root / "ImageSets/Main/train.txt").read_text().split()
    linked([root / f"JPEGImages/{name}.jpg" for name in names], folder / "pool")
    for name in Random(draw).sample(names, 10):
        linked(
            [root / f"JPEGImages/{name}.jpg", root / f"Annotations/{name}.xml"], folder / "train"
        )
    sets = folder / "train", root / "ImageSets/Main/val.txt"
    return cmtmae_mm.finetune(
        "detect", student, *sets, unlabelled=folder / "pool", work_dir=folder / "run"
    )


def davis(data: Path, folder: Path, draw: int, student: str) -> dict[str, Any]:
    """The last third of each video is scored."""
    for video in VIDEOS:
        frames = sorted(data.glob(f"DAVIS/JPEGImages/480p/{video}/*"))
        early, late = frames[: 2 * len(frames) // 3], frames[2 * len(frames) // 3 :]
        linked(early, folder / "pool")
        for split, own in (("train", Random(draw).sample(early, 2)), ("val", late)):
            linked(own, folder / split / "images")
            (masks := folder / split / "masks" / video).mkdir(parents=True, exist_ok=True)
            for name in (frame.with_suffix(".png").name for frame in own):
                mask = Image.open(data / "DAVIS/Annotations/480p" / video / name).convert("L")
                mask.point(lambda level: 255 * bool(level)).save(masks / name)
    sets = folder / "train", folder / "val"
    figures = cmtmae_mm.finetune(
        "segment", student, *sets, unlabelled=folder / "pool", work_dir=folder / "run"
    )
    scores = {
        name: folder / "run" / name / "scores.json" for name in ("labels-only", "teacher", "taught")
    }
    ious = {
        k: json.loads(v.read_bytes())["per_class"]["foreground"]["iou"] for k, v in scores.items()
    }
    return figures | {"foreground": ious}


def select(data: Path, folder: Path, draw: int) -> dict[str, Any]:
    """`probe` gets the classes that the chosen photos have, and the others count as wrong."""
    pool, val = imagenette_sets(data, folder)
    chosen = cmtmae_mm.select(
        DINO, linked(pool, folder / "pool"), 30, folder / "chosen.csv", seed=draw
    )
    figures = {}
    for name, photos in (("selected", chosen), ("random", Random(draw).sample(pool, 30))):
        classes = {photo.parent.name for photo in photos}
        scored = [photo for photo in val.glob("*/*") if photo.parent.name in classes]
        sets = linked(photos, folder / name), linked(sorted(scored), folder / f"{name}-val")
        figures[name] = cmtmae_mm.probe(DINO, *sets, image_size=112)["linear"] * len(classes) / 10
    return figures


def run_case(case: str, data: Path, folder: Path) -> dict[str, Any]:
    name, *student, draw = re.split("[-:]", case)
    run: Any = {each.__name__: each for each in (imagenette, elpv, bccd, davis, select)}[name]
    return run(data, folder, int(draw), *map(STUDENTS.get, student))


def run_cases(
    description: str | None, cases: Sequence[str], run: Callable[[str, Path, Path], dict[str, Any]]
) -> None:
    """The command line. `run` takes a case, the data's folder and its own."""
    parser = ArgumentParser(description=description)
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", nargs="*", default=cases, metavar="CASE", help=", ".join(cases))
    parser.add_argument("--work-dir", type=Path, required=True)
    options = parser.parse_intermixed_args()
    keep_freed_memory()
    file = options.work_dir / "results.json"
    for case in options.cases:
        if file.exists() and case in json.loads(file.read_bytes()):
            continue
        start = time.monotonic()
        figures = run(case, options.data.resolve(), options.work_dir / case.replace(":", "-"))
        figures = {key: value for key, value in figures.items() if key != "thresholds"}
        figures |= {"minutes": (time.monotonic() - start) / 60, "cores": cores()}
        with locked(options.work_dir, wait=True):
            results = json.loads(file.read_bytes()) if file.exists() else {}
            file.write_text(json.dumps(results | {case: figures}, indent=1))


if __name__ == "__main__":
    run_cases(__doc__, CASES, run_case)
