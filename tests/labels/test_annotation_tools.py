"""What annotation tools export is read rightly, or refused."""

import base64
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFilter

from cmtmae_mm import UserError
from cmtmae_mm.finetuning.labelled import read_labelled
from cmtmae_mm.finetuning.request import FinetuneRequest
from cmtmae_mm.labels.boxes import read_boxes
from cmtmae_mm.labels.class_table import read_class_table
from cmtmae_mm.labels.classes import read_classes
from cmtmae_mm.labels.masks import read_masks
from cmtmae_mm.labels.samples import Known
from cmtmae_mm.labels.split import hold_out
from cmtmae_mm.runtime.files import encoded
from tests.finetuning import labelled
from tests.finetuning.labelled import write
from tests.labels import exports
from tests.labels.exports import FORMS, photo
from tests.labels.test_labels import blob, read

NAMES = ("cat", "chien é", "no", "10", "2")
SMALL = {
    "train": {"a": [("cat", [4, 6, 30, 20])], "b": [("chien é", [10, 8, 50, 60])]},
    "valid": {"c": [("chien é", [1, 2, 9, 8]), ("cat", [40, 30, 70, 50])]},
}


def labels_of(task, source, val=None):
    request = FinetuneRequest(task=task, encoder="", train=str(source), val=val and str(val))
    return read_labelled(request, Path(source).parent / ".converted")


def read_back(task, source):
    """In the writers' form. A mask is an array of names."""
    labels = labels_of(task, source)

    def content(sample):
        if task == "classify":
            return labels.classes[sample["gt_label"]]
        if task == "segment":
            return np.array(labels.classes)[np.array(Image.open(sample["seg_map_path"]))].tolist()
        return [(labels.classes[each["bbox_label"]], each["bbox"]) for each in sample["instances"]]

    sets = {"train": labels.train, "valid": labels.val}
    return {k: {Path(s["img_path"]).stem: content(s) for s in own} for k, own in sets.items()}


def expected(task, form, splits):
    def content(objects):
        if task != "segment":
            return objects if task == "detect" else objects[0][0]
        mask, edge = np.full((64, 80), "background", object), form is exports.labelme
        for name, (left, top, right, bottom) in objects:
            mask[top : bottom + edge, left : right + edge] = name
        return mask.tolist()

    return {k: {stem: content(own) for stem, own in photos.items()} for k, photos in splits.items()}


@st.composite
def data_sets(draw):
    sides = st.tuples(*(st.integers(0, 30),) * 2, *(st.integers(3, 33),) * 2)
    boxes = sides.map(lambda s: [s[0], s[1], s[0] + s[2], s[1] + s[3]])
    names = draw(st.lists(st.sampled_from(NAMES), min_size=2, max_size=3, unique=True))
    others = st.lists(st.tuples(st.sampled_from(names), boxes), max_size=2)
    return {
        split: {
            f"{split[0]} {n}.x": [(name, draw(boxes)), *draw(others)] for n, name in enumerate(own)
        }
        for split, own in (("train", names), ("valid", names[1:]))
    }


@pytest.mark.parametrize(("task", "form"), [(task, f) for task in FORMS for f in FORMS[task]])
@settings(max_examples=6)
@given(data_sets())
def test_every_form_reads_back_the_same(tmp_path_factory, task, form, splits):
    pytest.importorskip("pycocotools")
    source = form(tmp_path_factory.mktemp("set") / "root", splits)
    assert read_back(task, source) == expected(task, form, splits)


@pytest.mark.parametrize(("task", "form"), [(task, f) for task in FORMS for f in FORMS[task]])
def test_every_form_reads_the_same_as_windows_saves_it(tmp_path, task, form):
    pytest.importorskip("pycocotools")
    source = form(tmp_path / "root", SMALL)
    for file in (path for path in tmp_path.rglob("*.*") if path.suffix != ".png"):
        text = file.read_text().replace("\n", "\r\n") + "\r\n"
        text = text.replace(", ", "\t") if file.suffix == ".csv" else text
        is_wide = file.suffix in (".json", ".yaml", ".xml")
        file.write_bytes(
            text.replace("utf-8", "utf-16").encode("utf-16" if is_wide else "utf-8-sig")
        )
    assert read_back(task, source) == expected(task, form, SMALL)


