"""A table's meaning is decided from all of it, is said, and is refused where it stays open."""

import csv
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cmtmae_mm import UserError
from cmtmae_mm.labels.class_table import read_class_table, read_multi_label_table
from cmtmae_mm.labels.classes import read_classes
from tests.finetuning.labelled import write
from tests.labels.exports import photo
from tests.labels.test_annotation_tools import labels_of


def table(folder, heading, rows):
    """A row is one cell, or a tuple of them."""
    with (folder / "t.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", *heading.split(",")])
        for index, row in enumerate(rows):
            writer.writerow([f"{index}.png", *([row] if isinstance(row, str) else row)])
    return folder / "t.csv"


def labels_in(file, known=()):
    return ["+".join(sorted(own)) for own in read_multi_label_table(file, known=known).values()]


@pytest.mark.parametrize(
    "cells",
    [
        {"defect": "defect", "no defect": "no defect"},
        {"a": "a", "b": "b", "a b": "a+b", "Not a": "Not a", "": ""},
        {
            "red car": "red car",
            "blue car": "blue car",
            "red bus": "red bus",
            "blue bus": "blue bus",
        },
        {"wood": "wood", "haze wood": "haze+wood", "bare_soil wood": "bare_soil+wood"},
        {"a": "a", "b": "b", "a c": "a+c", "b c": "b+c", "a b c": "a+b+c"},
        {"16 0": "0+16", "7 1 2": "1+2+7"},
        {"rust;dent": "dent+rust", "rust,paint": "paint+rust", "paint": "paint"},
        {"a|b": "a+b", "a, b;c": "a+b+c", "tench, Tinca": "tench, Tinca"},
        {"sea;lion": "lion+sea", "sea lion;": "sea lion", "hot sea": "hot sea"},
        {"['a b', 'c']": "a b+c", '["c"]': "c", "[]": "", "[x[1], c]": "c+x[1]"},
        {'5"': '5"', "x[1];6'": "6'+x[1]", "[a];[b]": "[a]+[b]"},
    ],
)
def test_cells_are_parted_by_the_evidence_of_all(tmp_path, cells):
    assert labels_in(table(tmp_path, "label", cells)) == list(cells.values())


@pytest.mark.parametrize(
    "cells",
    [
        ["dog", "hot dog"],
        ["cloudy", "clear primary", "haze primary water"],
        ["defect", "major defect", "minor defect"],
        ["a", "b", "a b", "water damage"],
        ["a;b", "a b"],
        ["a,b", "a b"],
        ["a", "b", "a/b"],
        ["a;b", "a,c"],
        ["a;b", "c,d"],
        ["a b", "a c", "b c", "a b c"],
    ],
)
def test_a_cell_that_stays_open_is_named(tmp_path, cells):
    with pytest.raises(UserError, match="may be one label or several") as error:
        labels_in(table(tmp_path, "label", cells))
    assert any(repr(cell) in str(error.value) for cell in cells[1:] + cells[:1])


NAMES = ("rust", "no rust", "light rust", "dent", "a, b", 'x[1]"')


@settings(max_examples=40)
@given(st.lists(st.sets(st.sampled_from(NAMES)), min_size=1, max_size=5))
def test_names_that_each_end_in_a_semicolon_are_read_as_written(tmp_path_factory, rows):
    cells = ["".join(f"{name};" for name in own) for own in rows]
    file = table(tmp_path_factory.mktemp("table"), "label", cells)
    assert list(read_multi_label_table(file).values()) == rows


def test_a_models_classes_decide_a_cell(tmp_path):
    file = table(tmp_path, "label", ["hot dog", "no defect", "tench, Tinca"])
    known = ["hot dog", "dog", "no defect", "tench, Tinca"]
    assert labels_in(file, known) == ["hot dog", "no defect", "tench, Tinca"]
    file = table(tmp_path, "label", ["no defect"])
    assert labels_in(file, ["defect", "no"]) == ["defect+no"]


@pytest.mark.parametrize(
    "heading", ["label,label2", "Label 1,Label 2", "label,label", "class_1,class_2", "tags,tag2"]
)
def test_a_series_of_columns_is_read_whole(tmp_path, heading):
    file = table(tmp_path, heading, [("rust", "dent"), ("paint", ""), ("", "dent")])
    assert labels_in(file) == ["dent+rust", "paint", "dent"]
    with pytest.raises(UserError, match=r"Line 2 .* several labels: rust, dent"):
        read_class_table(file)


