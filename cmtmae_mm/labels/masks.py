"""Makes samples from mask files, and chooses the scheme that turns their values into classes."""

import re
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from cmtmae_mm.errors import UserError, some
from cmtmae_mm.labels.mask_names import NAME_LIST, MaskNames, read_mask_names, scheme_from_names
from cmtmae_mm.labels.mask_objects import ValueKind, classes_or_objects
from cmtmae_mm.labels.mask_pairs import MaskPair, find_pairs, mask_set_root
from cmtmae_mm.labels.mask_schemes import (
    BACKGROUND,
    TWO_CLASSES,
    Scheme,
    scheme_for_objects,
    scheme_from_values,
)
from cmtmae_mm.labels.mask_values import LEVEL_GAP, Survey
from cmtmae_mm.labels.names import first_few
from cmtmae_mm.labels.samples import (
    IGNORED,
    LeftOut,
    ModelClasses,
    Sample,
    check_size,
    photo_sample,
    read_each,
)
from cmtmae_mm.runtime.files import atomic_write


def read_masks(
    folders: Sequence[Path], left_out: LeftOut = None, known: ModelClasses | None = None
) -> tuple[Scheme, list[list[Sample]]]:
    """Returns what the masks of all the folders mean, and each folder's samples.

    A sample's `seg_map_path` is still the user's file. `Scheme.read` gives its class numbers, and
    `with_mask` stores those. With a model's `known` classes, the numbers are the model's.
    """
    pair_sets = [find_pairs(folder, left_out) for folder in folders]
    survey = Survey()
    sets = [_surveyed_samples(pairs, survey) for pairs in pair_sets]
    if survey.indices_mislead():
        survey = Survey(by_colour=True)
        sets = [_surveyed_samples(pairs, survey) for pairs in pair_sets]

    names = read_mask_names([mask_set_root(folder) for folder in folders])
    samples = [sample for samples in sets for sample in samples]
    if known:
        scheme = _scheme_for_model(known, survey, names, samples)
    else:
        scheme = _as_objects(survey, names, samples) or _as_classes(survey, names)

    mask_lists = [pair.masks for pairs in pair_sets for pair in pairs]
    later_masks = {first: later for first, *later in mask_lists if later}
    if later_masks:
        note = f"{scheme.note} The several masks of {len(later_masks):,} photos are joined."
        scheme = scheme._replace(later_masks=later_masks, note=note)
    return scheme, sets


def with_mask(sample: Sample, mask: np.ndarray, folder: Path) -> Sample:
    """Writes a photo's class numbers as mmseg reads them, and returns the sample for that file.

    The file's name follows from the photo's path and the numbers.
    """
    path_checksum = zlib.crc32(sample["img_path"].encode(errors="replace"))
    mask_checksum = zlib.crc32(mask.tobytes())
    path = folder / f"{path_checksum:08x}{mask_checksum:08x}.png"
    if not path.exists():
        with atomic_write(path) as partial_file:
            Image.fromarray(mask).save(partial_file, "PNG", compress_level=1)
    return sample | {"seg_map_path": str(path), "reduce_zero_label": False, "seg_fields": []}


def _surveyed_samples(pairs: list[MaskPair], survey: Survey) -> list[Sample]:
    """Returns a sample for each pair, and adds its masks to the survey."""

    def make_sample(pair: MaskPair) -> Sample:
        sample = photo_sample(pair.photo)
        for mask in pair.masks:
            width, height = survey.add(mask)
            check_size(sample, width, height, mask)
        return sample | {"seg_map_path": str(pair.masks[0])}

    return read_each(pairs, make_sample)


def _as_objects(survey: Survey, names: MaskNames | None, samples: list[Sample]) -> Scheme | None:
    """Returns the scheme of masks that number single objects, or None if the values are classes.

    A list of one name gives the objects' class, and a list of two the background's too.
    """
    if names and (names.values or len(names.classes) > 2):
        return None
    kind = classes_or_objects(survey, samples)
    if kind is ValueKind.CLASSES:
        return None
    if names:
        classes = names.classes if len(names.classes) == 2 else [BACKGROUND, *names.classes]
        return scheme_for_objects(survey, classes)
    if kind is ValueKind.UNCLEAR:
        raise UserError(
            f"The values in the masks, such as {samples[0]['seg_map_path']}, look like objects "
            f"and not classes.\nPut a {NAME_LIST} beside them: with one name to learn all the "
            "objects as one class, or with a line for each value's class."
        )
    return scheme_for_objects(survey, TWO_CLASSES)


def _as_classes(survey: Survey, names: MaskNames | None, class_count: int = 0) -> Scheme:
    """Returns the scheme of masks whose values are classes. `class_count` is a model's."""
    no_data = _no_data_to_ignore(survey)
    if names:
        return scheme_from_names(survey, names, no_data)
    return scheme_from_values(survey, no_data, class_count).ignoring(no_data)


