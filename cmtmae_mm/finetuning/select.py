"""`cmtmae select`: which photos to label."""

import csv
import math
import os
from html import escape
from pathlib import Path
from typing import NamedTuple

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
from cmtmae_mm.labels.photos import TABLE_SUFFIXES, labelled_photos
from cmtmae_mm.labels.samples import Split
from cmtmae_mm.models.encoder import Encoder
from cmtmae_mm.runtime.console import warn
from cmtmae_mm.runtime.outputs import OutputFolder, output_files
from cmtmae_mm.viz.page import page, picture
from cmtmae_mm.weights.spec import EncoderSpec

MOST_CHOSEN = 5_000
SELECTING_PATCHES = (64, 256)  # their least and most, on a CPU
THUMBNAIL = (256, 256)

MOST_CLUSTERED = 20_000
ITERATIONS, ATTEMPTS = 30, 5  # of k-means
DISTANCES_AT_ONCE = 2**24
# Squared distances of unit vectors: at a cosine of 0.95, and of opposite ones.
NEAR_COPY, FARTHEST = 0.1, 4


class ChosenRow(NamedTuple):
    label: str | None  # empty if it is yet to be given, and None for shapes and masks
    split: str | None


def select_photos(
    encoder: Encoder, files: ImageFiles, count: int, output: Path, labelled: Path | None, seed: int
) -> list[Path]:
    """Chooses photos unlike those already `labelled`, and writes a table and a page of them."""
    if output.suffix.lower() != ".csv":
        raise UserError(f"-o is {output}; give a name that ends in .csv.")
    page_file = output.with_suffix(".html")
    with output_files("select", output, page_file) as folder:
        earlier = _earlier_rows(labelled) if labelled else {}
        chosen = _choose(encoder, files, list(earlier), count, seed)
        _write_table(folder, output, earlier, chosen)
        folder.write_text(page_file.name, _page(output, chosen, files.reading))
    print(f"Wrote {len(chosen):,} photos to label: {output}, {page_file}")
    return chosen


def selecting_size(spec: EncoderSpec, photos: int) -> tuple[int, int] | None:
    """Returns a smaller input size than the encoder's own, for many photos on a CPU."""
    if torch.cuda.is_available() or not spec.mlp_width:
        return None
    share = math.sqrt(affordable_patches(spec, photos, SELECTING_PATCHES) / math.prod(spec.grid))
    if share >= 1:
        return None
    rows, columns = (max(1, round(share * side)) for side in spec.grid)
    return spec.on_grid((rows, columns)).image_size


def _earlier_rows(labels: Path) -> dict[Path, ChosenRow]:
    """Returns the photos of any LABELS."""
    may_be_shapes = labels.suffix.lower() not in TABLE_SUFFIXES
    splits: dict = splits_of(labels, may_be_shapes) or {None: Split(labels)}
    rows = {}
    for name, split in splits.items():
        for photo, label in labelled_photos(split).items():
            rows[photo] = ChosenRow(label, name)
    absent = [str(photo) for photo in rows if not photo.is_file()]
    if absent:
        raise UserError(f"{labels} is for photos that do not exist: {some(absent)}.")
    return rows


def _choose(
    encoder: Encoder, files: ImageFiles, earlier: list[Path], count: int, seed: int
) -> list[Path]:
    labelled = set(map(os.path.realpath, earlier))

    def is_new(path: str | Path) -> bool:
        return not labelled or os.path.realpath(path) not in labelled

    paths = list(filter(is_new, loose_paths(files, "`select`")))
    most = min(MOST_CHOSEN, len(paths))
    if not 1 <= count <= most:
        raise UserError(f"-n is {count}; with {len(paths):,} photos, it must be 1 to {most:,}.")
    names, points = _features(encoder, [*paths, *earlier], files.reading)
    new = sum(map(is_new, names))  # these come first
    if not new:
        raise UserError(f"None of the new images in {files.root} can be read.")
    chosen = [Path(names[row]) for row in typical_rows(points[:new], points[new:], count, seed)]
    if len(chosen) < count:
        warn(f"Only {len(chosen):,} photos are chosen, since the others are near-copies.")
    return chosen


def _features(
    encoder: Encoder, paths: list[Path], reading: ImageOptions
) -> tuple[list[str], Tensor]:
    """Returns the names of the photos that can be read, and a unit vector for each."""
    files = ImageFiles(Path("/"), map(os.path.abspath, paths), reading)
    variant = encoder.spec.variant
    has_trained_token = variant.class_token and variant.family
    names: list[str] = []
    features = torch.empty(len(paths), encoder.spec.width)  # filled in place, to save memory
    for batch in stream_features(encoder, files, "cls" if has_trained_token else "mean"):
        features[len(names) : len(names) + len(batch.names)] = batch.values
        names += batch.names
    return names, on_sphere(features[: len(names)])


# Typical points.


def on_sphere(features: Tensor) -> Tensor:
    """Standardises each channel, so that none rules, and scales each row to one, in place."""
    deviation, mean = torch.std_mean(features, 0, correction=0)
    least_deviation = max(1e-3, float(deviation.median()) / 10)
    features.sub_(mean).div_(deviation.clamp(min=least_deviation))
    return F.normalize(features, eps=1, out=features)


