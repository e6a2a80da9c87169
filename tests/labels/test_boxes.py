"""Boxes and outlines from COCO, VOC, CVAT and LabelMe, with the habits of their tools."""

import base64
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cmtmae_mm import UserError
from cmtmae_mm.labels.boxes import read_boxes
from cmtmae_mm.runtime.files import encoded
from tests.finetuning import labelled
from tests.finetuning.labelled import HEIGHT, WIDTH, save, write
from tests.labels import exports
from tests.labels.exports import photo
from tests.labels.reading import (
    read_as_finetune,
)
from tests.support import shared

RUNS = {"size": [HEIGHT, WIDTH], "counts": [10, 5, HEIGHT * WIDTH - 15]}
CVATS_LICENCE = {"licenses": [{"name": "", "id": 0, "url": ""}]}


def boxes_in(sample):
    return [instance["bbox"] for instance in sample["instances"]]


def placeless(labels):
    samples = [sample | {"img_path": Path(sample["img_path"]).name} for sample in labels.samples]
    return labels.classes, samples


def test_the_three_formats_give_the_same_samples(tmp_path):
    photos = labelled.scenes(4)
    photos["p00"] += [("=red", [70, 50, 90, 70]), ("=red", [5, 5, 5, 5])]
    coco = read_boxes(labelled.as_coco(tmp_path / "coco", photos))
    assert coco.classes == ["=red", "blue $"]
    assert boxes_in(coco.samples[0]) == [photos["p00"][0][1], [70, 50, 80, 64]]
    assert [len(sample["instances"]) for sample in coco.samples] == [2, 1, 1, 1, 0]
    split = labelled.as_voc(tmp_path / "voc", photos)
    yolo = labelled.as_yolo(tmp_path / "yolo", photos)
    for source in (tmp_path / "coco", split, tmp_path / "voc", yolo, yolo / "images"):
        assert placeless(read_boxes(source)) == placeless(coco)


def test_a_bad_box_names_its_file(tmp_path):
    photos = labelled.scenes(2)
    yolo = labelled.as_yolo(tmp_path / "yolo", photos)
    causes = {"0 40 30 9 9": "pixels", "2 .5 .5 .1 .1": "class 2", "0 .5 x": "numbers"}
    for line, cause in causes.items():
        write(yolo / "labels/p01.txt", line)
        with pytest.raises(UserError, match=rf"Line 1 of .*p01\.txt .*{cause}"):
            read_boxes(yolo)
    split = labelled.as_voc(tmp_path / "voc", photos)
    with pytest.raises(UserError, match=r"p01\.xml has the class blue \$"):
        read_boxes(split, ["=red"])
    save(Image.new("RGB", (40, 32)), tmp_path / "voc/JPEGImages/p00.png")
    with pytest.raises(UserError, match=r"p00\.xml is for 80x64"):
        read_boxes(split)
    coco = labelled.as_coco(tmp_path / "coco", photos)
    content = json.loads(coco.read_text())
    content["annotations"][1]["category_id"] = 3
    with pytest.raises(UserError, match=r"Annotation 1 in .*boxes\.json has the category_id 3"):
        read_boxes(write(coco, json.dumps(content)))


def test_published_sets_are_read_whole():
    smears = read_boxes(shared("bccd") / "ImageSets/Main/val.txt")
    assert (smears.classes, len(smears.samples)) == (["Platelets", "RBC", "WBC"], 87)
    file = shared("coco") / "annotations/instances_train2017.json"
    photos = read_boxes(file)
    content = json.loads(file.read_bytes())
    masks = [instance["mask"] for sample in photos.samples for instance in sample["instances"]]
    assert (len(photos.samples), len(masks)) == (40, len(content["annotations"]))


def test_two_photos_cannot_share_a_label_file(tmp_path):
    yolo = labelled.as_yolo(tmp_path / "yolo", labelled.scenes(2))
    voc = labelled.as_voc(tmp_path / "voc", labelled.scenes(2))
    for source, folder in ((yolo, yolo / "images"), (voc, tmp_path / "voc/JPEGImages")):
        photo(folder / "p00.jpg")
        with pytest.raises(UserError, match=r"p00\.jpg and .*p00\.png would share"):
            read_boxes(source)
    assert len(read_boxes(yolo, left_out=lambda path: path.suffix == ".jpg").samples) == 3


