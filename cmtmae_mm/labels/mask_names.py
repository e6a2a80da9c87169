"""Reads the names of the classes in masks, and matches them to the masks' values."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from cmtmae_mm.data.text_files import read_lines, read_rows
from cmtmae_mm.errors import UserError
from cmtmae_mm.labels.mask_schemes import BACKGROUND, Scheme, scheme_from_values
from cmtmae_mm.labels.mask_values import NO_DATA, Survey, pack_colour, value_name
from cmtmae_mm.labels.names import class_name, first_few, split_name
from cmtmae_mm.labels.samples import IGNORED
from cmtmae_mm.labels.shapes import IGNORE_LABEL
from cmtmae_mm.labels.table_columns import ROBOFLOW_TABLE

NAME_LIST = "classes.txt"
LABELME_NAME_LIST = "class_names.txt"
CVAT_COLOUR_MAP = "labelmap.txt"
# Its lines are `name:red,green,blue:parts:actions`.
COLOUR_MAP_LINE = re.compile(r"(.+?): *(\d{1,3}) *, *(\d{1,3}) *, *(\d{1,3}) *(:.*)?")
VOID_NAMES = ("unlabeled", "unlabelled", "void", "none", "nodata", "no data", "ignore", "unknown")
BACKGROUND_NAMES = (BACKGROUND, "bg", "other", *VOID_NAMES)
VOC_VOID_COLOUR = pack_colour(224, 224, 192)


class MaskNames(NamedTuple):
    """The content of a file of names."""

    file: Path
    classes: list[str]
    values: Sequence[int] = ()  # each class's value or colour, unless the file is a plain list
    are_colours: bool = False


def read_mask_names(folders: Sequence[Path]) -> MaskNames | None:
    """Reads the files of names in these folders of masks, which must all agree."""
    readers = {
        NAME_LIST: _read_list,
        LABELME_NAME_LIST: _read_list,
        ROBOFLOW_TABLE: _read_value_table,
        CVAT_COLOUR_MAP: _read_colour_map,
    }
    all_names = []
    for folder in folders:
        for file in _files_around(folder):
            read = readers.get(file.name.lower())
            if read:
                all_names.append(read(file))
    if not all_names:
        return None

    fullest = next((names for names in all_names if names.values), all_names[0])
    for names in all_names:
        if names.classes != fullest.classes or (names.values and names.values != fullest.values):
            raise UserError(
                f"{fullest.file} and {names.file} differ. Give both the same names in one order."
            )
    return fullest


def _files_around(folder: Path) -> list[Path]:
    """Returns the files in a folder, in its masks/ and, if it is a split, in the set's root."""
    folder = folder.absolute()
    places = [folder, folder / "masks"]
    if split_name(folder.name):
        is_in_images = folder.parent.name == "images"
        places.append(folder.parent.parent if is_in_images else folder.parent)
    return [file for place in places for file in sorted(place.glob("*"))]


def _read_list(file: Path) -> MaskNames:
    lines = read_lines(file).values()
    classes = [class_name(line, file) for line in lines if line != IGNORE_LABEL]
    if not classes:
        raise UserError(f"{file} is empty. Name each class on a line, or remove it.")
    return MaskNames(file, classes)


def _read_value_table(file: Path) -> MaskNames:
    """Reads rows of a pixel value and its class, below any heading."""
    name_of: dict[int, str] = {}
    for line, (value, *cells) in read_rows(file, str.isdecimal).items():
        where = f"Line {line} of {file}"
        if value.isdecimal() and int(value) not in name_of:
            name_of[int(value)] = class_name(cells[0] if cells else "", where)
        elif name_of:
            raise UserError(f"{where} is not a new pixel value and its class.")
    names_differ = len(set(name_of.values())) == len(name_of)
    if not names_differ or not 2 <= len(name_of) <= IGNORED:
        raise UserError(f"{file} must give 2 to {IGNORED} pixel values a different name each.")
    values = sorted(name_of)
    return MaskNames(file, [name_of[value] for value in values], values)


def _read_colour_map(file: Path) -> MaskNames:
    lines = {line: text for line, text in read_lines(file).items() if not text.startswith("#")}
    if not any(":" in text for text in lines.values()):
        return _read_list(file)
    colour_of: dict[str, int] = {}
    for line, text in lines.items():
        where = f"Line {line} of {file}"
        match = COLOUR_MAP_LINE.fullmatch(text)
        if not match or class_name(match[1], where) in colour_of:
            raise UserError(f"{where} is not a new class and its colour, such as `cat:128,0,0::`.")
        red, green, blue = map(int, match.group(2, 3, 4))
        colour_of[class_name(match[1], where)] = pack_colour(red, green, blue)
    if len(colour_of) > IGNORED:
        raise UserError(f"{file} has more than {IGNORED} classes.")
    return MaskNames(file, list(colour_of), list(colour_of.values()), are_colours=True)


def scheme_from_names(survey: Survey, names: MaskNames, no_data: set[int]) -> Scheme:
    """Returns the scheme that a file of names gives the masks.

    A `no_data` value is ignored, unless the file gives it the name of a class.
    """
    if names.are_colours:
        return _scheme_from_colour_map(survey, names)
    # Two names for two sides go by their order, whatever values a table has for them.
    names_two_sides = len(names.classes) == 2 and not no_data and survey.has_two_sides()
    if names.values and not names_two_sides:
        return _scheme_from_table(survey, names, no_data)
    return _scheme_from_list(survey, names, no_data)


