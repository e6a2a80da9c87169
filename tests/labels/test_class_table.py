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
from tests.labels.reading import (
    read_as_finetune,
)

TABLES = [
    'path,label\nsub/a.png,cat\n"b, c.png",chien é\n',
    "\ufeffLabel;File\r\ncat;sub\\a.png\r\n;\r\nchien é ;b, c.png\r\n",
    "sep=;\nMy photos;;\nid;image;class;note\n1;sub/a.png;cat;x\n2;b, c.png;chien e\u0301;\n",
    'path,category,label\nsub/a.png,pet,cat\n"b, c.png",pet,chien\u00a0é\n',
    "sub/a.png\tcat\nb, c.png\tchien é\nsub/a.png\tcat",
]
NAMES = ("rust", "no rust", "light rust", "dent", "a, b", 'x[1]"')
FLAGGED = [("0", "1"), ("1", "1"), ("1", "0"), ("0", "0")]


def table(folder, heading, rows):
    """Writes a table, of which each row is one cell or a tuple of them."""
    with (folder / "t.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", *heading.split(",")])
        for index, row in enumerate(rows):
            cells = [row] if isinstance(row, str) else row
            writer.writerow([f"{index}.png", *cells])
    return folder / "t.csv"


def labels_in(file, known=()):
    names_of = read_multi_label_table(file, known=known)
    return ["+".join(sorted(names)) for names in names_of.values()]


@pytest.mark.parametrize("text", TABLES)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, text):
    expected = {tmp_path / "sub/a.png": "cat", tmp_path / "b, c.png": "chien é"}
    assert read_class_table(write(tmp_path / "t.csv", text)) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a.png,cat\nb.png,\n", "Line 2 of .*t.csv"),
        ("a.png,cat\nb.png,dog\na.png,dog", "Line 3 .* after 'cat'"),
        ("a.png,cat\nb.png,Cat\n", "both 'Cat' and 'cat'"),
        ("a.png,1\nb.png,1.0\n", "both '1' and '1.0'"),
        ("a.png,cat\nb.png,cat.\n", "both 'cat' and 'cat.'"),
        ("a.png,cat\nb.png,#N/A\n", "Line 2 .* '#N/A'"),
        ('a.png,cat\nb.png,"dog\nc.png,dog\n', "row of b.png .* quotation mark"),
        ("path,label\na,cat\nb.png,cat\nc.png,dog\n", "Line 2"),
        ("file,x,y\na.png,1,2\n", "Head it `label`"),
        ("path,label\na.png,1\nb.png,0,5\n", "Line 3"),
        ("path,label\na.png,cat\nb,dog\n", "Line 3"),
        ("a.png,cat\nb.png,dog\n", r"no photo .*a\.png"),
    ],
)
def test_an_unclear_table_is_refused(tmp_path, text, cause):
    with pytest.raises(UserError, match=cause):
        read_classes(write(tmp_path / "t.csv", text))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        *(
            (f'path,label\na.png,cat\nb.png,dog\nc.png,"{cell}"', "Line 4 .* labels: cat, dog")
            for cell in ("cat;dog", "cat, dog", "cat|dog", "cat dog", "['cat', 'dog']")
        ),
        ("file,cat,dog\na.png,1,0\nb.png,1,1", "Line 3 .* labels: cat, dog"),
        ("file,cat,dog\na.png,1,0\nb.png,0,0", "Line 3 .* no label"),
        ("path,label\na,bird\nb.png,cat\nc.png,dog", "Line 2"),
        ("file,kind\n,bird\na,fish\nb.png,cat\nc.png,dog", "Line 2"),
        ("a.pgn,bird\nx.txt,fish\nb.png,cat\nc.png,dog", "Line 1"),
        ("a.png,cat\nb.png,dog\n./sub/../a.png,dog", "Line 3 .* after 'cat'"),
        ("path,label,split\na.png,cat,train\nb.png,dog,3", "Line 3 .* '3' under `split`"),
    ],
)
def test_a_table_that_would_be_misread_is_refused(tmp_path, text, cause):
    with pytest.raises(UserError, match=cause):
        read_class_table(write(tmp_path / "t.csv", text))