def test_a_turned_box_is_enclosed_in_each_of_cvats_forms(tmp_path):
    scene = {"p": [("=red", [20, 25, 60, 35])]}
    coco = labelled.as_coco(tmp_path / "coco", scene)
    content = json.loads(coco.read_text())
    content["annotations"][0]["attributes"] = {"occluded": False, "rotation": 90.0}
    voc = labelled.as_voc(tmp_path / "voc", scene).parents[2] / "Annotations/p.xml"
    turn = "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>"
    write(voc, voc.read_text().replace("</object>", f"{turn}</object>"))
    box = '<box label="=red" xtl="20" ytl="25" xbr="60" ybr="35" rotation="90.00"/>'
    xml = exports.cvat_file(tmp_path / "xml", exports.cvat_image(tmp_path / "xml", "p", box))
    for source in (write(coco, json.dumps(content)), tmp_path / "voc", xml):
        assert read_boxes(source).samples[0]["instances"][0]["bbox"] == [35, 10, 45, 50]


@pytest.mark.parametrize(
    ("part", "change", "cause"),
    [
        ("categories", {"name": None}, "None where the name"),
        ("images", {"file_name": "q.png"}, r"q\.png under two ids"),
        ("annotations", {"iscrowd": 1}, "All the boxes .* `iscrowd`"),
        ("annotations", {"bbox": [0.2, 0.2, 0.5, 0.5]}, "Give pixels"),
    ],
)
def test_an_unclear_json_is_refused(tmp_path, part, change, cause):
    file = labelled.as_coco(tmp_path, labelled.scenes(1))
    content = json.loads(file.read_text())
    content[part][0] |= change
    with pytest.raises(UserError, match=cause):
        read_boxes(write(file, json.dumps(content)))


def test_coco_from_label_studio_and_cvat(tmp_path):
    pytest.importorskip("pycocotools")
    root = tmp_path / "set"
    file = labelled.as_coco(root, labelled.scenes(2), masks=True)
    text = file.read_text().replace("blue $", "shapes")
    write(file, text.replace('"file_name": "', '"file_name": "../../media/upload/1/'))
    assert read_boxes(root).classes == ["=red", "shapes"]
    file.unlink()
    write(root / "annotations/instances_default.json", text)
    assert read_as_finetune("segment", root).classes == ["background", "=red", "shapes"]


@pytest.mark.parametrize(
    ("top", "entry", "ignored"),
    [
        ({}, {"attributes": {"occluded": False}}, 0),
        (CVATS_LICENCE, {}, 0),
        ({}, {}, 1),
        (CVATS_LICENCE, {"attributes": {"occluded": False, "is_crowd": True}}, 1),
    ],
)
def test_cvats_masks_are_no_crowds(tmp_path, top, entry, ignored):
    file = labelled.as_coco(tmp_path, labelled.scenes(2), masks=True)
    content = json.loads(file.read_text()) | top
    content["annotations"][0] |= {"iscrowd": 1, "segmentation": RUNS, **entry}
    said = []
    _, samples = read_boxes(write(file, json.dumps(content)), say=said.append)
    assert samples[0]["instances"][0]["ignore_flag"] == ignored
    assert len(said) == 1 - ignored


@pytest.mark.parametrize("task", ["detect", "segment"])
def test_a_category_that_only_groups_others_is_no_class(tmp_path, task):
    pytest.importorskip("pycocotools")
    file = labelled.as_coco(tmp_path / "set", labelled.scenes(2))
    content = json.loads(file.read_text())
    content["categories"] = [
        {"id": 3, "name": "things", "supercategory": "none"},
        {"id": 4, "name": "unseen", "supercategory": "unseen"},
        *(category | {"supercategory": "things"} for category in content["categories"]),
    ]
    labels = read_as_finetune(task, write(file, json.dumps(content)))
    background = ["background"] if task == "segment" else []
    assert labels.classes == [*background, "=red", "blue $", "unseen"]
    assert any("things" in note for note in labels.notes)


def turned_set(root, box, contributor="", outline=()):
    """Writes a COCO set whose photo is stored as 80 x 40, and shown as 40 x 80."""
    exif = Image.Exif()
    exif[274] = 6
    save(Image.new("RGB", (80, 40)), root / "images/a.jpg", exif=exif)
    content = {
        "info": {"contributor": contributor},
        "images": [{"id": 0, "file_name": "images/a.jpg", "width": 80, "height": 40}],
        "annotations": [{"image_id": 0, "category_id": 0, "bbox": box, "segmentation": outline}],
        "categories": [{"id": 0, "name": "tag"}],
    }
    return write(root / "result.json", json.dumps(content))