def typical_rows(points: Tensor, known: Tensor, count: int, seed: int) -> list[int]:
    """Returns the nearest point to each k-means centre, from the largest cluster on.

    The `known` points are centres that stay. No chosen point is a near-copy of another or of a
    known one, so there may be fewer than `count`.
    """
    is_free = _nearest(points, known).distances >= NEAR_COPY
    lengths = points.square().sum(1)
    chosen = []
    for centre in _new_centres(points, known, count, seed):
        if not is_free.any():
            break
        distances = lengths - 2 * points @ centre  # but for the centre's own length
        row = int(distances.where(is_free, torch.inf).argmin())
        chosen.append(row)
        is_free &= lengths - 2 * points @ points[row] + lengths[row] >= NEAR_COPY
    return chosen


def _new_centres(points: Tensor, known: Tensor, count: int, seed: int) -> Tensor:
    """Returns the best attempt's centres for a sample of the points, the largest cluster first."""
    generator = torch.Generator().manual_seed(seed)
    order = torch.randperm(len(points), generator=generator)
    sample = points[order[: max(MOST_CLUSTERED, 4 * count)]]
    attempts = ATTEMPTS if count * len(sample) <= DISTANCES_AT_ONCE // 4 else 1
    clusterings = [_k_means(sample, known, count, generator) for _ in range(attempts)]
    centres = min(clusterings, key=lambda clustering: clustering.error).centres
    owners = _nearest(sample, torch.cat([known, centres])).indices
    sizes = owners.bincount(minlength=len(known) + count)[len(known) :]
    return centres[sizes.argsort(descending=True, stable=True)]


class _Clustering(NamedTuple):
    centres: Tensor  # the new ones
    error: float  # the sum of the squared distances


def _k_means(points: Tensor, known: Tensor, count: int, generator: torch.Generator) -> _Clustering:
    distances = _nearest(points, known).distances.clamp(max=FARTHEST)
    starts = []
    for _ in range(count):  # as in k-means++
        start = points[torch.multinomial(distances + 1e-9, 1, generator=generator)]
        starts.append(start)
        distances = distances.minimum(_nearest(points, start).distances)

    centres = torch.cat([known, *starts])
    for _ in range(ITERATIONS):
        distances, owners = _nearest(points, centres)
        sizes = owners.bincount(minlength=len(centres))[:, None]
        means = torch.zeros_like(centres).index_add(0, owners, points) / sizes
        moves = sizes > 0
        moves[: len(known)] = False
        centres = means.where(moves, centres)
    return _Clustering(centres[len(known) :], float(distances.sum()))


class _Nearest(NamedTuple):
    distances: Tensor  # squared
    indices: Tensor


def _nearest(points: Tensor, centres: Tensor) -> _Nearest:
    """Finds each point's nearest centre."""
    if not len(centres):
        return _Nearest(torch.full((len(points),), torch.inf), torch.zeros(len(points)).long())
    lengths = centres.square().sum(1)
    rows_at_once = min(4096, max(1, DISTANCES_AT_ONCE // len(centres)))
    distances, indices = [], []
    for part in points.split(rows_at_once):
        least = (lengths - 2 * part @ centres.T + part.square().sum(1, keepdim=True)).min(1)
        distances.append(least.values)
        indices.append(least.indices)
    return _Nearest(torch.cat(distances).clamp(min=0), torch.cat(indices))


# The table and the page.


def _write_table(
    folder: OutputFolder, output: Path, earlier: dict[Path, ChosenRow], chosen: list[Path]
) -> None:
    """Writes the earlier labels that a table can hold, and an empty row for each chosen photo."""
    rows = {path: row for path, row in earlier.items() if row.label is not None}
    has_labels = any(row.label for row in rows.values())
    has_splits = any(row.split for row in rows.values())
    rows |= dict.fromkeys(chosen, ChosenRow(label="", split="train"))

    lines = [["path", "label", "split"]]
    for path, row in rows.items():
        cells = _path_from(output, path), row.label, row.split
        lines.append([as_text(cell or "") for cell in cells])
    if not has_splits:
        lines = [line[:2] for line in lines]
    with (
        folder.write(output.name, is_replaceable=not has_labels) as partial,
        open_table(partial, map("".join, lines)) as file,
    ):
        csv.writer(file).writerows(lines)


def _page(output: Path, chosen: list[Path], reading: ImageOptions) -> str:
    figures = ""
    for path in chosen:
        image = read_image(path, reading)
        image.thumbnail(THUMBNAIL, Image.Resampling.BICUBIC)
        name = _path_from(output, path)
        caption = f"<figcaption>{escape(name)}</figcaption>"
        figures += f"<figure>{picture(image, 'jpeg', name)}{caption}</figure>"
    note = f"In the order of {escape(output.name)}. The first stand for the most photos."
    return page("Photos to label", f'<p class="note">{note}</p><div class="photos">{figures}</div>')


def _path_from(table: Path, photo: Path) -> str:
    """`..` leads out of the real folder, so links are followed where the plain path would miss."""
    plain = os.path.relpath(photo, table.parent)
    if os.path.realpath(table.parent / plain) == os.path.realpath(photo):
        return plain
    return os.path.relpath(photo.parent.resolve() / photo.name, table.parent.resolve())
