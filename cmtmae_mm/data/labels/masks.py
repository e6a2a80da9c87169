"""A class for each pixel."""

import zlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from cmtmae_mm.data.labels.mask_meaning import new_scheme, scheme_for
from cmtmae_mm.data.labels.mask_names import read_mask_names
from cmtmae_mm.data.labels.mask_pairs import Pair, find_pairs, root_of
from cmtmae_mm.data.labels.mask_values import Scheme, Survey
from cmtmae_mm.data.labels.samples import (
    Known,
    LeftOut,
    Sample,
    check_size,
    photo_sample,
    read_each,
)
from cmtmae_mm.weights.atomic import atomic_write


def read_masks(
    folders: Sequence[Path], left_out: LeftOut = None, known: Known | None = None
) -> tuple[Scheme, list[list[Sample]]]:
    """What the masks of all the folders mean, and each folder's samples."""
    pairs = [find_pairs(folder, left_out) for folder in folders]
    for by_colour in (False, True):
        survey = Survey(by_colour)
        sets = [read_each(own, partial(_sample, survey)) for own in pairs]
        if not survey.indices_mislead():
            break
    names = read_mask_names(list(map(root_of, folders)))
    read = [(Path(each["img_path"]), Path(each["seg_map_path"])) for own in sets for each in own]
    scheme = scheme_for(known, survey, names, read) if known else new_scheme(survey, names, read)
    further = {masks[0]: masks[1:] for own in pairs for _, masks in own if masks[1:]}
    if further:
        note = f"{scheme.note} The several masks of {len(further):,} photos are joined."
        scheme = scheme._replace(further=further, note=note)
    return scheme, sets


def with_mask(sample: Sample, mask: np.ndarray, folder: Path) -> Sample:
    """Writes its class numbers as mmseg reads them. The file's name follows from its content."""
    path = folder / f"{zlib.crc32(sample['img_path'].encode(errors='replace')):08x}"
    path = path.with_name(f"{path.name}{zlib.crc32(mask.tobytes()):08x}.png")
    if not path.exists():
        with atomic_write(path) as partial_file:
            Image.fromarray(mask).save(partial_file, "PNG", compress_level=1)
    return sample | {"seg_map_path": str(path), "reduce_zero_label": False, "seg_fields": []}


def _sample(survey: Survey, pair: Pair) -> Sample:
    sample = photo_sample(pair.photo)
    for mask in pair.masks:
        check_size(sample, *survey.add(mask), mask)
    return sample | {"seg_map_path": str(pair.masks[0])}
