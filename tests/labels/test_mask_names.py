"""Lists and tables that name the values or colours in masks."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cmtmae_mm import UserError
from cmtmae_mm.labels.masks import read_masks
from cmtmae_mm.viz.masks import palette_image
from tests.finetuning.labelled import save, write
from tests.labels.reading import (
    blob,
    noise,
    read_as_finetune,
    read_set,
    save_and_read_masks,
    write_set,
)

COLOURS = np.uint8([(0, 0, 0), (250, 50, 83), (255, 255, 255), (224, 224, 192)])
LABELMAP = "# label:color_rgb:parts:actions\napple:255,255,255::\nbackground:0,0,0::\n"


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
    scheme, (mask,) = save_and_read_masks(tmp_path, blob(*stored))
    assert (scheme.classes, mask.tolist()) == (names.split(), blob(*numbers).tolist())
    assert f"{stored[1]} is {names.split()[numbers[1]]}" in scheme.note


def test_the_names_of_grey_levels_must_match_them(tmp_path):
    names = write(tmp_path / "Classes.TXT", "wall\ncrack\nrust\n")
    assert "128 is crack, 255 is rust" in save_and_read_masks(tmp_path, blob(0, 128, 255))[0].note
    assert save_and_read_masks(tmp_path, blob(0, 1))[0].classes == ["wall", "crack", "rust"]
    with pytest.raises(UserError, match=r"3 different names, .* 2 classes: 0, 128"):
        save_and_read_masks(tmp_path, blob(0, 128))
    val = tmp_path / "val"
    save_and_read_masks(val, blob(0, 1))
    write(val / "classes.txt", "wall\nrust\ncrack\n")
    with pytest.raises(UserError, match=rf"{names} and .*val/classes\.txt differ"):
        read_masks([tmp_path, val])


def test_a_table_of_values_must_name_them_all_and_agree_with_a_list(tmp_path):
    write(tmp_path / "_classes.csv", "Pixel Value, Class\n0, wall\n7, rust\n3, crack")
    scheme, (mask,) = save_and_read_masks(tmp_path, blob(0, 7))
    assert (scheme.classes, mask.max()) == (["wall", "crack", "rust"], 2)
    with pytest.raises(UserError, match=r"0\.png has a value that .*_classes\.csv does not name"):
        save_and_read_masks(tmp_path, blob(0, 5))
    write(tmp_path / "classes.txt", "wall\nrust\ncrack")
    with pytest.raises(UserError, match=r"_classes\.csv and .*classes\.txt differ"):
        save_and_read_masks(tmp_path, blob(0, 7))


@pytest.mark.parametrize(
    ("names", "classes", "numbers", "codes"),
    [
        ("a b c", "a b c", (255, 0, 1, 2), None),
        ("nodata a b c", "a b c", (255, 0, 1, 2), [1, 2, 3]),
        ("background a b c", "background a b c", (0, 1, 2, 3), None),
    ],
)
def test_no_data_is_a_class_only_if_it_is_named_as_one(tmp_path, names, classes, numbers, codes):
    write(tmp_path / "classes.txt", names.replace(" ", "\n"))
    scheme, (mask,) = read_set(write_set(tmp_path, [blob(0, 1, 2, 3)], no_data=0))
    assert (scheme.classes, scheme.codes) == (classes.split(), codes)
    assert np.array_equal(mask, blob(*numbers))


def names_of_pixels(labels, samples):
    names = np.array(labels.classes + ["ignored"] * (256 - len(labels.classes)))
    return {
        Path(sample["img_path"]).stem: names[Image.open(sample["seg_map_path"])]
        for sample in samples
    }


@pytest.mark.parametrize(
    ("folder", "file", "text", "mask"),
    [
        (
            "SegmentationClass",
            "labelmap.txt",
            f"{LABELMAP}road: wet:250,50,83::",
            Image.fromarray(COLOURS[blob(0, 1, 2, 3)]),
        ),
        (
            "SegmentationClass",
            "labelmap.txt",
            f"{LABELMAP}road: wet:250,50,83::",
            Image.fromarray(COLOURS[blob(0, 1, 2, 3)]).quantize(4),
        ),
        (
            "SegmentationClassPNG",
            "class_names.txt",
            "background\nroad: wet\napple",
            palette_image(blob(0, 1, 2, 255)),
        ),
    ],
)
def test_a_voc_export_is_read_with_its_names_and_splits(tmp_path, folder, file, text, mask):
    root = write(tmp_path / "set" / file, text).parent
    for seed, name in enumerate("abcd"):
        save(noise(seed), root / f"JPEGImages/{name}.jpg")
    for name in "abc":
        save(mask, root / f"{folder}/{name}.png")
    expected = np.array(["background", "road: wet", "apple", "ignored"])[blob(0, 1, 2, 3)]
    labels = read_as_finetune("segment", root)
    assert (labels.classes[0], len(labels.train + labels.val)) == ("background", 3)
    for split, name in (("Train", "a"), ("Validation", "b"), ("Test", "c")):
        write(root / f"ImageSets/Segmentation/{split}.txt", name)
    labels = read_as_finetune("segment", root)
    for name, samples in (("a", labels.train), ("b", labels.val)):
        np.testing.assert_equal(names_of_pixels(labels, samples), {name: expected})


def test_a_colour_without_one_name_is_refused(tmp_path):
    save(noise(0), tmp_path / "JPEGImages/a.jpg")
    save(Image.fromarray(COLOURS[blob(0, 1, 2)]), tmp_path / "SegmentationClass/a.png")
    for lines, cause in (("", "colour #fa3253"), ("pear:255,255,255::", "apple and pear one")):
        write(tmp_path / "labelmap.txt", LABELMAP + lines)
        with pytest.raises(UserError, match=cause):
            read_masks([tmp_path])
