"""`cmtmae select`: which photos to label."""

import csv
import math
import os
from html import escape
from pathlib import Path

import torch
from PIL import Image

from cmtmae_mm.auto.finetuning.teacher import affordable_patches
from cmtmae_mm.data.decode import read_image
from cmtmae_mm.data.labels.layouts import splits_of
from cmtmae_mm.data.labels.photos import TABLE_SUFFIXES, photos_of
from cmtmae_mm.data.labels.samples import Split
from cmtmae_mm.data.sources.files import ImageFiles
from cmtmae_mm.data.sources.photos import loose_paths
from cmtmae_mm.data.tables import as_text, open_table
from cmtmae_mm.errors import UserError, some
from cmtmae_mm.evaluation.clusters import on_sphere, typical_rows
from cmtmae_mm.evaluation.features import stream_features
from cmtmae_mm.models.encoder import Encoder
from cmtmae_mm.runtime.log import warn
from cmtmae_mm.viz.page import picture, write_page
from cmtmae_mm.weights.atomic import atomic_write
from cmtmae_mm.weights.outputs import SELECTION_TITLE, check_replaceable
from cmtmae_mm.weights.spec import EncoderSpec, ImageLoadOptions

MOST_CHOSEN, THUMBNAIL = 5_000, (256, 256)


def selecting_size(spec: EncoderSpec, photos: int) -> tuple[int, int] | None:
    """On a CPU, many photos are seen smaller than the encoder's own size."""
    if torch.cuda.is_available() or not spec.mlp_width:
        return None
    share = math.sqrt(affordable_patches(spec, photos) / math.prod(spec.grid))
    rows, columns = (max(1, round(share * side)) for side in spec.grid)
    return spec.on_grid((rows, columns)).image_size if share < 1 else None


def select_photos(
    encoder: Encoder, files: ImageFiles, count: int, output: Path, labelled: Path | None, seed: int
) -> list[Path]:
    if output.suffix.lower() != ".csv":
        raise UserError(f"-o is {output}; give a name that ends in .csv.")
    for path in (output, output.with_suffix(".html")):
        check_replaceable(path, "select")
    earlier = _earlier(labelled) if labelled else {}
    known = set(map(os.path.realpath, earlier))
    paths = [path for path in loose_paths(files, "`select`") if os.path.realpath(path) not in known]
    if not 1 <= count <= (most := min(MOST_CHOSEN, len(paths))):
        raise UserError(f"-n is {count}; with {len(paths):,} photos, it must be 1 to {most:,}.")
    names, points = _features(encoder, [*paths, *earlier], files.reading)
    new = sum(os.path.realpath(name) not in known for name in names) if known else len(names)
    if not new:
        raise UserError(f"None of the new images in {files.root} can be read.")
    chosen = [Path(names[row]) for row in typical_rows(points[:new], points[new:], count, seed)]
    if len(chosen) < count:
        warn(f"Only {len(chosen):,} photos are chosen, since the others are near-copies.")
    rows = {
        path: [cell, *filter(None, [split])]
        for path, (cell, split) in earlier.items()
        if cell is not None
    }
    is_split = any(row[1:] for row in rows.values())
    _write_table(output, rows | {path: ["", *["train"] * is_split] for path in chosen})
    _write_pictures(output, chosen, files.reading)
    print(f"Wrote {len(chosen):,} photos to label: {output}, {output.with_suffix('.html')}")
    return chosen


def _earlier(labels: Path) -> dict[Path, tuple[str | None, str | None]]:
    """The photos of any LABELS, each with its cell and its split."""
    splits: dict = splits_of(labels, labels.suffix.lower() not in TABLE_SUFFIXES) or {
        None: Split(labels)
    }
    found = {
        photo: (cell, name)
        for name, split in splits.items()
        for photo, cell in photos_of(split).items()
    }
    if absent := [str(photo) for photo in found if not photo.is_file()]:
        raise UserError(f"{labels} is for photos that do not exist: {some(absent)}.")
    return found


def _features(
    encoder: Encoder, paths: list[Path], reading: ImageLoadOptions
) -> tuple[list[str], torch.Tensor]:
    """Of those that can be read, in one table that is filled as they come."""
    files, names = ImageFiles(Path("/"), map(os.path.abspath, paths), reading), list[str]()
    table = torch.empty(len(paths), encoder.spec.width)
    is_trained_token = encoder.spec.variant.class_token and encoder.spec.variant.family
    for batch in stream_features(encoder, files, "cls" if is_trained_token else "mean"):
        table[len(names) : len(names) + len(batch.names)] = batch.values
        names += batch.names
    return names, on_sphere(table[: len(names)])


def _from(table: Path, photo: Path) -> str:
    """`..` leads out of the real folder, so links are followed where the plain path would miss."""
    plain = os.path.relpath(photo, table.parent)
    is_found = os.path.realpath(table.parent / plain) == os.path.realpath(photo)
    return (
        plain
        if is_found
        else os.path.relpath(photo.parent.resolve() / photo.name, table.parent.resolve())
    )


def _write_table(output: Path, rows: dict[Path, list[str]]) -> None:
    cells = [[as_text(_from(output, path)), *map(as_text, row)] for path, row in rows.items()]
    with atomic_write(output) as partial, open_table(partial, map("".join, cells)) as file:
        csv.writer(file).writerows(
            [["path", "label", "split"][: len(cells[0]) if cells else 2], *cells]
        )


def _write_pictures(output: Path, chosen: list[Path], reading: ImageLoadOptions) -> None:
    figures = ""
    for path in chosen:
        (image := read_image(path, reading)).thumbnail(THUMBNAIL, Image.Resampling.BICUBIC)
        name = _from(output, path)
        caption = f"<figcaption>{escape(name)}</figcaption>"
        figures += f"<figure>{picture(image, 'jpeg', name)}{caption}</figure>"
    note = f"In the order of {escape(output.name)}. The first stand for the most photos."
    write_page(
        output.with_suffix(".html"),
        SELECTION_TITLE,
        f'<p class="note">{note}</p><div class="photos">{figures}</div>',
    )
