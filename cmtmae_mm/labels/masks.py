"""A class for each pixel."""

import re
import zlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from cmtmae_mm.errors import UserError, some
from cmtmae_mm.labels.mask_names import LIST_FILES, MaskNames, named_scheme, read_mask_names
from cmtmae_mm.labels.mask_objects import Verdict, classes_or_objects
from cmtmae_mm.labels.mask_pairs import Pair, find_pairs, root_of
from cmtmae_mm.labels.mask_values import LEVEL_GAP, TWO_CLASSES, Scheme, Survey
from cmtmae_mm.labels.samples import (
    IGNORED,
    Known,
    LeftOut,
    Sample,
    check_size,
    first_few,
    photo_sample,
    read_each,
)
from cmtmae_mm.runtime.files import atomic_write

Pairs = Sequence[tuple[Path, Path]]  # each photo and its mask


def new_scheme(survey: Survey, names: MaskNames | None, pairs: Pairs) -> Scheme:
    """The meaning of masks that are trained on."""
    return _as_objects(survey, names, pairs) or _as_classes(survey, names)


def scheme_for(model: Known, survey: Survey, names: MaskNames | None, pairs: Pairs) -> Scheme:
    """Masks with the values that a model was trained on mean what they meant then.

    Names beside the masks decide in place of the values, where the model has names too.
    """
    given = names.classes if names else model.classes
    repeats_the_model = given == model.classes and not (names and names.keys)
    says_nothing = _are_unnamed(model.classes) and not set(given) <= set(model.classes)
    if (repeats_the_model or says_nothing) and (scheme := _as_in_training(model, survey)):
        return scheme
    scheme = _as_objects(survey, names, pairs) if len(model.classes) == 2 else None
    has_codes = bool(model.mask_values and model.mask_values.get("codes"))
    scheme = scheme or _as_classes(survey, names, 0 if has_codes else len(model.classes))
    return _renumbered(scheme, model.classes, has_codes, pairs[0][1].parent)


def _as_objects(survey: Survey, names: MaskNames | None, pairs: Pairs) -> Scheme | None:
    """None where the values are classes. One or two names in a list are those of objects."""
    if names and (names.keys or len(names.classes) > 2):
        return None
    verdict = classes_or_objects(survey, pairs)
    if verdict is Verdict.CLASSES:
        return None
    if verdict is Verdict.OPEN and not names:
        raise UserError(
            f"The values in the masks, such as {pairs[0][1]}, look like objects and not classes.\n"
            f"Put a {LIST_FILES[0]} beside them: with one name to learn all the objects as one "
            "class, or with a line for each value's class."
        )
    classes = [TWO_CLASSES[0], *names.classes][-2:] if names else TWO_CLASSES
    return _objects_scheme(survey, classes)


def _objects_scheme(survey: Survey, classes: list[str]) -> Scheme:
    ignored = survey.no_data_in.keys() - {0}
    if survey.white_meets_others and IGNORED - 1 not in survey.pixels:
        ignored.add(IGNORED)
    numbers = {value: IGNORED if value in ignored else int(value != 0) for value in survey.pixels}
    note = f"Each value in the masks is one object, and all the objects are {classes[1]}."
    return Scheme(classes, numbers, note, survey.by_colour, by_rank=True, are_objects=True)


def _as_classes(survey: Survey, names: MaskNames | None, numbered: int = 0) -> Scheme:
    """Values below `numbered` are class numbers, however few of them occur."""
    no_data = _ignored_no_data(survey)
    if names:
        return named_scheme(survey, names, no_data)
    if not no_data:
        return survey.scheme(numbered)
    scheme = survey.without(no_data).scheme(numbered, lacks_zero=0 in no_data)
    return scheme.ignoring(no_data)


def _ignored_no_data(survey: Survey) -> set[int]:
    """The values that the files mark as no data. Beside a single class, that is the background."""
    marked = set(survey.no_data_in)
    others = survey.pixels.keys() - marked
    if IGNORED in others and min(others) < LEVEL_GAP and len(others) == 2 and 0 in marked:
        others.remove(IGNORED)
    if len(others) < 2 or (marked == {0} and survey.is_black_and_white()):
        return set()
    if disputed := (marked - {IGNORED}) & survey.data_in.keys():
        value = min(disputed)
        raise UserError(
            f"{value} is no data in {survey.no_data_in[value]}, and a class in "
            f"{survey.data_in[value]}. Give all the masks one no-data value, or none."
        )
    return marked


def _as_in_training(model: Known, survey: Survey) -> Scheme | None:
    """None where the masks have a value that those of training had not."""
    saved = model.mask_values
    if not saved or survey.by_colour != saved["by_colour"]:
        return None
    if saved.get("are_objects") and not survey.lossy:
        return _objects_scheme(survey, model.classes)
    numbers = dict(zip(saved["values"], saved["numbers"], strict=True))
    is_background = len(model.classes) == 2 and 0 in numbers and 0 not in survey.pixels
    numbers = dict.fromkeys(survey.no_data_in, numbers[0] if is_background else IGNORED) | numbers
    if not survey.pixels.keys() <= numbers.keys():
        return None
    note = "The masks' values mean what they did in training."
    return Scheme(model.classes, numbers, note, survey.by_colour, codes=saved.get("codes"))


def _are_unnamed(classes: list[str]) -> bool:
    return classes == TWO_CLASSES or all(re.fullmatch(r"\d+|#\w{6}", name) for name in classes)


def _renumbered(scheme: Scheme, classes: list[str], has_codes: bool, folder: Path) -> Scheme:
    """Under a model's class numbers: by name, or in their order if the masks have no names."""
    used = {scheme.classes[number] for number in scheme.numbers.values() if number != IGNORED}
    names, note = scheme.classes, scheme.note
    if not used <= set(classes):
        fits = len(names) == len(classes) if scheme.by_rank else len(names) <= len(classes)
        # A code names its class, so that another code is another class.
        are_codes = all(map(str.isdecimal, [*names, *classes])) and "0" not in classes
        is_coded = (has_codes or scheme.codes) and len(classes) > 2
        if are_codes or is_coded or not (_are_unnamed(names) and fits):
            raise UserError(
                f"{folder} has the class {some(used - set(classes))}, which the model lacks.\n"
                f"Its classes are {first_few(classes)}. Name the masks' values in a "
                f"{LIST_FILES[0]}."
            )
        names = classes[: len(names)]
        pairs = [f"{old} is {new}" for old, new in zip(scheme.classes, names, strict=True)]
        note += f" They have no names, so {first_few(pairs)}."
    numbers = {v: n if n == IGNORED else classes.index(names[n]) for v, n in scheme.numbers.items()}
    return scheme._replace(classes=classes, numbers=numbers, note=note)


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
