"""The names of the classes in masks: a list of them, or a table of values or colours."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from cmtmae_mm.data.text_files import read_lines, read_rows
from cmtmae_mm.errors import UserError
from cmtmae_mm.labels.labelme import IGNORED_LABEL
from cmtmae_mm.labels.mask_values import NO_DATA, Scheme, Survey, colour_value, value_name
from cmtmae_mm.labels.samples import IGNORED, class_name, first_few, split_name

LIST_FILES = ("classes.txt", "class_names.txt")  # the second is LabelMe's
TABLE_FILE, COLOURS_FILE = "_classes.csv", "labelmap.txt"  # Roboflow's and CVAT's
NO_CLASS = ("unlabeled", "unlabelled", "void", "none", "nodata", "no data", "ignore", "unknown")
BACKGROUNDS = ("background", "bg", "other", *NO_CLASS)
VOC_VOID = colour_value(224, 224, 192)


class MaskNames(NamedTuple):
    file: Path
    classes: list[str]
    keys: list[int] | None = None  # each one's value or colour, unless the file is a plain list

    @property
    def are_colours(self) -> bool:
        return bool(self.keys) and self.file.name.lower() == COLOURS_FILE


def read_mask_names(folders: Sequence[Path]) -> MaskNames | None:
    """From the files of names in these folders of masks, which must all agree."""
    readers = {TABLE_FILE: _read_table, COLOURS_FILE: _read_colours}
    readers |= dict.fromkeys(LIST_FILES, _read_list)
    places = [place for folder in folders for place in _places(folder)]
    files = [file for place in places for file in sorted(place.glob("*"))]
    found = [readers[file.name.lower()](file) for file in files if file.name.lower() in readers]
    if not found:
        return None
    first = next((names for names in found if names.keys), found[0])
    for other in found:
        if other.classes != first.classes or other.keys not in (None, first.keys):
            raise UserError(
                f"{first.file} and {other.file} differ. Give both the same names in one order."
            )
    return first


def named_scheme(survey: Survey, names: MaskNames, no_data: set[int]) -> Scheme:
    """A `no_data` value is ignored, unless the file gives it the name of a class."""
    if names.are_colours:
        return _by_colours(survey, names)
    if names.keys:
        table = dict(zip(names.keys, names.classes, strict=True))
        return _by_table(survey, names.file, table, no_data)
    return _by_list(survey, names.file, names.classes, no_data)


def _places(folder: Path) -> list[Path]:
    """The root above a split's folder counts too."""
    folder = folder.absolute()
    root = folder.parents[folder.parent.name == "images"] if split_name(folder.name) else folder
    return [folder, folder / "masks", root]


def _read_list(file: Path) -> MaskNames:
    lines = read_lines(file).values()
    names = [class_name(line, file) for line in lines if line != IGNORED_LABEL]
    if not names:
        raise UserError(f"{file} is empty. Name each class on a line, or remove it.")
    return MaskNames(file, names)


def _read_table(file: Path) -> MaskNames:
    table: dict[int, str] = {}
    for line, row in read_rows(file, str.isdecimal).items():
        value, name = [*row, ""][:2]
        if value.isdecimal() and int(value) not in table:
            table[int(value)] = class_name(name, f"Line {line} of {file}")
        elif table:
            raise UserError(f"Line {line} of {file} is not a new pixel value and its class.")
    if not 2 <= len(set(table.values())) == len(table) <= IGNORED:
        raise UserError(f"{file} must give 2 to {IGNORED} pixel values a different name each.")
    values = sorted(table)
    return MaskNames(file, [table[value] for value in values], values)


def _read_colours(file: Path) -> MaskNames:
    """CVAT's lines of `name:red,green,blue:parts:actions`."""
    lines = {n: line for n, line in read_lines(file).items() if not line.startswith("#")}
    if not any(":" in line for line in lines.values()):
        return _read_list(file)
    colours: dict[str, int] = {}
    for number, line in lines.items():
        where = f"Line {number} of {file}"
        found = re.fullmatch(r"(.+?): *(\d{1,3}) *, *(\d{1,3}) *, *(\d{1,3}) *(:.*)?", line)
        if not found or class_name(found[1], where) in colours:
            raise UserError(f"{where} is not a new class and its colour, such as `cat:128,0,0::`.")
        colours[class_name(found[1], where)] = colour_value(*map(int, found.group(2, 3, 4)))
    if len(colours) > IGNORED:
        raise UserError(f"{file} has more than {IGNORED} classes.")
    return MaskNames(file, list(colours), list(colours.values()))


