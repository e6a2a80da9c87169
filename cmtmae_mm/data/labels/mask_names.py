"""The names of the classes in masks: a list of them, or a table of value and name."""

import re
from collections.abc import Sequence
from pathlib import Path

from cmtmae_mm.data.labels.mask_values import TWO_CLASSES, Scheme, Survey
from cmtmae_mm.data.labels.names import class_name, split_name
from cmtmae_mm.data.labels.samples import IGNORED, Known
from cmtmae_mm.data.tables import read_rows
from cmtmae_mm.data.text import read_lines
from cmtmae_mm.errors import UserError, some

LIST_FILE, TABLE_FILE = "classes.txt", "_classes.csv"  # the second is Roboflow's
BACKGROUNDS = ("background", "bg", "unlabeled", "unlabelled", "void", "none", "other")
MOST_NAMED = 12


def named_scheme(survey: Survey, folders: Sequence[Path]) -> Scheme:
    tables, lists = _name_files(folders)
    if tables:
        return _by_table(survey, *next(iter(tables.items())))
    return _by_list(survey, *next(iter(lists.items()))) if lists else survey.scheme()


def scheme_for(model: Known, survey: Survey, folders: Sequence[Path]) -> Scheme:
    """Masks with the values and names that a model was trained on mean what they meant then."""
    tables, lists = _name_files(folders)
    if (
        (saved := model.mask_values)
        and not tables
        and all(own == model.classes for own in lists.values())
    ):
        numbers = dict(zip(saved["values"], saved["numbers"], strict=True))
        if saved["by_colour"] == survey.by_colour and survey.pixels.keys() <= numbers.keys():
            return Scheme(
                model.classes,
                numbers,
                "The masks' values mean what they did in training.",
                survey.by_colour,
            )
    return _renumbered(named_scheme(survey, folders), model.classes, folders[0])


def _name_files(
    folders: Sequence[Path],
) -> tuple[dict[Path, dict[int, str]], dict[Path, list[str]]]:
    files = [
        file for folder in folders for place in _places(folder) for file in sorted(place.glob("*"))
    ]
    tables = {file: _read_table(file) for file in files if file.name.lower() == TABLE_FILE}
    lists = {
        file: [class_name(line, file) for line in read_lines(file).values()]
        for file in files
        if file.name.lower() == LIST_FILE
    }
    _check_agree(tables)
    _check_agree({file: list(table.values()) for file, table in tables.items()} | lists)
    return tables, lists


def _places(folder: Path) -> list[Path]:
    """The root above a split's folder counts too."""
    folder = folder.absolute()
    root = folder.parents[folder.parent.name == "images"] if split_name(folder.name) else folder
    return [folder, folder / "masks", root]


def _read_table(file: Path) -> dict[int, str]:
    table: dict[int, str] = {}
    for line, (value, name, *_) in {
        n: [*row, ""] for n, row in read_rows(file, str.isdecimal).items()
    }.items():
        if value.isdecimal() and int(value) not in table:
            table[int(value)] = class_name(name, f"Line {line} of {file}")
        elif table:
            raise UserError(f"Line {line} of {file} is not a new pixel value and its class.")
    if not 2 <= len(set(table.values())) == len(table) <= IGNORED:
        raise UserError(f"{file} must give 2 to {IGNORED} pixel values a different name each.")
    return dict(sorted(table.items()))


def _check_agree(contents: dict) -> None:
    files = list(contents)
    if rival := next((file for file in files if contents[file] != contents[files[0]]), None):
        raise UserError(f"{files[0]} and {rival} differ. Give both the same names in one order.")


def _by_table(survey: Survey, file: Path, table: dict[int, str]) -> Scheme:
    if len(table) == 2 and survey.is_black_and_white():
        return _by_list(survey, file, list(table.values()))
    numbers = {IGNORED: IGNORED} | {value: number for number, value in enumerate(table)}
    if unknown := sorted(survey.pixels.keys() - numbers.keys()):
        raise UserError(f"{survey.first_in[unknown[0]]} has a value that {file} does not name.")
    numbers = {value: numbers[value] for value in survey.pixels}
    ignored = " 255 is ignored." * (IGNORED in survey.pixels.keys() - table.keys())
    note = _pairs(file, list(table), list(table.values())) + ignored
    return Scheme(list(table.values()), numbers, note, survey.by_colour)


def _by_list(survey: Survey, file: Path, names: list[str]) -> Scheme:
    """It names the values from the lowest up."""
    scheme, values = survey.scheme(), sorted(survey.pixels.keys() - {IGNORED})
    if not scheme.by_rank and values[0] and len(set(names)) == len(names) >= len(values):
        is_background = names[0].strip("_").lower() in BACKGROUNDS
        if values[-1] >= len(names) or not is_background:  # no name is for the absent 0
            counted = range(1, len(names) + 1) if values[-1] <= len(names) else values
            if len(counted) == len(names):
                return _by_table(survey, file, dict(zip(counted, names, strict=True)))
    # Class numbers may leave the last names unused. Of colours, any one might be the absent one.
    spare = scheme.by_rank and len(names) > len(scheme.classes)
    if spare or len(set(names)) < max(len(names), len(scheme.classes)):
        raise UserError(
            f"{file} has {len(set(names))} different names, and the masks have "
            f"{len(scheme.classes)} classes: {_first(scheme.classes)}. Name each on a line."
        )
    named = scheme.classes if scheme.by_rank else range(len(names))
    return scheme._replace(classes=names, note=f"{scheme.note} {_pairs(file, named, names)}")


def _pairs(file: Path, values: Sequence, names: list[str]) -> str:
    pairs = [f"{value} is {name}" for value, name in zip(values, names, strict=True)]
    return f"By {file.name}, {_first(pairs)}."


def _first(names: list[str]) -> str:
    return ", ".join(names[:MOST_NAMED]) + ", ..." * (len(names) > MOST_NAMED)


def _renumbered(scheme: Scheme, classes: list[str], folder: Path) -> Scheme:
    """Under a model's class numbers: by name, or in their order if the masks have no names."""
    used = {scheme.classes[number] for number in scheme.numbers.values() if number != IGNORED}
    names, note = scheme.classes, scheme.note
    if not used <= set(classes):
        is_unnamed = names == TWO_CLASSES or all(re.fullmatch(r"\d+|#\w{6}", n) for n in names)
        fits = len(names) == len(classes) if scheme.by_rank else len(names) <= len(classes)
        if not (is_unnamed and fits):
            raise UserError(
                f"{folder} has the class {some(used - set(classes))}, which the model lacks.\n"
                f"Its classes are {_first(classes)}. Name the masks' values in a {LIST_FILE}."
            )
        names = classes[: len(names)]
        pairs = [f"{old} is {new}" for old, new in zip(scheme.classes, names, strict=True)]
        note += f" They have no names, so {_first(pairs)}."
    numbers = {v: n if n == IGNORED else classes.index(names[n]) for v, n in scheme.numbers.items()}
    return scheme._replace(classes=classes, numbers=numbers, note=note)