def test_val_wins_over_a_data_sets_own_and_a_test_split_stays_untouched(tmp_path):
    root = exports.class_folders(tmp_path / "root", SMALL | {"test": {"d": SMALL["train"]["a"]}})
    assert "The test split of root is not used." in labels_of("classify", root).notes
    labels = labels_of("classify", root, root / "test")
    assert [Path(each["img_path"]).stem for each in labels.train + labels.val] == ["a", "b", "d"]
    for name in ("train", "bus"):
        photo(tmp_path / "vehicles" / name / f"{name}.png")
    assert labels_of("classify", tmp_path / "vehicles").classes == ["bus", "train"]


@pytest.mark.parametrize(
    ("file", "text"),
    [("classes.txt", "cat\nchien é"), ("coco.yaml", "names: [person]"), ("labels/a.names", "x")],
)
def test_two_lists_of_names_that_differ_are_both_named(tmp_path, file, text):
    root = labelled.as_yolo(tmp_path, labelled.scenes(2))
    write(root / file, text)
    with pytest.raises(UserError, match="Class 0 is") as error:
        read_boxes(root)
    assert all(str(root / name) in str(error.value) for name in (file, "data.yaml"))


def test_a_yaml_that_is_given_wins_over_another(tmp_path):
    source = exports.roboflow_yolo(tmp_path / "root", SMALL)
    write(source.with_name("coco.yaml"), "names: [person, bicycle]")
    assert read_back("detect", source) == SMALL
    write(source.with_name("train") / "classes.txt", "cat\nchien é")
    for labels in (source, source.with_name("train")):
        with pytest.raises(UserError, match=r"classes\.txt .*data\.yaml"):
            labels_of("detect", labels)


def test_a_turned_box_is_enclosed_in_each_of_cvats_forms(tmp_path):
    scene = {"p": [("=red", [20, 25, 60, 35])]}
    content = json.loads((coco := labelled.as_coco(tmp_path / "coco", scene)).read_text())
    content["annotations"][0]["attributes"] = {"occluded": False, "rotation": 90.0}
    voc = labelled.as_voc(tmp_path / "voc", scene).parents[2] / "Annotations/p.xml"
    turn = "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>"
    write(voc, voc.read_text().replace("</object>", f"{turn}</object>"))
    box = '<box label="=red" xtl="20" ytl="25" xbr="60" ybr="35" rotation="90.00"/>'
    xml = exports.cvat_file(tmp_path / "xml", exports.cvat_image(tmp_path / "xml", "p", box))
    for source in (write(coco, json.dumps(content)), tmp_path / "voc", xml):
        assert read_boxes(source).samples[0]["instances"][0]["bbox"] == [35, 10, 45, 50]


def only_mask(source):
    pytest.importorskip("pycocotools")
    labels = labels_of("segment", source)
    return labels.classes, np.array(Image.open(labels.train[0]["seg_map_path"]))


def test_cvats_shapes(tmp_path, warnings):
    shapes = """
        <mask label="b" rle="1, 2, 1, 2" left="3" top="2" width="3" height="2" z_order="1"/>
        <polygon label="a" points="0,0;10,0;10,10;0,10" z_order="0"/>
        <box label="c" xtl="20" ytl="29" xbr="60" ybr="35" rotation="45"/>
        <ellipse label="d" cx="70" cy="15" rx="12" ry="4" rotation="90"/>
        <polyline label="a" points="0,0;9,9"/><tag label="a"/>"""
    file = exports.cvat_file(tmp_path / "set", exports.cvat_image(tmp_path / "set", "p", shapes))
    classes, mask = only_mask(file)
    assert classes == ["background", "a", "b", "c", "d"]
    assert np.argwhere(mask == 2).tolist() == [[2, 4], [2, 5], [3, 4], [3, 5]]
    assert ((mask == 1).sum(), mask[42, 50], mask[22, 50]) == (96, 3, 0)  # clockwise
    assert (mask == 4).sum() == pytest.approx(np.pi * 48, rel=0.05)
    boxes = [each["bbox"] for each in read_boxes(file).samples[0]["instances"]]
    assert (boxes[2], boxes[3]) == ([66, 3, 74, 27], [4, 2, 6, 4])
    assert "1 of kind `polyline`, 1 of kind `tag`" in warnings()
    with pytest.raises(UserError, match="tracks of a video"):
        read_boxes(exports.cvat_file(tmp_path, '<track id="0" label="a"/>'))


