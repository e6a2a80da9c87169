"""Each annotation tool's export reads back as it was written, with its splits."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.finetuning import labelled
from tests.finetuning.labelled import HEIGHT, WIDTH, write
from tests.labels import exports
from tests.labels.exports import FORMS, photo
from tests.labels.reading import SMALL, read_as_finetune, read_back, stems

NAMES = ("cat", "chien é", "no", "10", "2")
TASKS_AND_FORMS = [(task, form) for task, forms in FORMS.items() for form in forms]


def expected(task, form, splits):
    def content(objects):
        if task == "detect":
            return objects
        if task == "classify":
            return objects[0][0]
        mask = np.full((HEIGHT, WIDTH), "background", object)
        edge = 1 if form is exports.labelme else 0
        for name, (left, top, right, bottom) in objects:
            mask[top : bottom + edge, left : right + edge] = name
        return mask.tolist()

    def by_stem(photos):
        return {stem: content(objects) for stem, objects in photos.items()}

    return {split: by_stem(photos) for split, photos in splits.items()}


@st.composite
def data_sets(draw):
    start = st.integers(0, 30)
    side = st.integers(3, 33)
    boxes = st.builds(lambda x, y, w, h: [x, y, x + w, y + h], start, start, side, side)
    names = draw(st.lists(st.sampled_from(NAMES), min_size=2, max_size=3, unique=True))
    others = st.lists(st.tuples(st.sampled_from(names), boxes), max_size=2)

    def photos(prefix, first_names):
        return {
            f"{prefix} {number}.x": [(name, draw(boxes)), *draw(others)]
            for number, name in enumerate(first_names)
        }

    return {"train": photos("t", names), "valid": photos("v", names[1:])}


@pytest.mark.parametrize(("task", "form"), TASKS_AND_FORMS)
@settings(max_examples=6)
@given(data_sets())
def test_every_form_reads_back_the_same(tmp_path_factory, task, form, splits):
    pytest.importorskip("pycocotools")
    source = form(tmp_path_factory.mktemp("set") / "root", splits)
    assert read_back(task, source) == expected(task, form, splits)


@pytest.mark.parametrize(("task", "form"), TASKS_AND_FORMS)
def test_every_form_reads_the_same_as_windows_saves_it(tmp_path, task, form):
    pytest.importorskip("pycocotools")
    source = form(tmp_path / "root", SMALL)
    for file in (path for path in tmp_path.rglob("*.*") if path.suffix != ".png"):
        text = file.read_text().replace("\n", "\r\n") + "\r\n"
        if file.suffix == ".csv":
            text = text.replace(", ", "\t")
        if file.suffix in (".json", ".yaml", ".xml"):
            file.write_bytes(text.replace("utf-8", "utf-16").encode("utf-16"))
        else:
            file.write_bytes(text.encode("utf-8-sig"))
    assert read_back(task, source) == expected(task, form, SMALL)


def test_val_wins_over_a_data_sets_own_and_a_test_split_stays_untouched(tmp_path):
    root = exports.class_folders(tmp_path / "root", SMALL | {"test": {"d": SMALL["train"]["a"]}})
    assert "The test split of root is not used." in read_as_finetune("classify", root).notes
    labels = read_as_finetune("classify", root, root / "test")
    assert stems(labels.train + labels.val) == ["a", "b", "d"]
    for name in ("train", "bus"):
        photo(tmp_path / "vehicles" / name / f"{name}.png")
    assert read_as_finetune("classify", tmp_path / "vehicles").classes == ["bus", "train"]


@pytest.mark.parametrize(
    "form", [exports.voc, exports.cvat, exports.roboflow_coco, exports.roboflow_yolo]
)
def test_a_test_split_is_spared_where_there_is_none_for_validation(tmp_path, form):
    source = form(tmp_path / "root", {"train": SMALL["train"], "test": SMALL["valid"]})
    (tmp_path / "root/docs").mkdir()
    labels = read_as_finetune("detect", source)
    assert sorted(stems(labels.train + labels.val)) == ["a", "b"]


@pytest.mark.parametrize("form", [exports.labelme, exports.roboflow_coco])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16-be", "utf-32"])
def test_json_is_recognised_in_any_utf(tmp_path, form, encoding):
    root = form(tmp_path / "root", SMALL)
    write(root / "train/settings.json", "{}")
    for file in root.rglob("*.json"):
        file.write_bytes(file.read_bytes().decode().encode(encoding))
    assert read_back("detect", root) == SMALL


def test_stored_samples_keep_their_keys_order_and_types(tmp_path):
    """A work folder records a hash of this JSON, and refuses to resume with another."""
    scene = {"a": [("=red", [70, 50, 90, 70])], "b": [("blue $", [1, 2, 9, 8])]}

    def first_sample(task, source):
        sample = read_as_finetune(task, source).train[0]
        varying = sample.keys() & {"img_path", "digest", "seg_map_path"}
        return json.dumps(sample | dict.fromkeys(varying, ""))

    start = '{"img_path": "", "width": 80, "height": 64, "turned": false, "digest": "", '
    classes = labelled.as_classes(tmp_path / "classes", scene)
    assert first_sample("classify", classes) == start + '"gt_label": 0}'
    boxes = labelled.as_coco(tmp_path / "boxes", {"a": scene["a"]}, masks=True)
    assert first_sample("detect", boxes) == start + (
        '"instances": [{"bbox": [70.0, 50.0, 80, 64], "bbox_label": 0, "ignore_flag": 0, '
        '"mask": [[70.0, 50.0, 90.0, 50.0, 90.0, 70.0, 70.0, 70.0]]}]}'
    )
    masks = labelled.as_masks(tmp_path / "masks", scene)
    assert first_sample("segment", masks) == start + (
        '"seg_map_path": "", "reduce_zero_label": false, "seg_fields": []}'
    )