@pytest.mark.parametrize(("file", "photos"), [("train.txt", ""), ("meta/train.txt", "train")])
def test_a_list_of_path_and_label_is_read(tmp_path, file, photos):
    paths = [photo(tmp_path / photos / f"n, {number}/a b.png") for number in range(12)]
    lines = [f"n, {number}/a b.png  {number}" for number in range(12)]
    classes, samples = read_classes(write(tmp_path / file, "\r\n".join(["# mine", *lines])))
    assert classes == [str(number) for number in range(12)]
    label_of = {Path(sample["img_path"]): sample["gt_label"] for sample in samples}
    assert label_of == {path: number for number, path in enumerate(paths)}
    with pytest.raises(UserError, match="Line 1 "):
        read_classes(write(tmp_path / file, "\n".join(["n/a.pgn 0", *lines])))


def test_a_line_break_in_a_files_name_is_kept(tmp_path):
    file = write(tmp_path / "t.csv", 'path,label\r\n"a\nb.png",cat\r\n"c\rd.png",dog\r\n')
    assert [path.name for path in read_class_table(file)] == ["a\nb.png", "c\rd.png"]


def test_a_spreadsheet_is_called_one(tmp_path):
    (tmp_path / "labels.xlsx").write_bytes(b"PK\3\4\xff")
    with pytest.raises(UserError, match=r"labels\.xlsx is a spreadsheet\. Save it as .CSV"):
        read_as_finetune("classify", tmp_path / "labels.xlsx")


def test_a_name_may_hold_a_comma_or_a_space(tmp_path):
    text = 'a.png,"tench, Tinca tinca"\nb.png,hot dog\nc.png,dog\n./c.png,dog'
    table = read_class_table(write(tmp_path / "t.csv", text))
    assert list(table.values()) == ["tench, Tinca tinca", "hot dog", "dog"]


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
    assert any(repr(cell) in str(error.value) for cell in cells)


@settings(max_examples=40)
@given(st.lists(st.sets(st.sampled_from(NAMES)), min_size=1, max_size=5))
def test_names_that_each_end_in_a_semicolon_are_read_as_written(tmp_path_factory, rows):
    cells = ["".join(f"{name};" for name in names) for names in rows]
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
    title = f"`{name}`" if name else "number 3"
    with pytest.raises(UserError, match=f"column {title} .*`label2`"):
        labels_in(table(tmp_path, f"label,{name}", rows))
    said = []
    read_multi_label_table(table(tmp_path, "label,note", rows), say=said.append)
    assert said == ["In t.csv, the labels are under `label`, and not `note`."]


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


def test_a_class_may_be_called_target_and_a_column_set(tmp_path):
    text = "filename,bullet,target\na.png,1,0\nb.png,0,1"
    assert list(read_class_table(write(tmp_path / "t.csv", text)).values()) == ["bullet", "target"]
    text = "path,label,set\na.png,cat,A\nb.png,dog,B"
    assert list(read_class_table(write(tmp_path / "t.csv", text)).values()) == ["cat", "dog"]
    with pytest.raises(UserError, match="Line 2"):
        read_class_table(write(tmp_path / "t.csv", "path,label\na.png,cat,dog\nb.png,cat,bird"))


def test_a_row_for_each_label_leaves_other_columns_aside(tmp_path):
    file = tmp_path / "labels.csv"
    file.write_text("path,label,camera\na.jpg,rust,top\na.jpg,dent,top\nb.jpg,rust,side\n")
    assert read_multi_label_table(file) == {
        tmp_path / "a.jpg": {"rust", "dent"},
        tmp_path / "b.jpg": {"rust"},
    }
