"""Masks as tools and fields have them: codes, no data, objects, exports and class folders."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import cmtmae_mm
from cmtmae_mm import UserError
from cmtmae_mm.labels.boxes import read_boxes
from cmtmae_mm.labels.class_table import read_class_table
from cmtmae_mm.labels.masks import read_masks
from cmtmae_mm.labels.samples import Known
from cmtmae_mm.viz.masks import palette_image
from tests.finetuning.labelled import save, write
from tests.labels.test_annotation_tools import labels_of
from tests.labels.test_labels import blob

GDAL_NODATA = 42113


def noise(seed, shape=(48, 64)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*shape, 3), np.uint8))


def write_set(root, masks, no_data=None, photos=None):
    tags = [] if no_data is None else [(GDAL_NODATA, "s", 0, str(no_data))]
    (root / "masks").mkdir(parents=True, exist_ok=True)
    for index, mask in enumerate(masks):
        photo = Image.fromarray(photos[index]) if photos else noise(index, mask.shape)
        save(photo, root / f"images/{index:02}.png")
        tifffile.imwrite(root / f"masks/{index:02}.tif", mask, extratags=tags)
    return root


def read(root, trained=None):
    known = trained and Known(trained.classes, trained.as_recorded())
    scheme, (samples,) = read_masks([root], known=known)
    return scheme, [scheme.read(Path(sample["seg_map_path"])) for sample in samples]


@pytest.mark.parametrize(
    ("stored", "dtype", "no_data", "classes", "numbers"),
    [
        ((10, 20, 80), "u1", None, "10 20 80", (0, 1, 2)),
        ((0, 11, 12, 255), "u1", None, "0 11 12", (0, 1, 2, 255)),
        ((1, 2, 3), "u1", None, "0 1 2 3", (1, 2, 3)),
        ((0, 1, 2, 3), "u1", 0, "1 2 3", (255, 0, 1, 2)),
        ((0, 10, 50, 90), "u1", 0, "10 50 90", (255, 0, 1, 2)),
        ((0, 1, 2, 9), "u1", 9, "0 1 2", (0, 1, 2, 255)),
        ((10, 50, 255), "u1", 255, "10 50", (0, 1, 255)),
        ((10, 50, 65535), "u2", 65535, "10 50", (0, 1, 255)),
        ((111, 311, -9999), "i2", -9999, "111 311", (0, 1, 255)),
        ((1, 2, -128), "i1", -128, "0 1 2", (1, 2, 255)),
        ((np.nan, 0, 1), "f4", None, "background foreground", (255, 0, 1)),
        ((np.nan, 1), "f4", "nan", "background foreground", (0, 1)),
        ((0, 1), "u1", 0, "background foreground", (0, 1)),
        ((0, 255), "u1", 0, "background foreground", (0, 1)),
        ((0, 255), "u1", 255, "background foreground", (0, 1)),
        ((0, 1, 255), "u1", 0, "background foreground", (0, 1, 255)),
    ],
)
def test_codes_and_no_data(tmp_path, stored, dtype, no_data, classes, numbers):
    scheme, (mask,) = read(write_set(tmp_path, [blob(*stored, dtype=dtype)], no_data))
    assert (scheme.classes, mask.tolist()) == (classes.split(), blob(*numbers).tolist())
    _, (again,) = read(tmp_path, scheme)
    assert np.array_equal(again, mask)


@settings(max_examples=15)
@given(st.sets(st.integers(1, 254), min_size=3, max_size=3), st.permutations(range(4)))
def test_any_part_of_the_codes_means_what_it_did_in_training(tmp_path_factory, codes, order):
    values = [0, *sorted(codes)]
    scheme, _ = read(write_set(tmp_path_factory.mktemp("train"), [blob(*values)], no_data=0))
    assert scheme.classes == [str(code) for code in sorted(codes)]
    part = [values[index] for index in order[:2]]
    _, (mask,) = read(write_set(tmp_path_factory.mktemp("val"), [blob(*part)], no_data=0), scheme)
    names = dict(enumerate(scheme.classes)) | {255: "0"}
    assert np.array_equal(np.vectorize(names.get)(mask).astype(int), blob(*part))


@pytest.mark.parametrize("trained", [(10, 20, 80), (10, 40, 80)])
def test_another_code_is_another_class(tmp_path, trained):
    scheme, _ = read(write_set(tmp_path / "train", [blob(*trained)]))
    with pytest.raises(UserError, match="class 60, which the model lacks"):
        read(write_set(tmp_path / "val", [blob(10, 60, 80)]), scheme)


def test_a_model_that_took_codes_for_class_numbers_still_does(tmp_path):
    record = {"values": [10, 20, 80], "numbers": [10, 20, 80], "by_colour": False}
    model = Known([str(number) for number in range(81)], record)
    write(tmp_path / "named/class_names.txt", "tree\nshrub\nwater")
    for name, values in (("named", (10, 20, 80)), ("other", (10, 20, 30))):
        root = write_set(tmp_path / name, [blob(*values)])
        scheme, _ = read_masks([root], known=model)
        assert np.array_equal(scheme.read(root / "masks/00.tif"), blob(*values))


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
    scheme, (mask,) = read(write_set(tmp_path, [blob(0, 1, 2, 3)], no_data=0))
    assert (scheme.classes, scheme.codes) == (classes.split(), codes)
    assert np.array_equal(mask, blob(*numbers))


def test_masks_that_disagree_on_no_data_are_both_named(tmp_path):
    sets = [write_set(tmp_path / str(tag), [blob(0, 1, 2)], tag) for tag in (0, None)]
    with pytest.raises(UserError, match=r"0 is no data in .*/0/masks.* a class in .*/None/masks"):
        read_masks(sets)


def scattered(value_lists, side=8):
    """A mask for each list, with each value as a square in a random cell of a grid."""
    random, masks = np.random.default_rng(0), []
    for values in value_lists:
        cells = np.zeros(side**2, np.uint16)
        cells[random.choice(side**2, len(values), replace=False)] = values
        masks.append(np.kron(cells.reshape(side, side), np.pad(np.ones((3, 3), np.uint16), 1)))
    return masks


@pytest.mark.parametrize("counts", [(2, 6, 3, 0, 5), (30, 41, 55), (200, 230, 254), (300, 300)])
def test_objects_are_one_foreground_in_training_and_later(tmp_path, counts):
    masks = scattered([range(1, count + 1) for count in counts], side=20)
    scheme, found = read(write_set(tmp_path / "train", masks))
    assert scheme.classes == ["background", "foreground"]
    assert np.array_equal(found, np.array(masks) > 0)
    later = scattered([[7, 900]])
    assert np.array_equal(read(write_set(tmp_path / "val", later), scheme)[1][0], later[0] > 0)


@pytest.mark.parametrize(
    "values", [[range(1, 13)] * 6, [range(1, 7)] * 8, [range(n, n + 4) for n in range(1, 21, 4)]]
)
def test_values_that_may_be_objects_are_refused_until_names_decide(tmp_path, values):
    masks = scattered(values)
    with pytest.raises(UserError, match="look like objects"):
        read(write_set(tmp_path, masks))
    write(tmp_path / "classes.txt", "cell")
    scheme, found = read(tmp_path)
    assert scheme.classes == ["background", "cell"]
    assert np.array_equal(found, np.array(masks) > 0)
    write(tmp_path / "classes.txt", "\n".join(f"c{n}" for n in range(np.max(masks) + 1)))
    assert np.array_equal(read(tmp_path)[1], masks)


def test_classes_of_one_piece_are_told_by_their_look_or_their_place(tmp_path):
    masks = scattered([range(1, count) for count in (9, 14, 16, 20)])
    photos = [(12 * mask).astype(np.uint8) for mask in masks]
    assert np.array_equal(read(write_set(tmp_path / "look", masks, photos=photos))[1], masks)
    organs = scattered([range(1, 16)]) * 5
    assert np.array_equal(read(write_set(tmp_path / "place", organs))[1], organs)
    pieces = scattered([[*range(1, count)] * 2 for count in (9, 14, 16, 20)])
    assert np.array_equal(read(write_set(tmp_path / "pieces", pieces))[1], pieces)


@pytest.mark.parametrize("count", [3, 4])
def test_a_few_alike_things_in_each_photo_are_no_classes(tmp_path, count):
    masks = scattered([range(1, count + 1)] * 12)
    photos = [np.uint8(200 * (mask > 0)) for mask in masks]
    with pytest.raises(UserError, match="look like objects"):
        read(write_set(tmp_path / "alike", masks, photos=photos))

    for mask in masks:  # now each number has a shape of its own
        for value in range(1, count + 1):
            rows, columns = np.nonzero(mask == value)
            mask[rows[:value], columns[:value]] = 0
    photos = [np.uint8(200 * (mask > 0)) for mask in masks]
    assert np.array_equal(read(write_set(tmp_path / "shapes", masks, photos=photos))[1], masks)


def names_of_pixels(labels, samples):
    names = np.array([*labels.classes, *["ignored"] * (256 - len(labels.classes))])
    return {Path(s["img_path"]).stem: names[Image.open(s["seg_map_path"])] for s in samples}


COLOURS = np.uint8([(0, 0, 0), (250, 50, 83), (255, 255, 255), (224, 224, 192)])
LABELMAP = "# label:color_rgb:parts:actions\napple:255,255,255::\nbackground:0,0,0::\n"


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
    labels = labels_of("segment", root)
    assert (labels.classes[0], len(labels.train + labels.val)) == ("background", 3)
    for split, name in (("Train", "a"), ("Validation", "b"), ("Test", "c")):
        write(root / f"ImageSets/Segmentation/{split}.txt", name)
    labels = labels_of("segment", root)
    for name, samples in (("a", labels.train), ("b", labels.val)):
        np.testing.assert_equal(names_of_pixels(labels, samples), {name: expected})


def test_a_colour_without_one_name_is_refused(tmp_path):
    save(noise(0), tmp_path / "JPEGImages/a.jpg")
    save(Image.fromarray(COLOURS[blob(0, 1, 2)]), tmp_path / "SegmentationClass/a.png")
    for lines, cause in (("", "colour #fa3253"), ("pear:255,255,255::", "apple and pear one")):
        write(tmp_path / "labelmap.txt", LABELMAP + lines)
        with pytest.raises(UserError, match=cause):
            read_masks([tmp_path])


@pytest.mark.parametrize(
    ("photo", "masks"),
    [
        ("{}.png", ["{}_mask.png", "{}_mask_1.png"]),
        ("{}.jpg", ["{}.png", "{}-GT2.png"]),
        ("images/{}.png", ["masks/{}_mask_1.png", "masks/{}_mask_2.png"]),
    ],
)
def test_masks_in_class_folders_are_left_out_or_joined(tmp_path, photo, masks):
    for seed, name in enumerate(("cyst", "lump")):
        save(noise(seed), tmp_path / "set" / name / photo.format(name))
        for pattern, mask in zip(masks, (blob(0, 255), blob(0, 0, 255)), strict=True):
            save(Image.fromarray(mask), tmp_path / "set" / name / pattern.format(name))
    labels = labels_of("classify", tmp_path / "set")
    assert [Path(each["img_path"]).stem for each in labels.train] == ["cyst", "lump"]
    assert "Left out 4 masks" in labels.notes[0]
    labels = labels_of("segment", tmp_path / "set")
    found = [np.array(Image.open(each["seg_map_path"])) for each in labels.train + labels.val]
    assert np.array_equal(found, [blob(0, 1, 1)] * 2)


def test_photos_that_are_only_named_like_masks_stay(tmp_path):
    for seed, name in enumerate(("a/1.jpg", "a/1.png", "b/2.jpg", "b/2_mask.jpg", "b/3.jpg")):
        save(noise(seed), tmp_path / "set" / name)
    save(Image.new("RGB", (20, 20)), tmp_path / "set/b/3.png")
    labels = labels_of("classify", tmp_path / "set")
    assert len(labels.train + labels.val) == 6


def test_dicom_files_without_a_suffix_keep_their_whole_names(tmp_path):
    pydicom = pytest.importorskip("pydicom")
    scan = pydicom.data.get_testdata_file("CT_small.dcm", download=False)
    for name in ("1.2.5", "1.2.6"):
        save(Image.fromarray(blob(0, 255)).resize((128, 128), 0), tmp_path / f"{name}_mask.png")
        write(tmp_path / f"{name}.txt", "0 .5 .5 .2 .2")
        shutil.copy(scan, tmp_path / name)
    _, (samples,) = read_masks([tmp_path])
    assert [Path(s["seg_map_path"]).name for s in samples] == ["1.2.5_mask.png", "1.2.6_mask.png"]
    _, samples = read_boxes(tmp_path, left_out=lambda path: path.suffix == ".png")
    assert [len(sample["instances"]) for sample in samples] == [1, 1]
    table = read_class_table(write(tmp_path / "t.csv", "1.2.5,a\n1.2.6,b"))
    assert table == {tmp_path / "1.2.5": "a", tmp_path / "1.2.6": "b"}


def test_predicted_masks_hold_the_codes_that_were_trained_on(tmp_path):
    pytest.importorskip("mmseg")
    root = write_set(tmp_path / "set", [blob(0, 10, 20, 80)] * 3, no_data=0)
    start = Path(__file__).parents[1] / "migrations/released/v2/start.safetensors"
    run = tmp_path / "run"
    cmtmae_mm.finetune("segment", start, root, work_dir=run, epochs=1, image_size=32)
    model = cmtmae_mm.load_model(run)
    assert model.classes == ["10", "20", "80"]
    masks = cmtmae_mm.predict(run, root / "images", tmp_path / "out")
    names = np.array(model.classes)[model(root / "images/00.png").mask]
    assert np.array_equal(Image.open(masks / "00.png"), names.astype(int))