def test_labelmes_shapes(tmp_path, warnings):
    patch = base64.b64encode(encoded(Image.fromarray(np.eye(2, dtype=bool)), "PNG")).decode()
    shapes = [
        dict(label="a", points=[[0, 0], [9, 0], [0, 9]], group_id=1),
        dict(label="a", points=[[20, 0], [29, 0], [29, 9]], group_id=1, shape_type="polygon"),
        dict(label="b", points=[[60, 20], [66, 28]], shape_type="circle"),
        dict(label="c", points=[[40, 40], [41, 41]], shape_type="mask", mask=patch),
        dict(label="crack", points=[[0, 55], [79, 55]], shape_type="linestrip"),
        dict(label="__ignore__", points=[[0, 20], [4, 24]], shape_type="rectangle"),
    ]
    folder = exports.labelme_file(tmp_path / "set/p.json", shapes).parent
    photo(folder / "later.png")
    classes, mask = only_mask(folder)
    assert classes == ["background", "a", "b", "c", "crack"]
    assert [(mask == value).sum() for value in (1, 3, 4, 255)] == [110, 2, 800, 25]
    assert (mask == 2).sum() == pytest.approx(np.pi * 10.5**2, rel=0.05)
    classes, (sample,) = read_boxes(folder)
    boxes = [each["bbox"] for each in sample["instances"]]
    assert (classes, boxes) == (
        ["a", "b", "c"],
        [[0, 0, 29, 9], [50, 10, 70, 30], [40, 40, 42, 42]],
    )
    assert "2 lines, points and ignored regions" in warnings()
    assert "later.png" in warnings()
    shutil.copy(folder / "p.json", folder / "later.json")
    with pytest.raises(UserError, match=r"later\.json lies beside later\.png, but names p\.png"):
        read_boxes(folder)


@pytest.mark.parametrize("points", [1, 2, 4, 17])
@pytest.mark.parametrize("flag", ["", " 2", " 1"])
def test_keypoints_are_not_taken_for_outlines(tmp_path, points, flag):
    random = np.random.default_rng(0)
    for index in range(4):
        centre, size = random.uniform(0.4, 0.7, 2), random.uniform(0.1, 0.3, 2)
        places = centre + size * random.uniform(-0.5, 0.5, (points, 2))
        row = " ".join(map(str, [0, *centre, *size, *(f"{x} {y}{flag}" for x, y in places)]))
        write(photo(tmp_path / f"{index}.png").with_suffix(".txt"), row)
    with pytest.raises(UserError, match="keypoints"):
        read_boxes(tmp_path)


@pytest.mark.parametrize("corners", [3, 4, 5, 8])
def test_outlines_of_one_length_are_not_taken_for_keypoints(tmp_path, corners):
    random = np.random.default_rng(0)
    for index in range(6):
        angles = random.uniform(0, 7) + np.arange(corners) * 2 * np.pi / corners
        points = random.uniform(0.3, 0.7, 2) + 0.1 * np.stack([np.cos(angles), np.sin(angles)], 1)
        row = " ".join(map(str, [0, *points.ravel()]))
        write(photo(tmp_path / f"{index}.png").with_suffix(".txt"), row)
    assert len(read_boxes(tmp_path).samples[0]["instances"][0]["mask"][0]) == 2 * corners


def test_two_photos_cannot_share_a_label_file(tmp_path):
    yolo = labelled.as_yolo(tmp_path / "yolo", labelled.scenes(2))
    voc = labelled.as_voc(tmp_path / "voc", labelled.scenes(2))
    for source, folder in ((yolo, yolo / "images"), (voc, tmp_path / "voc/JPEGImages")):
        photo(folder / "p00.jpg")
        with pytest.raises(UserError, match=r"p00\.jpg and .*p00\.png would share"):
            read_boxes(source)
    assert len(read_boxes(yolo, left_out=lambda path: path.suffix == ".jpg").samples) == 3