def _scheme_from_colour_map(survey: Survey, names: MaskNames) -> Scheme:
    name_of = _name_values_by_colour(survey, names)
    classes = list(names.classes)
    if BACKGROUND in name_of.values() and BACKGROUND not in classes:
        classes.append(BACKGROUND)
    classes.sort(key=lambda name: _plain_name(name) != BACKGROUND)  # it comes first
    numbers = {value: classes.index(name) if name else IGNORED for value, name in name_of.items()}

    values = sorted(numbers, key=lambda value: numbers[value])
    meanings = [name_of[value] or "ignored" for value in values]
    note = _describe_meanings(names.file, map(value_name, values), meanings)
    return Scheme(classes, numbers, note, survey.by_colour)


def _name_values_by_colour(survey: Survey, names: MaskNames) -> dict[int, str | None]:
    """Returns the class of each value in the masks, or None for one that is ignored."""
    colour_of = {value: survey.colour_of(value) for value in survey.pixels}
    name_of_colour: dict[int, str | None] = {}
    for colour, name in zip(names.values, names.classes, strict=True):
        earlier = name_of_colour.setdefault(colour, name)
        if earlier != name and colour in colour_of.values():
            raise UserError(
                f"{names.file} gives {earlier} and {name} one colour. Export the masks again, "
                "with a colour for each."
            )
    if BACKGROUND not in names.classes:
        name_of_colour.setdefault(0, BACKGROUND)
    name_of_colour.setdefault(VOC_VOID_COLOUR, None)

    unnamed = [value for value, colour in colour_of.items() if colour not in name_of_colour]
    if not unnamed:
        return {value: name_of_colour[colour] for value, colour in colour_of.items()}
    # Masks of one channel may hold each class's place in the file instead of its colour.
    if all(value < len(names.classes) or value == IGNORED for value in survey.pixels):
        name_at = dict(enumerate(names.classes))
        return {value: name_at.get(value) for value in survey.pixels}
    raise UserError(
        f"{survey.first_in[unnamed[0]]} has the colour {value_name(colour_of[unnamed[0]])}, "
        f"which {names.file} does not name."
    )


def _scheme_from_table(survey: Survey, names: MaskNames, no_data: set[int]) -> Scheme:
    table = dict(zip(names.values, names.classes, strict=True))
    void = {value for value in no_data if _plain_name(table.get(value, "void")) in VOID_NAMES}
    class_of_value = {value: name for value, name in table.items() if value not in void}
    classes = list(class_of_value.values())

    number_of = {IGNORED: IGNORED} | {value: number for number, value in enumerate(class_of_value)}
    values = [value for value in survey.pixels if value not in void]
    unnamed = [value for value in values if value not in number_of]
    if unnamed:
        raise UserError(
            f"{survey.first_in[min(unnamed)]} has a value that {names.file} does not name."
        )
    numbers = {value: number_of[value] for value in values}

    note = _describe_meanings(names.file, class_of_value, classes)
    if IGNORED in numbers and IGNORED not in table:
        note += " 255 is ignored."
    codes = None
    if len(classes) < len(table):  # in predicted masks, the classes keep their places in the file
        codes = [place for place, value in enumerate(table) if value not in void]
    return Scheme(classes, numbers, note, survey.by_colour, codes=codes).ignoring(void)


def _scheme_from_list(survey: Survey, names: MaskNames, no_data: set[int]) -> Scheme:
    """Gives the names to the values from the lowest up."""
    classes = names.classes
    if len(set(classes)) < len(classes):
        raise UserError(f"{names.file} has a name twice. Name each class on one line.")
    unnamed = scheme_from_values(survey, no_data)
    if unnamed.by_rank and len(classes) == len(unnamed.classes):
        note = f"{unnamed.note} {_describe_meanings(names.file, unnamed.classes, classes)}"
        return unnamed._replace(classes=classes, note=note).ignoring(no_data)

    if not unnamed.by_rank:
        values = _numbers_named_by(classes, sorted(survey.pixels.keys() - no_data - {IGNORED}))
    elif no_data:  # a spare name may be for that
        values = sorted(survey.pixels.keys() - {NO_DATA})
    else:  # a spare name's colour is absent, and might be any of them
        values = []
    if len(values) != len(classes):
        raise UserError(
            f"{names.file} has {len(classes)} different names, and the masks have "
            f"{len(unnamed.classes)} classes: {first_few(unnamed.classes)}. Name each on a line."
        )
    return _scheme_from_table(survey, names._replace(values=values), no_data)


def _numbers_named_by(classes: list[str], used: list[int]) -> list[int]:
    """Returns the numbers that a list is for, given those that occur. Not all names need occur."""
    has_zero = used[0] == 0
    first_name_is_for_zero = has_zero or _plain_name(classes[0]) in BACKGROUND_NAMES
    if first_name_is_for_zero and used[-1] < len(classes):
        return list(range(len(classes)))
    if not has_zero and used[-1] <= len(classes):
        return list(range(1, len(classes) + 1))
    if not has_zero and first_name_is_for_zero and len(classes) == len(used) + 1:
        return [0, *used]
    return used


def _plain_name(name: str) -> str:
    return name.lower().replace("_", " ").replace("-", " ").strip()


def _describe_meanings(file: Path, values: Iterable[object], names: list[str]) -> str:
    meanings = [f"{value} is {name}" for value, name in zip(values, names, strict=True)]
    return f"By {file.name}, {first_few(meanings)}."