def _no_data_to_ignore(survey: Survey) -> set[int]:
    """Returns the values that the files mark as no data, unless those are the background.

    They are the background where the masks have only one class besides.
    """
    marked = set(survey.no_data_in)
    class_values = survey.pixels.keys() - marked
    if 0 in marked and len(class_values) == 2 and min(class_values) < LEVEL_GAP:
        class_values.discard(IGNORED)  # beside a class number, 255 is no second class
    if len(class_values) < 2 or (marked == {0} and survey.is_black_and_white()):
        return set()
    disputed = (marked - {IGNORED}) & survey.data_in.keys()
    if disputed:
        value = min(disputed)
        raise UserError(
            f"{value} is no data in {survey.no_data_in[value]}, and a class in "
            f"{survey.data_in[value]}. Give all the masks one no-data value, or none."
        )
    return marked


def _scheme_for_model(
    model: ModelClasses, survey: Survey, names: MaskNames | None, samples: list[Sample]
) -> Scheme:
    """Returns a scheme with a model's class numbers.

    Masks with the values that the model was trained on mean what they meant then, unless names
    beside them say otherwise.
    """
    scheme = None
    if names is None or _add_nothing(names, model):
        scheme = _as_in_training(model, survey)
    if scheme:
        return scheme

    model_has_codes = bool(model.mask_values and model.mask_values.get("codes"))
    if len(model.classes) == 2:
        scheme = _as_objects(survey, names, samples)
    if not scheme:
        scheme = _as_classes(survey, names, 0 if model_has_codes else len(model.classes))
    folder = Path(samples[0]["seg_map_path"]).parent
    return _renumbered(scheme, model.classes, model_has_codes, folder)


def _add_nothing(names: MaskNames, model: ModelClasses) -> bool:
    """Tells whether names only repeat the model's, or the model has none to match them with."""
    repeat_the_model = names.classes == model.classes and not names.values
    match_nothing = _are_unnamed(model.classes) and not set(names.classes) <= set(model.classes)
    return repeat_the_model or match_nothing


def _are_unnamed(classes: list[str]) -> bool:
    """Tells whether classes go by their values or colours, and not by names that a user gave."""
    return classes == TWO_CLASSES or all(re.fullmatch(r"\d+|#\w{6}", name) for name in classes)


def _as_in_training(model: ModelClasses, survey: Survey) -> Scheme | None:
    """Returns the scheme that a model records, or None if it does not cover these masks."""
    recorded = model.mask_values
    if not recorded or survey.by_colour != recorded["by_colour"]:
        return None
    if recorded.get("are_objects") and not survey.jpeg:
        return scheme_for_objects(survey, model.classes)

    numbers = dict(zip(recorded["values"], recorded["numbers"], strict=True))
    no_data_is_background = len(model.classes) == 2 and 0 in numbers and 0 not in survey.pixels
    no_data_number = numbers[0] if no_data_is_background else IGNORED
    numbers = dict.fromkeys(survey.no_data_in, no_data_number) | numbers
    if not survey.pixels.keys() <= numbers.keys():
        return None
    note = "The masks' values mean what they did in training."
    return Scheme(model.classes, numbers, note, survey.by_colour, codes=recorded.get("codes"))


def _renumbered(scheme: Scheme, classes: list[str], model_has_codes: bool, folder: Path) -> Scheme:
    """Gives a scheme a model's class numbers: by name, or in order if the masks have no names."""
    names = scheme.classes
    note = scheme.note
    used = {names[number] for number in scheme.numbers.values() if number != IGNORED}
    unknown = used - set(classes)
    if unknown:
        if not _match_in_order(scheme, classes, model_has_codes):
            raise UserError(
                f"{folder} has the class {some(unknown)}, which the model lacks.\n"
                f"Its classes are {first_few(classes)}. Name the masks' values in a {NAME_LIST}."
            )
        names = classes[: len(names)]
        matches = [f"{old} is {new}" for old, new in zip(scheme.classes, names, strict=True)]
        note += f" They have no names, so {first_few(matches)}."
    numbers = {
        value: IGNORED if number == IGNORED else classes.index(names[number])
        for value, number in scheme.numbers.items()
    }
    return scheme._replace(classes=classes, numbers=numbers, note=note)


def _match_in_order(scheme: Scheme, classes: list[str], model_has_codes: bool) -> bool:
    """Tells whether a scheme's classes may be taken for a model's in their order."""
    # A code names its class, so another code is another class.
    all_names = [*scheme.classes, *classes]
    names_are_codes = all(name.isdecimal() for name in all_names) and "0" not in classes
    either_has_codes = model_has_codes or bool(scheme.codes)
    if names_are_codes or (either_has_codes and len(classes) > 2):
        return False
    if not _are_unnamed(scheme.classes):
        return False
    if scheme.by_rank:  # one absent value would shift all the later ones
        return len(scheme.classes) == len(classes)
    return len(scheme.classes) <= len(classes)
