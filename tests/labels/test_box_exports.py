"""The habits of CVAT, Roboflow and Label Studio in their exports of boxes."""

import json
from pathlib import Path

import pytest
from PIL import Image

from cmtmae_mm import UserError
from cmtmae_mm.labels.boxes import read_boxes
from tests.finetuning import labelled
from tests.finetuning.labelled import HEIGHT, WIDTH, save, write
from tests.labels import exports
from tests.labels.test_annotation_tools import SMALL, labels_of, read_back

RUNS = {"size": [HEIGHT, WIDTH], "counts": [10, 5, HEIGHT * WIDTH - 15]}
CVATS_LICENCE = {"licenses": [{"name": "", "id": 0, "url": ""}]}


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
        *(each | {"supercategory": "things"} for each in content["categories"]),
    ]
    labels = labels_of(task, write(file, json.dumps(content)))
    assert labels.classes[task == "segment" :] == ["=red", "blue $", "unseen"]
    assert any("things" in note for note in labels.notes)


def turned_set(root, box, contributor="", outline=()):
    """Its photo is stored as 80 x 40, and shown as 40 x 80."""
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


@pytest.mark.parametrize(
    "places",
    [
        "path: /content/data\ntrain: train/images\nval: valid/images",
        "train: C:\\sets\\data\\train\\images\nval: C:\\sets\\data\\valid\\images",
    ],
)
def test_a_yolo_root_with_notes_and_another_machines_path(tmp_path, places):
    root, names = tmp_path / "set", exports.names_in(SMALL)
    exports.roboflow_yolo(root / "data", SMALL).unlink()
    categories = [{"id": number, "name": name} for number, name in enumerate(names)]
    write(root / "notes.json", json.dumps({"categories": categories}))
    write(root / "data.yaml", f"{places}\nnames: {json.dumps(names)}")
    assert read_back("detect", root) == SMALL
    (root / "data").rename(root / "moved")
    assert len(read_boxes(root).samples) == 3


def test_a_val_that_repeats_train_is_held_out_instead(tmp_path):
    root = labelled.as_yolo(tmp_path / "set", labelled.scenes(6))
    write(root / "data.yaml", "path: /elsewhere\ntrain: images\nval: images\nnames: [a, b]")
    labels = labels_of("detect", root)
    train, val = ({Path(s["img_path"]).name for s in own} for own in (labels.train, labels.val))
    assert (len(train), len(val), train & val) == (5, 2, set())
