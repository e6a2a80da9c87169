"""A class for each pixel."""

import zlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from PIL import Image

from cmtmae_mm.data.labels.mask_pairs import find_pairs
from cmtmae_mm.data.labels.mask_values import Scheme, Survey
from cmtmae_mm.data.labels.names import class_name
from cmtmae_mm.data.labels.samples import LeftOut, Sample, check_size, photo_sample, read_each
from cmtmae_mm.data.text import read_lines
from cmtmae_mm.errors import UserError
from cmtmae_mm.weights.atomic import atomic_write

NAMES_FILE = "classes.txt"
MOST_NAMED = 12


def read_masks(
    folders: Sequence[Path], left_out: LeftOut = None
) -> tuple[Scheme, list[list[Sample]]]:
    """What the masks of all the folders mean, and each folder's samples."""
    pairs = [find_pairs(folder, left_out) for folder in folders]
    for by_colour in (False, True):
        survey = Survey(by_colour)
        sets = [read_each(own, partial(_sample, survey)) for own in pairs]
        if not survey.indices_mislead():
            break
    return _named(survey.scheme(), folders), sets


def with_plain_mask(sample: Sample, scheme: Scheme, folder: Path) -> Sample:
    """Writes its class numbers as mmseg reads them. The file's name follows from its content."""
    mask = scheme.read(Path(sample["seg_map_path"]))
    path = folder / f"{zlib.crc32(sample['img_path'].encode(errors='replace')):08x}"
    path = path.with_name(f"{path.name}{zlib.crc32(mask.tobytes()):08x}.png")
    if not path.exists():
        with atomic_write(path) as partial_file:
            Image.fromarray(mask).save(partial_file, "PNG", compress_level=1)
    return sample | {"seg_map_path": str(path), "reduce_zero_label": False, "seg_fields": []}


def _sample(survey: Survey, pair: tuple[Path, Path]) -> Sample:
    photo, mask = pair
    sample = photo_sample(photo)
    check_size(sample, *survey.add(mask), mask)
    return sample | {"seg_map_path": str(mask)}


def _named(scheme: Scheme, folders: Sequence[Path]) -> Scheme:
    found = [file for folder in folders for file in sorted(folder.iterdir())]
    lists = {
        file: [class_name(line, file) for line in read_lines(file).values()]
        for file in found
        if file.name.lower() == NAMES_FILE
    }
    if not lists:
        return scheme
    (file, names), *others = lists.items()
    if rival := next((other for other, own in others if own != names), None):
        raise UserError(f"{file} and {rival} differ. Give both the same names in one order.")
    # Class numbers may leave the last names unused. Of colours, any one might be the absent one.
    spare = scheme.by_rank and len(names) > len(scheme.classes)
    if spare or len(set(names)) < max(len(names), len(scheme.classes)):
        raise UserError(
            f"{file} has {len(set(names))} different names, and the masks have "
            f"{len(scheme.classes)} classes: {_first(scheme.classes)}. Name each on a line."
        )
    if scheme.by_rank:
        pairs = [f"{value} is {name}" for value, name in zip(scheme.classes, names, strict=True)]
        scheme = scheme._replace(note=f"{scheme.note} By {file.name}, {_first(pairs)}.")
    return scheme._replace(classes=names)


def _first(names: list[str]) -> str:
    return ", ".join(names[:MOST_NAMED]) + ", ..." * (len(names) > MOST_NAMED)
