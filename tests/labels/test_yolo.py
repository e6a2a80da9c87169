"""YOLO's text files, and the files that give their names and splits."""

import json

import numpy as np
import pytest

from cmtmae_mm import UserError
from cmtmae_mm.labels.boxes import read_boxes
from tests.finetuning import labelled
from tests.finetuning.labelled import save, write
from tests.labels import exports
from tests.labels.exports import photo
from tests.labels.reading import SMALL, read_as_finetune, read_back, stems


def test_each_yolo_folder_has_its_own_names(tmp_path, warnings):
    for day, names in (("1", "cat\ndog"), ("2", "dog\ncat")):
        save(labelled.draw([]), tmp_path / day / "a.png")
        write(tmp_path / day / "a.TXT", "0 .5 .5 .2 .2")
        write(tmp_path / day / "classes.TXT", names)
    save(labelled.draw([]), tmp_path / "2/b.png")
    classes, samples = read_boxes(tmp_path)

    def names_in(sample):
        return [classes[instance["bbox_label"]] for instance in sample["instances"]]

    assert [names_in(sample) for sample in samples] == [["cat"], ["dog"], []]
    assert warnings().endswith(f"for lack of a text file: {tmp_path}/2/b.png.")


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
            read_as_finetune("detect", labels)


def test_other_yaml_files_above_a_yolo_folder_do_not_count(tmp_path):
    root = labelled.as_yolo(tmp_path / "set", labelled.scenes(2))
    write(tmp_path / "deploy.yaml", "a: 1\n---\nb: 2")
    write(tmp_path / "coco.yaml", "train: train2017.txt\nnames: [person, bicycle]")
    assert read_boxes(root).classes == ["=red", "blue $"]
    (root / "data.yaml").unlink()
    assert read_boxes(root).classes == ["0", "1"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [("names: obj.names", "must be a list"), ("names: [a, b]\nkpt_shape: [1, 2]", "keypoints")],
)
def test_an_unclear_yaml_is_refused(tmp_path, text, cause):
    write(labelled.as_yolo(tmp_path, labelled.scenes(1)) / "data.yaml", text)
    with pytest.raises(UserError, match=cause):
        read_boxes(tmp_path)


@pytest.mark.parametrize(
    "places",
    [
        "path: /content/data\ntrain: train/images\nval: valid/images",
        "train: C:\\sets\\data\\train\\images\nval: C:\\sets\\data\\valid\\images",
    ],
)
def test_a_yolo_root_with_notes_and_another_machines_path(tmp_path, places):
    root = tmp_path / "set"
    names = exports.names_in(SMALL)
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
    labels = read_as_finetune("detect", root)
    train = set(stems(labels.train))
    val = set(stems(labels.val))
    assert (len(train), len(val), train & val) == (5, 2, set())


@pytest.mark.parametrize("points", [1, 2, 4, 17])
@pytest.mark.parametrize("flag", ["", " 2", " 1"])
def test_keypoints_are_not_taken_for_outlines(tmp_path, points, flag):
    random = np.random.default_rng(0)
    for index in range(4):
        centre = random.uniform(0.4, 0.7, 2)
        size = random.uniform(0.1, 0.3, 2)
        places = centre + size * random.uniform(-0.5, 0.5, (points, 2))
        keypoints = [f"{x} {y}{flag}" for x, y in places]
        row = " ".join(map(str, [0, *centre, *size, *keypoints]))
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
