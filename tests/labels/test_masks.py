"""What the values in masks mean, in training and for a trained model."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFilter

import cmtmae_mm
from cmtmae_mm import UserError
from cmtmae_mm.labels.boxes import read_boxes
from cmtmae_mm.labels.class_table import read_class_table
from cmtmae_mm.labels.masks import read_masks
from cmtmae_mm.labels.samples import ModelClasses
from cmtmae_mm.viz.masks import palette_image
from tests.finetuning.labelled import save, write
from tests.labels.reading import blob, noise, read_set, save_and_read_masks, write_set
from tests.support import ROOT


def indexed(mask, palette):
    image = Image.fromarray(mask)
    image.putpalette(palette)
    return image


WHITE = Image.fromarray(blob(0, 255))
TWO_CLASSES = {
    "numbers": [blob(0, 1)],
    "white": [WHITE],
    "one bit": [WHITE.convert("1")],
    "RGB": [WHITE.convert("RGB")],
    "16 bits": [blob(0, 65535, dtype=np.uint16)],
    "alpha": [Image.merge("LA", [Image.new("L", WHITE.size, 255), WHITE])],
    "white first": [indexed(blob(1, 0), [255] * 3 + [0] * 3)],
    "palette": [palette_image(blob(0, 1))],
    "two tools": [blob(0, 1), WHITE],
    "palette and RGB": [palette_image(blob(0, 1)), palette_image(blob(0, 1)).convert("RGB")],
    "two palettes": [indexed(blob(0, 1), [0, 0, 0, 9, 0, 0]), indexed(blob(1, 0), [9] + [0] * 5)],
}


@pytest.mark.parametrize("name", TWO_CLASSES)
def test_two_classes_in_any_form(tmp_path, name):
    scheme, masks = save_and_read_masks(tmp_path, *TWO_CLASSES[name])
    assert len(scheme.classes) == 2
    assert all(np.array_equal(mask, blob(0, 1)) for mask in masks)


@pytest.mark.parametrize(("radius", "suffix"), [(0.4, "png"), (2, "png"), (0, "jpg"), (1, "jpg")])
def test_soft_edges_mean_two_classes(tmp_path, radius, suffix):
    soft = WHITE.rotate(20).filter(ImageFilter.GaussianBlur(radius))
    scheme, (mask,) = save_and_read_masks(tmp_path, soft, suffix=suffix)
    assert scheme.classes == ["background", "foreground"]
    assert (mask != (np.array(WHITE.rotate(20)) > 0)).mean() < 0.01


@pytest.mark.parametrize(
    ("stored", "numbers", "classes", "said"),
    [
        ((0, 1, 255), (0, 1, 255), 2, "255 is ignored"),
        ((0, 2, 5), (0, 2, 5), 6, "class numbers"),
        ((0, 128, 255), (0, 1, 2), 3, "none is ignored"),
    ],
)
def test_what_255_means_is_said(tmp_path, stored, numbers, classes, said):
    scheme, (mask,) = save_and_read_masks(tmp_path, blob(*stored))
    assert np.array_equal(mask, blob(*numbers))
    assert len(scheme.classes) == classes
    assert said in scheme.note


def test_masks_without_classes_are_refused(tmp_path):
    colours = Image.fromarray(np.stack([blob(0, 255, 0), blob(0, 0, 255), blob(0)], -1))
    for mask, cause in ((blob(0), "one class"), (colours.filter(ImageFilter.BLUR), "smoothing")):
        with pytest.raises(UserError, match=cause):
            save_and_read_masks(tmp_path, mask)


def cracked(width, *greys):
    mask = Image.fromarray(blob(0, 255))
    pen = ImageDraw.Draw(mask)
    for index, grey in enumerate(greys):
        pen.line([30 + 10 * index, 2, 50 + 10 * index, 45], grey, width)
    return mask


@pytest.mark.parametrize("width", [1, 2, 4])
@pytest.mark.parametrize("greys", [[128], [40], [85, 170]])
def test_a_thin_class_is_no_soft_edge(tmp_path, width, greys):
    stored = cracked(width, *greys)
    scheme, (mask,) = save_and_read_masks(tmp_path, stored)
    assert np.array_equal(np.array([0, *greys, 255])[mask], stored)
    assert len(scheme.classes) == 2 + len(greys)


@pytest.mark.parametrize("width", [1, 2, 4, 12])
def test_three_levels_in_a_jpeg_are_refused(tmp_path, width):
    with pytest.raises(UserError, match="save them as PNG"):
        save_and_read_masks(tmp_path, cracked(width, 128), suffix="jpg")


def test_a_smoothed_thin_class_is_refused(tmp_path):
    with pytest.raises(UserError, match="without smoothing"):
        save_and_read_masks(tmp_path, cracked(4, 128).filter(ImageFilter.GaussianBlur(0.6)))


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
    scheme, (mask,) = read_set(write_set(tmp_path, [blob(*stored, dtype=dtype)], no_data))
    assert (scheme.classes, mask.tolist()) == (classes.split(), blob(*numbers).tolist())
    _, (again,) = read_set(tmp_path, scheme)
    assert np.array_equal(again, mask)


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
    scheme, _ = save_and_read_masks(tmp_path, blob(*trained))
    save(Image.fromarray(blob(*scored)), tmp_path / "masks/0.png")
    _, (mask,) = read_set(tmp_path, trained=scheme)
    assert np.array_equal(mask, blob(*numbers))


@settings(max_examples=15)
@given(st.sets(st.integers(1, 254), min_size=3, max_size=3), st.permutations(range(4)))
def test_any_part_of_the_codes_means_what_it_did_in_training(tmp_path_factory, codes, order):
    values = [0, *sorted(codes)]
    scheme, _ = read_set(write_set(tmp_path_factory.mktemp("train"), [blob(*values)], no_data=0))
    assert scheme.classes == [str(code) for code in sorted(codes)]
    part = [values[index] for index in order[:2]]
    _, (mask,) = read_set(
        write_set(tmp_path_factory.mktemp("val"), [blob(*part)], no_data=0), scheme
    )
    names = dict(enumerate(scheme.classes)) | {255: "0"}
    assert np.array_equal(np.vectorize(names.get)(mask).astype(int), blob(*part))


@pytest.mark.parametrize("trained", [(10, 20, 80), (10, 40, 80)])
def test_another_code_is_another_class(tmp_path, trained):
    scheme, _ = read_set(write_set(tmp_path / "train", [blob(*trained)]))
    with pytest.raises(UserError, match="class 60, which the model lacks"):
        read_set(write_set(tmp_path / "val", [blob(10, 60, 80)]), scheme)


def test_a_model_that_took_codes_for_class_numbers_still_does(tmp_path):
    record = {"values": [10, 20, 80], "numbers": [10, 20, 80], "by_colour": False}
    model = ModelClasses([str(number) for number in range(81)], record)
    write(tmp_path / "named/class_names.txt", "tree\nshrub\nwater")
    for name, values in (("named", (10, 20, 80)), ("other", (10, 20, 30))):
        root = write_set(tmp_path / name, [blob(*values)])
        scheme, _ = read_masks([root], known=model)
        assert np.array_equal(scheme.read(root / "masks/00.tif"), blob(*values))


def test_masks_that_disagree_on_no_data_are_both_named(tmp_path):
    sets = [write_set(tmp_path / str(tag), [blob(0, 1, 2)], tag) for tag in (0, None)]
    with pytest.raises(UserError, match=r"0 is no data in .*/0/masks.* a class in .*/None/masks"):
        read_masks(sets)


def mask_files(samples):
    return [Path(sample["seg_map_path"]).name for sample in samples]


def test_masks_beside_photos_with_names_and_exif(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    save(Image.new("RGB", (48, 64)), tmp_path / "a.jpg", exif=exif)
    save(Image.new("RGB", (64, 48)), tmp_path / "b.png")
    for name in ("a.png", "b_mask.png"):
        save(WHITE, tmp_path / name)
    write(tmp_path / "classes.txt", "\ufeffwall\r\ncrack\r\n")
    scheme, (samples,) = read_masks([tmp_path])
    assert scheme.classes == ["wall", "crack"]
    assert mask_files(samples) == ["a.png", "b_mask.png"]
    assert [sample["turned"] for sample in samples] == [True, False]
    save(WHITE.transpose(Image.Transpose.TRANSPOSE), tmp_path / "a.png")
    with pytest.raises(UserError, match=r"a\.png is for 48x64 .* EXIF"):
        read_masks([tmp_path])
    (tmp_path / "a.png").unlink()
    with pytest.raises(UserError, match=r"a\.jpg has no mask"):
        read_masks([tmp_path])


def test_dicom_files_without_a_suffix_keep_their_whole_names(tmp_path):
    pydicom = pytest.importorskip("pydicom")
    scan = pydicom.data.get_testdata_file("CT_small.dcm", download=False)
    for name in ("1.2.5", "1.2.6"):
        save(Image.fromarray(blob(0, 255)).resize((128, 128), 0), tmp_path / f"{name}_mask.png")
        write(tmp_path / f"{name}.txt", "0 .5 .5 .2 .2")
        shutil.copy(scan, tmp_path / name)
    _, (samples,) = read_masks([tmp_path])
    assert mask_files(samples) == ["1.2.5_mask.png", "1.2.6_mask.png"]
    _, samples = read_boxes(tmp_path, left_out=lambda path: path.suffix == ".png")
    assert [len(sample["instances"]) for sample in samples] == [1, 1]
    table = read_class_table(write(tmp_path / "t.csv", "1.2.5,a\n1.2.6,b"))
    assert table == {tmp_path / "1.2.5": "a", tmp_path / "1.2.6": "b"}


def test_predicted_masks_hold_the_codes_that_were_trained_on(tmp_path):
    pytest.importorskip("mmseg")
    root = write_set(tmp_path / "set", [blob(0, 10, 20, 80)] * 3, no_data=0)
    start = ROOT / "tests/migrations/released/v2/start.safetensors"
    run = tmp_path / "run"
    cmtmae_mm.finetune("segment", start, root, work_dir=run, epochs=1, image_size=32)
    model = cmtmae_mm.load_model(run)
    assert model.classes == ["10", "20", "80"]
    masks = cmtmae_mm.predict(run, root / "images", tmp_path / "out")
    names = np.array(model.classes)[model(root / "images/00.png").mask]
    assert np.array_equal(Image.open(masks / "00.png"), names.astype(int))


def test_a_later_masks_ignored_pixels_cover_only_the_background(tmp_path):
    save(noise(0), tmp_path / "a.jpg")
    save(Image.fromarray(blob(0, 1, 1, 0)), tmp_path / "a_mask.png")
    save(Image.fromarray(blob(0, 2, 255, 255)), tmp_path / "a_mask_1.png")
    _, (mask,) = read_set(tmp_path)
    assert np.array_equal(mask, blob(0, 2, 1, 255))
