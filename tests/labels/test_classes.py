"""Classes from folders."""

import numpy as np
import pytest
from PIL import Image

from cmtmae_mm import UserError
from cmtmae_mm.labels.classes import read_classes
from tests.finetuning import labelled
from tests.finetuning.labelled import save
from tests.labels.exports import photo
from tests.labels.reading import blob, noise, read_as_finetune, stems


def test_validation_may_lack_a_class_but_not_add_one(tmp_path):
    root = labelled.as_classes(tmp_path, labelled.scenes(1))
    (root / "=red/cut.png").write_bytes(b"\x89PNG")
    assert [sample["gt_label"] for sample in read_classes(root, ["0", "=red"]).samples] == [1]
    with pytest.raises(UserError, match="=red, which the training labels lack"):
        read_classes(root, ["0", "1"])


def test_what_is_not_read_as_a_class_is_said(tmp_path, warnings):
    root = labelled.as_classes(tmp_path / "train", labelled.scenes(2))
    with pytest.raises(UserError, match="splits, not classes"):
        read_classes(tmp_path)
    (root / "=red/moved.png").symlink_to("nowhere.png")
    (root / "blue $").rename(root / "ble\u0301")
    assert read_classes(root).classes == ["=red", "blé"]
    assert "1 broken links" in warnings()


def test_numbered_class_folders_keep_their_numbers_and_a_models_order(tmp_path):
    for number in range(12):
        photo(tmp_path / f"set/{number}/{number}.png")
    as_text = sorted(map(str, range(12)))
    labels = read_as_finetune("classify", tmp_path / "set")
    assert stems(labels.train) == [str(sample["gt_label"]) for sample in labels.train]
    samples = read_classes(tmp_path / "set", as_text).samples
    assert stems(samples) == [as_text[sample["gt_label"]] for sample in samples]


def test_folders_that_look_alike_and_a_photo_in_two_are_named(tmp_path, warnings):
    for name in ("cat/a", "Cat/a", "cat/b", "Cat/c"):
        photo(tmp_path / f"set/{name}.png")
    labels = read_as_finetune("classify", tmp_path / "set")
    assert "both 'Cat' and 'cat'" in warnings()
    assert f"{tmp_path}/set/Cat/a.png and {tmp_path}/set/cat/a.png" in warnings()
    assert labels.notes == ["2 files are copies or twins of 1 photos."]


@pytest.mark.parametrize(
    ("photo_name", "mask_names"),
    [
        ("{}.png", ["{}_mask.png", "{}_mask_1.png"]),
        ("{}.jpg", ["{}.png", "{}-GT2.png"]),
        ("images/{}.png", ["masks/{}_mask_1.png", "masks/{}_mask_2.png"]),
    ],
)
def test_masks_in_class_folders_are_left_out_or_joined(tmp_path, photo_name, mask_names):
    for seed, name in enumerate(("cyst", "lump")):
        save(noise(seed), tmp_path / "set" / name / photo_name.format(name))
        for pattern, mask in zip(mask_names, (blob(0, 255), blob(0, 0, 255)), strict=True):
            save(Image.fromarray(mask), tmp_path / "set" / name / pattern.format(name))
    labels = read_as_finetune("classify", tmp_path / "set")
    assert stems(labels.train) == ["cyst", "lump"]
    assert "Left out 4 masks" in labels.notes[0]
    labels = read_as_finetune("segment", tmp_path / "set")
    joined = [np.array(Image.open(sample["seg_map_path"])) for sample in labels.train + labels.val]
    assert np.array_equal(joined, [blob(0, 1, 1)] * 2)


def test_photos_that_are_only_named_like_masks_stay(tmp_path):
    for seed, name in enumerate(("a/1.jpg", "a/1.png", "b/2.jpg", "b/2_mask.jpg", "b/3.jpg")):
        save(noise(seed), tmp_path / "set" / name)
    save(Image.new("RGB", (20, 20)), tmp_path / "set/b/3.png")
    labels = read_as_finetune("classify", tmp_path / "set")
    assert len(labels.train + labels.val) == 6