@pytest.mark.parametrize(("top", "contributor"), [(60, ""), (5, "Label Studio")])
def test_boxes_on_a_turned_photo_are_read_despite_its_stored_size(tmp_path, top, contributor):
    _, (sample,) = read_boxes(turned_set(tmp_path, [5, top, 10, 15], contributor))
    assert (sample["width"], sample["height"]) == (40, 80)
    assert sample["instances"][0]["bbox"] == [5, top, 15, top + 15]


@pytest.mark.parametrize(
    ("box", "contributor", "outline"),
    [
        ([5, 5, 10, 15], "", ()),
        ([60, 5, 10, 15], "Label Studio", ()),
        ([5, 5, 10, 15], "Label Studio", [[5, 5, 15, 5, 15, 20]]),
    ],
)
def test_shapes_that_may_lie_on_the_stored_photo_are_refused(tmp_path, box, contributor, outline):
    with pytest.raises(UserError, match=r"width and height of a\.jpg swapped"):
        read_boxes(turned_set(tmp_path, box, contributor, outline))


def test_voc_as_it_is_typed(tmp_path, warnings):
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"
    objects = "".join(
        f"<object><name>{name}</name><difficult>{hard}</difficult>{box}</object>"
        for name, hard in (("a é", 0), ("a\u00a0e\u0301", True), ("A é", 0))
    )
    write(tmp_path / "a.xml", f"<annotation><filename>a.jpg</filename>{objects}</annotation>")
    for name in ("a.jpg", "a.png"):
        save(labelled.draw([]), tmp_path / name)
    classes, (sample,) = read_boxes(tmp_path)
    assert (classes, Path(sample["img_path"]).name) == (["A é", "a é"], "a.jpg")
    assert "both 'A é' and 'a é'" in warnings()
    assert "1 of the 3 boxes" in warnings()


def only_mask(source):
    pytest.importorskip("pycocotools")
    labels = read_as_finetune("segment", source)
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
    assert (mask == 1).sum() == 96
    assert (mask[42, 50], mask[22, 50]) == (3, 0)  # the box is turned clockwise
    assert (mask == 4).sum() == pytest.approx(np.pi * 48, rel=0.05)
    boxes = boxes_in(read_boxes(file).samples[0])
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
    assert classes == ["a", "b", "c"]
    assert boxes_in(sample) == [[0, 0, 29, 9], [50, 10, 70, 30], [40, 40, 42, 42]]
    assert "2 lines, points and ignored regions" in warnings()
    assert "later.png" in warnings()
    shutil.copy(folder / "p.json", folder / "later.json")
    with pytest.raises(UserError, match=r"later\.json lies beside later\.png, but names p\.png"):
        read_boxes(folder)


def test_a_json_files_format_is_told_by_its_outermost_keys(tmp_path):
    shape = dict(label="a", points=[[1, 2], [9, 8]], shape_type="rectangle")
    labelme = exports.labelme_file(tmp_path / "labelme/p.json", [shape])
    content = json.loads(labelme.read_text()) | {"imageData": "A" * 100_000}
    write(labelme, json.dumps(content, sort_keys=True))
    assert boxes_in(read_boxes(labelme.parent).samples[0]) == [[1, 2, 9, 8]]

    coco = labelled.as_coco(tmp_path / "coco", labelled.scenes(2))
    write(coco, json.dumps(json.loads(coco.read_text()) | {"info": {"shapes": 2}}))
    assert read_boxes(coco.parent) == read_boxes(coco)


def test_a_damaged_json_file_is_named_and_stops_only_what_it_may_be_part_of(tmp_path, warnings):
    coco = labelled.as_coco(tmp_path / "coco", labelled.scenes(2))
    write(coco.with_name("cut.json"), coco.read_text()[:-9])
    with pytest.raises(UserError, match=r"boxes\.json, cut\.json\. Give one"):
        read_boxes(coco.parent)
    write(coco, "{")
    with pytest.raises(UserError, match=r"boxes\.json is no JSON"):
        read_boxes(coco.parent)

    write(photo(tmp_path / "yolo/a.png").with_suffix(".txt"), "0 .5 .5 .2 .2")
    write(tmp_path / "yolo/settings.json", "")
    assert len(read_boxes(tmp_path / "yolo").samples) == 1
    assert "settings.json is no JSON" in warnings()