@pytest.mark.parametrize(
    ("name", "second"), [("also", "dent"), ("other_label", "dent"), ("extra", "rust"), ("", "dent")]
)
def test_a_column_that_may_hold_more_labels_is_named(tmp_path, name, second):
    rows = [("rust", ""), ("paint", second), ("rust", second)]
    with pytest.raises(UserError, match=f"column {f'`{name}`' if name else 'number 3'} .*`label2`"):
        labels_in(table(tmp_path, f"label,{name}", rows))
    said = []
    read_multi_label_table(table(tmp_path, "label,note", rows), say=said.append)
    assert said == ["In t.csv, the labels are under `label`, and not `note`."]


FLAGGED = [("0", "1"), ("1", "1"), ("1", "0"), ("0", "0")]


def test_a_column_of_0_and_1_may_be_the_labels_or_a_class(tmp_path):
    file = table(tmp_path, "class,checked", FLAGGED)
    assert list(read_class_table(file).values()) == labels_in(file) == ["0", "1", "1", "0"]
    assert labels_in(file, ["checked", "class"]) == ["checked", "checked+class", "class", ""]
    assert labels_in(table(tmp_path, "class1,dent", FLAGGED))[1] == "class1+dent"
    for heading in ("target,blurred", "cracked,verified"):
        with pytest.raises(UserError, match="Which column"):
            labels_in(table(tmp_path, heading, FLAGGED))
    with pytest.raises(UserError, match="Give each class a column"):
        labels_in(table(tmp_path, "label", ["0 1 0", "1 1 0"]))


@pytest.mark.parametrize(("file", "photos"), [("train.txt", ""), ("meta/train.txt", "train")])
def test_a_list_of_path_and_label_is_read(tmp_path, file, photos):
    paths = [photo(tmp_path / photos / f"n, {number}/a b.png") for number in range(12)]
    lines = [f"n, {number}/a b.png  {number}" for number in range(12)]
    classes, samples = read_classes(write(tmp_path / file, "\r\n".join(["# mine", *lines])))
    assert classes == [str(number) for number in range(12)]
    assert {Path(s["img_path"]): s["gt_label"] for s in samples} == dict(
        zip(paths, range(12), strict=True)
    )
    with pytest.raises(UserError, match="Line 1 "):
        read_classes(write(tmp_path / file, "\n".join(["n/a.pgn 0", *lines])))


def test_numbered_class_folders_keep_their_numbers_and_a_models_order(tmp_path):
    for number in range(12):
        photo(tmp_path / f"set/{number}/{number}.png")
    as_text = sorted(map(str, range(12)))
    labels = labels_of("classify", tmp_path / "set")
    assert all(Path(each["img_path"]).stem == str(each["gt_label"]) for each in labels.train)
    samples = read_classes(tmp_path / "set", as_text).samples
    assert all(Path(each["img_path"]).stem == as_text[each["gt_label"]] for each in samples)


def test_a_line_break_in_a_files_name_is_kept(tmp_path):
    file = write(tmp_path / "t.csv", 'path,label\r\n"a\nb.png",cat\r\n"c\rd.png",dog\r\n')
    assert [path.name for path in read_class_table(file)] == ["a\nb.png", "c\rd.png"]


def test_a_spreadsheet_is_called_one(tmp_path):
    (tmp_path / "labels.xlsx").write_bytes(b"PK\3\4\xff")
    with pytest.raises(UserError, match=r"labels\.xlsx is a spreadsheet\. Save it as .CSV"):
        labels_of("classify", tmp_path / "labels.xlsx")


def test_a_row_for_each_label_leaves_other_columns_aside(tmp_path):
    table = tmp_path / "labels.csv"
    table.write_text("path,label,camera\na.jpg,rust,top\na.jpg,dent,top\nb.jpg,rust,side\n")
    assert read_multi_label_table(table) == {
        tmp_path / "a.jpg": {"rust", "dent"},
        tmp_path / "b.jpg": {"rust"},
    }
