"""`cmtmae select`: which photos to label."""

import csv
import math
import os
from html import escape
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from cmtmae_mm.data.decode import read_image
from cmtmae_mm.data.sources.files import ImageFiles
from cmtmae_mm.data.sources.photos import loose_paths
from cmtmae_mm.data.text_files import as_text, open_table
from cmtmae_mm.errors import UserError, some
from cmtmae_mm.evaluation.features import stream_features
from cmtmae_mm.finetuning.teacher import affordable_patches
from cmtmae_mm.image_options import ImageOptions
from cmtmae_mm.labels.layouts import splits_of
from cmtmae_mm.labels.photos import TABLE_SUFFIXES, photos_of
from cmtmae_mm.labels.samples import Split
from cmtmae_mm.models.encoder import Encoder
from cmtmae_mm.runtime.console import warn
from cmtmae_mm.runtime.outputs import OutputFolder, output_files
from cmtmae_mm.viz.page import page, picture
from cmtmae_mm.weights.spec import EncoderSpec

ITERATIONS, ATTEMPTS, MOST_CLUSTERED = 30, 5, 20_000
NEAR_COPY = 0.1  # the squared distance of unit vectors, at a cosine of 0.95
DISTANCES_AT_ONCE = 2**24


def typical_rows(points: Tensor, known: Tensor, count: int, seed: int) -> list[int]:
    """The nearest to each k-means centre, largest cluster first. `known` are centres that stay.

    None is a near-copy of another or of a known one, so there may be fewer than `count`.
    """
    generator = torch.Generator().manual_seed(seed)
    sample = points[
        torch.randperm(len(points), generator=generator)[: max(MOST_CLUSTERED, 4 * count)]
    ]
    attempts = ATTEMPTS if count * len(sample) <= DISTANCES_AT_ONCE // 4 else 1
    _, centres = min(
        (_k_means(sample, known, count, generator) for _ in range(attempts)),
        key=lambda found: found[0],
    )
    sizes = _nearest(sample, torch.cat([known, centres]))[1].bincount(minlength=len(known) + count)
    is_free = _nearest(points, known)[0] >= NEAR_COPY
    chosen, lengths = [], points.square().sum(1)
    for centre in centres[sizes[len(known) :].argsort(descending=True, stable=True)]:
        if not is_free.any():
            break
        chosen.append(
            row := int((lengths - 2 * points @ centre).where(is_free, torch.inf).argmin())
        )
        is_free &= lengths - 2 * points @ points[row] + lengths[row] >= NEAR_COPY
    return chosen


def on_sphere(features: Tensor) -> Tensor:
    """In place: each channel standardised, so that none rules, and then each row of unit length."""
    deviation, mean = torch.std_mean(features, 0, correction=0)
    features.sub_(mean).div_(deviation.clamp(min=max(1e-3, float(deviation.median()) / 10)))
    return F.normalize(features, eps=1, out=features)


def _k_means(
    points: Tensor, known: Tensor, count: int, generator: torch.Generator
) -> tuple[float, Tensor]:
    """The squared error and the new centres, from a k-means++ start."""
    distances, starts = _nearest(points, known)[0].clamp(max=4), []
    for _ in range(count):
        starts.append(start := points[torch.multinomial(distances + 1e-9, 1, generator=generator)])
        distances = distances.minimum(_nearest(points, start)[0])
    centres = torch.cat([known, *starts])
    for _ in range(ITERATIONS):
        distances, owners = _nearest(points, centres)
        sizes = owners.bincount(minlength=len(centres))[:, None]
        sizes[: len(known)] = 0
        centres = (torch.zeros_like(centres).index_add(0, owners, points) / sizes).where(
            sizes > 0, centres
        )
    return float(distances.sum()), centres[len(known) :]


def _nearest(points: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """The squared distance to the nearest centre, and its index."""
    if not len(centres):
        return torch.full((len(points),), torch.inf), torch.zeros(len(points), dtype=torch.long)
    lengths, rows = centres.square().sum(1), min(4096, max(1, DISTANCES_AT_ONCE // len(centres)))
    found = [
        (lengths - 2 * part @ centres.T + part.square().sum(1, True)).min(1)
        for part in points.split(rows)
    ]
    return torch.cat([each.values for each in found]).clamp(min=0), torch.cat(
        [each.indices for each in found]
    )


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
    with output_files("select", output, output.with_suffix(".html")) as folder:
        return _select(encoder, files, count, output, labelled, seed, folder)


def _select(
    encoder: Encoder,
    files: ImageFiles,
    count: int,
    output: Path,
    labelled: Path | None,
    seed: int,
    folder: OutputFolder,
) -> list[Path]:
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
    _write_table(folder, output, rows | {path: ["", *["train"] * is_split] for path in chosen})
    folder.write_text(output.with_suffix(".html").name, _page(output, chosen, files.reading))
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
    encoder: Encoder, paths: list[Path], reading: ImageOptions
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


def _write_table(folder: OutputFolder, output: Path, rows: dict[Path, list[str]]) -> None:
    cells = [[as_text(_from(output, path)), *map(as_text, row)] for path, row in rows.items()]
    has_labels = any(row[0] for row in rows.values())
    with (
        folder.write(output.name, is_replaceable=not has_labels) as partial,
        open_table(partial, map("".join, cells)) as file,
    ):
        csv.writer(file).writerows(
            [["path", "label", "split"][: len(cells[0]) if cells else 2], *cells]
        )


def _page(output: Path, chosen: list[Path], reading: ImageOptions) -> str:
    figures = ""
    for path in chosen:
        (image := read_image(path, reading)).thumbnail(THUMBNAIL, Image.Resampling.BICUBIC)
        name = _from(output, path)
        caption = f"<figcaption>{escape(name)}</figcaption>"
        figures += f"<figure>{picture(image, 'jpeg', name)}{caption}</figure>"
    note = f"In the order of {escape(output.name)}. The first stand for the most photos."
    return page("Photos to label", f'<p class="note">{note}</p><div class="photos">{figures}</div>')