def cracked(width, *greys):
    pen = ImageDraw.Draw(mask := Image.fromarray(blob(0, 255)))
    for index, grey in enumerate(greys):
        pen.line([30 + 10 * index, 2, 50 + 10 * index, 45], grey, width)
    return mask


@pytest.mark.parametrize("width", [1, 2, 4])
@pytest.mark.parametrize("greys", [[128], [40], [85, 170]])
def test_a_thin_class_is_no_soft_edge(tmp_path, width, greys):
    scheme, (mask,) = read(tmp_path, stored := cracked(width, *greys))
    assert np.array_equal(np.array([0, *greys, 255])[mask], stored)
    assert len(scheme.classes) == 2 + len(greys)


@pytest.mark.parametrize("width", [1, 2, 4, 12])
def test_three_levels_in_a_jpeg_are_refused(tmp_path, width):
    with pytest.raises(UserError, match="save them as PNG"):
        read(tmp_path, cracked(width, 128), suffix="jpg")


def test_a_smoothed_thin_class_is_refused(tmp_path):
    with pytest.raises(UserError, match="without smoothing"):
        read(tmp_path, cracked(4, 128).filter(ImageFilter.GaussianBlur(0.6)))


@pytest.mark.parametrize(
    ("names", "stored", "numbers"),
    [
        ("a b c", (1, 2, 3), (0, 1, 2)),
        ("a b c", (1, 2), (0, 1)),
        ("a b c", (1, 3, 255), (0, 2, 255)),
        ("a b c", (7, 8, 11), (0, 1, 2)),
        ("background b c", (1, 2), (1, 2)),
        ("background b c", (1, 2, 3), (0, 1, 2)),
    ],
)
def test_names_count_from_the_lowest_value(tmp_path, names, stored, numbers):
    write(tmp_path / "classes.txt", names.replace(" ", "\n"))
    scheme, (mask,) = read(tmp_path, blob(*stored))
    assert (scheme.classes, mask.tolist()) == (names.split(), blob(*numbers).tolist())
    assert f"{stored[1]} is {names.split()[numbers[1]]}" in scheme.note


def test_a_table_of_values_must_name_them_all_and_agree_with_a_list(tmp_path):
    write(tmp_path / "_classes.csv", "Pixel Value, Class\n0, wall\n7, rust\n3, crack")
    scheme, (mask,) = read(tmp_path, blob(0, 7))
    assert (scheme.classes, mask.max()) == (["wall", "crack", "rust"], 2)
    with pytest.raises(UserError, match=r"0\.png has a value that .*_classes\.csv does not name"):
        read(tmp_path, blob(0, 5))
    write(tmp_path / "classes.txt", "wall\nrust\ncrack")
    with pytest.raises(UserError, match=r"_classes\.csv and .*classes\.txt differ"):
        read(tmp_path, blob(0, 7))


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


def test_a_name_may_hold_a_comma_or_a_space(tmp_path):
    text = 'a.png,"tench, Tinca tinca"\nb.png,hot dog\nc.png,dog\n./c.png,dog'
    table = read_class_table(write(tmp_path / "t.csv", text))
    assert list(table.values()) == ["tench, Tinca tinca", "hot dog", "dog"]


def test_folders_that_look_alike_and_a_photo_in_two_are_named(tmp_path, warnings):
    for name in ("cat/a", "Cat/a", "cat/b", "Cat/c"):
        photo(tmp_path / f"set/{name}.png")
    labels = labels_of("classify", tmp_path / "set")
    assert "both 'Cat' and 'cat'" in warnings()
    assert f"{tmp_path}/set/Cat/a.png and {tmp_path}/set/cat/a.png" in warnings()
    assert labels.notes == ["2 files are copies or twins of 1 photos."]