def _by_colours(survey: Survey, names: MaskNames) -> Scheme:
    """Masks of one channel may hold each class's place in the file instead of its colour."""
    file, keys = names.file, names.keys or []
    shown = {value: survey.colour_of(value) for value in survey.pixels}
    named: dict[int, str] = {}
    for colour, name in zip(keys, names.classes, strict=True):
        if named.setdefault(colour, name) != name and colour in shown.values():
            raise UserError(
                f"{file} gives {named[colour]} and {name} one colour. Export the masks again, "
                "with a colour for each."
            )
    if "background" not in names.classes:
        named.setdefault(0, "background")
    unnamed = [value for value, colour in shown.items() if colour not in (*named, VOC_VOID)]
    if not unnamed:
        meanings = {value: named.get(colour) for value, colour in shown.items()}
    elif all(value < len(keys) or value == IGNORED for value in shown):
        meanings = {value: dict(enumerate(names.classes)).get(value) for value in shown}
    else:
        raise UserError(
            f"{survey.first_in[unnamed[0]]} has the colour {value_name(shown[unnamed[0]])}, "
            f"which {file} does not name."
        )
    classes = list(dict.fromkeys([*names.classes, *filter(None, meanings.values())]))
    classes.sort(key=lambda name: _plain(name) != "background")
    numbers = {value: classes.index(name) if name else IGNORED for value, name in meanings.items()}
    used = sorted(meanings, key=numbers.__getitem__)
    note = _pairs(file, list(map(value_name, used)), [meanings[v] or "ignored" for v in used])
    return Scheme(classes, numbers, note, survey.by_colour)


def _by_table(survey: Survey, file: Path, table: dict[int, str], no_data: set[int]) -> Scheme:
    if len(table) == 2 and not no_data and survey.has_two_sides():
        return _by_list(survey, file, list(table.values()), no_data)
    no_data = {value for value in no_data if _plain(table.get(value, "void")) in NO_CLASS}
    kept = {value: name for value, name in table.items() if value not in no_data}
    numbers = {IGNORED: IGNORED} | {value: number for number, value in enumerate(kept)}
    if unknown := sorted(survey.pixels.keys() - numbers.keys() - no_data):
        raise UserError(f"{survey.first_in[unknown[0]]} has a value that {file} does not name.")
    numbers = {value: numbers[value] for value in survey.pixels if value not in no_data}
    ignored = " 255 is ignored." * (IGNORED in numbers.keys() - table.keys())
    note = _pairs(file, list(kept), list(kept.values())) + ignored
    # The others keep their place in the file, though a name is no class.
    places = [place for place, value in enumerate(table) if value in kept]
    codes = places if len(kept) < len(table) else None
    return Scheme([*kept.values()], numbers, note, survey.by_colour, codes=codes).ignoring(no_data)


def _by_list(survey: Survey, file: Path, names: list[str], no_data: set[int]) -> Scheme:
    """It names the values from the lowest up."""
    if len(set(names)) < len(names):
        raise UserError(f"{file} has a name twice. Name each class on one line.")
    scheme = survey.without(no_data).scheme(lacks_zero=0 in no_data)
    if scheme.by_rank:
        if len(names) == len(scheme.classes):
            note = f"{scheme.note} {_pairs(file, scheme.classes, names)}"
            return scheme._replace(classes=names, note=note).ignoring(no_data)
        # Of colours, any one might be the absent one. So a spare name can only be for no data.
        named: Sequence[int] = sorted(survey.pixels.keys() - {NO_DATA}) if no_data else []
    else:
        named = _named_numbers(sorted(survey.pixels.keys() - no_data - {IGNORED}), names)
    if len(named) != len(names):
        raise UserError(
            f"{file} has {len(names)} different names, and the masks have "
            f"{len(scheme.classes)} classes: {first_few(scheme.classes)}. Name each on a line."
        )
    return _by_table(survey, file, dict(zip(named, names, strict=True)), no_data)


def _named_numbers(values: list[int], names: list[str]) -> Sequence[int]:
    """The numbers that a list is for, given those that occur. Its last names may be unused."""
    has_name_for_zero = values[0] == 0 or _plain(names[0]) in BACKGROUNDS
    if has_name_for_zero and values[-1] < len(names):
        return range(len(names))
    if values[0] and values[-1] <= len(names):
        return range(1, len(names) + 1)
    if values[0] and has_name_for_zero and len(names) == len(values) + 1:
        return [0, *values]
    return values


def _plain(name: str) -> str:
    return name.lower().replace("_", " ").replace("-", " ").strip()


def _pairs(file: Path, values: Sequence, names: list[str]) -> str:
    pairs = [f"{value} is {name}" for value, name in zip(values, names, strict=True)]
    return f"By {file.name}, {first_few(pairs)}."