@given(st.lists(st.tuples(st.integers(0, 11), st.integers(0, 30)), min_size=8), st.integers(0, 9))
def test_twins_and_copies_stay_on_one_side(files, seed):
    samples = [
        {"img_path": f"/{source}_jpg.rf.{index:032x}.jpg", "digest": f"d{content}"}
        for index, (source, content) in enumerate(files)
    ]
    train, val = ([files[samples.index(each)] for each in own] for own in hold_out(samples, seed))
    assert sorted(train + val) == sorted(files)
    assert not any(a[0] == b[0] or a[1] == b[1] for a in train for b in val)


def test_copies_and_twins_of_val_are_not_trained_on(tmp_path, warnings):
    for name in ("cat/a", "cat/b", "dog/c", f"dog/d_jpg.rf.{1:032}", f"cat/d_jpg.rf.{3:032}"):
        photo(tmp_path / f"learn/{name}.png")
    photo(tmp_path / f"score/dog/d_jpg.rf.{2:032}.png")
    shutil.copy(tmp_path / "learn/cat/a.png", tmp_path / "score/dog/other.png")
    labels = labels_of("classify", tmp_path / "learn", tmp_path / "score")
    assert [Path(each["img_path"]).name[0] for each in labels.train] == ["b", "d", "c"]
    assert "Left out 2 training photos" in warnings()
    assert len(read_classes(tmp_path / "learn").samples) == 5


def test_a_class_may_be_called_target_and_a_column_set(tmp_path):
    text = "filename,bullet,target\na.png,1,0\nb.png,0,1"
    assert list(read_class_table(write(tmp_path / "t.csv", text)).values()) == ["bullet", "target"]
    text = "path,label,set\na.png,cat,A\nb.png,dog,B"
    assert list(read_class_table(write(tmp_path / "t.csv", text)).values()) == ["cat", "dog"]
    with pytest.raises(UserError, match="Line 2"):
        read_class_table(write(tmp_path / "t.csv", "path,label\na.png,cat,dog\nb.png,cat,bird"))


@pytest.mark.parametrize(
    "form", [exports.voc, exports.cvat, exports.roboflow_coco, exports.roboflow_yolo]
)
def test_a_test_split_is_spared_where_there_is_none_for_validation(tmp_path, form):
    source = form(tmp_path / "root", {"train": SMALL["train"], "test": SMALL["valid"]})
    (tmp_path / "root/docs").mkdir()
    labels = labels_of("detect", source)
    assert sorted(Path(each["img_path"]).stem for each in labels.train + labels.val) == ["a", "b"]


def test_other_yaml_files_above_a_yolo_folder_do_not_count(tmp_path):
    root = labelled.as_yolo(tmp_path / "set", labelled.scenes(2))
    write(tmp_path / "deploy.yaml", "a: 1\n---\nb: 2")
    write(tmp_path / "coco.yaml", "train: train2017.txt\nnames: [person, bicycle]")
    assert read_boxes(root).classes == ["=red", "blue $"]
    (root / "data.yaml").unlink()
    assert read_boxes(root).classes == ["0", "1"]


def test_coco_from_label_studio_and_cvat(tmp_path):
    pytest.importorskip("pycocotools")
    file = labelled.as_coco(root := tmp_path / "set", labelled.scenes(2), masks=True)
    text = file.read_text().replace("blue $", "shapes")
    write(file, text.replace('"file_name": "', '"file_name": "../../media/upload/1/'))
    assert read_boxes(root).classes == ["=red", "shapes"]
    file.unlink()
    write(root / "annotations/instances_default.json", text)
    assert labels_of("segment", root).classes == ["background", "=red", "shapes"]


@pytest.mark.parametrize(
    ("trained", "scored", "numbers"),
    [
        ((0, 1, 2), (1, 2), (1, 2)),
        ((0, 1, 255), (0, 255), (0, 255)),
        ((0, 128, 255), (0, 255), (0, 2)),
        ((0, 255), (0,), (0,)),
    ],
)
def test_a_model_reads_masks_as_it_was_trained(tmp_path, trained, scored, numbers):
    scheme, _ = read(tmp_path, blob(*trained))
    labelled.save(Image.fromarray(blob(*scored)), file := tmp_path / "masks/0.png")
    found, _ = read_masks([tmp_path], known=Known(scheme.classes, scheme.as_recorded()))
    assert np.array_equal(found.read(file), blob(*numbers))
