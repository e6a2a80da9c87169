"""Labels as people have them."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFilter

from cmtmae_mm import UserError
from cmtmae_mm.labels.boxes import read_boxes
from cmtmae_mm.labels.class_table import read_class_table
from cmtmae_mm.labels.classes import read_classes
from cmtmae_mm.labels.masks import read_masks
from cmtmae_mm.labels.split import hold_out, without
from cmtmae_mm.viz.masks import palette_image
from tests.finetuning import labelled
from tests.finetuning.labelled import save, write
from tests.support import shared

TABLES = [
    'path,label\nsub/a.png,cat\n"b, c.png",chien é\n',
    "\ufeffLabel;File\r\ncat;sub\\a.png\r\n;\r\nchien é ;b, c.png\r\n",
    "sep=;\nMy photos;;\nid;image;class;note\n1;sub/a.png;cat;x\n2;b, c.png;chien e\u0301;\n",
    'path,category,label\nsub/a.png,pet,cat\n"b, c.png",pet,chien\u00a0é\n',
    "sub/a.png\tcat\nb, c.png\tchien é\nsub/a.png\tcat",
]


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


def test_validation_may_lack_a_class_but_not_add_one(tmp_path):
    root = labelled.as_classes(tmp_path, labelled.scenes(1))
    (root / "=red/cut.png").write_bytes(b"\x89PNG")
    assert [sample["gt_label"] for sample in read_classes(root, ["0", "=red"]).samples] == [1]
    with pytest.raises(UserError, match="=red, which --train lacks"):
        read_classes(root, ["0", "1"])


@given(st.lists(st.integers(0, 4), min_size=6, max_size=60), st.integers(0, 9))
def test_holding_out_loses_no_sample_and_no_class(labels, seed):
    samples = [{"img_path": str(i), "gt_label": label} for i, label in enumerate(labels)]
    train, val = hold_out(samples, seed)
    assert sorted(int(sample["img_path"]) for sample in train + val) == list(range(len(labels)))
    assert {sample["gt_label"] for sample in train} == set(labels)
    assert without(samples, val) == train


def blob(*levels, dtype=np.uint8):
    """A background of the first level, with a band for each other one."""
    mask = np.full((48, 64), levels[0], dtype)
    for index, level in enumerate(levels[1:]):
        mask[8:40, 8 + 16 * index : 24 + 16 * index] = level
    return mask


def read(tmp_path, *masks, suffix="png"):
    for index, mask in enumerate(masks):
        save(Image.new("RGB", (64, 48)), tmp_path / f"images/{index}.jpg")
        image = mask if isinstance(mask, Image.Image) else Image.fromarray(mask)
        save(image, tmp_path / f"masks/{index}.{suffix}")
    scheme, (samples,) = read_masks([tmp_path])
    return scheme, [scheme.read(Path(sample["seg_map_path"])) for sample in samples]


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
    scheme, masks = read(tmp_path, *TWO_CLASSES[name])
    assert len(scheme.classes) == 2
    assert all(np.array_equal(mask, blob(0, 1)) for mask in masks)


@pytest.mark.parametrize(("radius", "suffix"), [(0.4, "png"), (2, "png"), (0, "jpg"), (1, "jpg")])
def test_soft_edges_mean_two_classes(tmp_path, radius, suffix):
    soft = WHITE.rotate(20).filter(ImageFilter.GaussianBlur(radius))
    scheme, (mask,) = read(tmp_path, soft, suffix=suffix)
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
    scheme, (mask,) = read(tmp_path, blob(*stored))
    assert np.array_equal(mask, blob(*numbers))
    assert len(scheme.classes) == classes
    assert said in scheme.note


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
    assert [(Path(s["seg_map_path"]).name, s["turned"]) for s in samples] == [
        ("a.png", True),
        ("b_mask.png", False),
    ]
    save(WHITE.transpose(Image.Transpose.TRANSPOSE), tmp_path / "a.png")
    with pytest.raises(UserError, match=r"a\.png is for 48x64 .* EXIF"):
        read_masks([tmp_path])
    (tmp_path / "a.png").unlink()
    with pytest.raises(UserError, match=r"a\.jpg has no mask"):
        read_masks([tmp_path])


def test_masks_without_classes_are_refused(tmp_path):
    colours = Image.fromarray(np.stack([blob(0, 255, 0), blob(0, 0, 255), blob(0)], -1))
    for mask, cause in ((blob(0), "one class"), (colours.filter(ImageFilter.BLUR), "smoothing")):
        with pytest.raises(UserError, match=cause):
            read(tmp_path, mask)


def placeless(labels):
    samples = [each | {"img_path": Path(each["img_path"]).name} for each in labels.samples]
    return labels.classes, samples


def test_the_three_formats_give_the_same_samples(tmp_path):
    photos = labelled.scenes(4)
    photos["p00"] += [("=red", [70, 50, 90, 70]), ("=red", [5, 5, 5, 5])]
    coco = read_boxes(labelled.as_coco(tmp_path / "coco", photos))
    assert coco.classes == ["=red", "blue $"]
    assert [each["bbox"] for each in coco.samples[0]["instances"]] == [
        photos["p00"][0][1],
        [70, 50, 80, 64],
    ]
    assert [len(sample["instances"]) for sample in coco.samples] == [2, 1, 1, 1, 0]
    split, yolo = (
        labelled.as_voc(tmp_path / "voc", photos),
        labelled.as_yolo(tmp_path / "y", photos),
    )
    for source in (tmp_path / "coco", split, tmp_path / "voc", yolo, yolo / "images"):
        assert placeless(read_boxes(source)) == placeless(coco)


def test_a_bad_box_names_its_file(tmp_path):
    yolo = labelled.as_yolo(tmp_path / "yolo", photos := labelled.scenes(2))
    for line, cause in {
        "0 40 30 9 9": "pixels",
        "2 .5 .5 .1 .1": "class 2",
        "0 .5 x": "numbers",
    }.items():
        write(yolo / "labels/p01.txt", line)
        with pytest.raises(UserError, match=rf"Line 1 of .*p01\.txt .*{cause}"):
            read_boxes(yolo)
    split = labelled.as_voc(tmp_path / "voc", photos)
    with pytest.raises(UserError, match=r"p01\.xml has the class blue \$"):
        read_boxes(split, ["=red"])
    save(Image.new("RGB", (40, 32)), tmp_path / "voc/JPEGImages/p00.png")
    with pytest.raises(UserError, match=r"p00\.xml is for 80x64"):
        read_boxes(split)
    content = json.loads((coco := labelled.as_coco(tmp_path / "coco", photos)).read_text())
    content["annotations"][1]["category_id"] = 3
    with pytest.raises(UserError, match=r"Annotation 1 in .*boxes\.json has the category_id 3"):
        read_boxes(write(coco, json.dumps(content)))


def test_published_sets_are_read_whole():
    smears = read_boxes(shared("bccd") / "ImageSets/Main/val.txt")
    assert (smears.classes, len(smears.samples)) == (["Platelets", "RBC", "WBC"], 87)
    file = shared("coco") / "annotations/instances_train2017.json"
    photos, content = read_boxes(file), json.loads(file.read_bytes())
    masks = [each["mask"] for sample in photos.samples for each in sample["instances"]]
    assert (len(photos.samples), len(masks)) == (40, len(content["annotations"]))


def test_what_is_not_read_as_a_class_is_said(tmp_path, warnings):
    root = labelled.as_classes(tmp_path / "train", labelled.scenes(2))
    with pytest.raises(UserError, match="splits, not classes"):
        read_classes(tmp_path)
    (root / "=red/moved.png").symlink_to("nowhere.png")
    (root / "blue $").rename(root / "ble\u0301")
    assert read_classes(root).classes == ["=red", "blé"]
    assert "1 broken links" in warnings()


def test_a_rare_object_is_both_trained_on_and_held_out():
    labels = [[0, 1]] * 2 + [[0]] * 10
    samples = [{"instances": [{"bbox_label": label} for label in own]} for own in labels]
    for seed in range(20):
        assert [part.count(samples[0]) for part in hold_out(samples, seed)] == [1, 1]
    assert len(hold_out([{"instances": [{"bbox_label": n}]} for n in range(10)], 0)[1]) == 2


def test_the_names_of_grey_levels_must_match_them(tmp_path):
    names = write(tmp_path / "Classes.TXT", "wall\ncrack\nrust\n")
    assert "128 is crack, 255 is rust" in read(tmp_path, blob(0, 128, 255))[0].note
    assert read(tmp_path, blob(0, 1))[0].classes == ["wall", "crack", "rust"]
    with pytest.raises(UserError, match=r"3 different names, .* 2 classes: 0, 128"):
        read(tmp_path, blob(0, 128))
    read(val := tmp_path / "val", blob(0, 1))
    write(val / "classes.txt", "wall\nrust\ncrack\n")
    with pytest.raises(UserError, match=rf"{names} and .*val/classes\.txt differ"):
        read_masks([tmp_path, val])


def test_each_yolo_folder_has_its_own_names(tmp_path, warnings):
    for day, names in (("1", "cat\ndog"), ("2", "dog\ncat")):
        save(labelled.draw([]), tmp_path / day / "a.png")
        write(tmp_path / day / "a.TXT", "0 .5 .5 .2 .2")
        write(tmp_path / day / "classes.TXT", names)
    save(labelled.draw([]), tmp_path / "2/b.png")
    classes, samples = read_boxes(tmp_path)
    found = [[classes[each["bbox_label"]] for each in s["instances"]] for s in samples]
    assert found == [["cat"], ["dog"], []]
    assert warnings().endswith(f"for lack of a text file: {tmp_path}/2/b.png.")


@pytest.mark.parametrize(
    ("text", "cause"),
    [("names: obj.names", "must be a list"), ("names: [a, b]\nkpt_shape: [1, 2]", "keypoints")],
)
def test_an_unclear_yaml_is_refused(tmp_path, text, cause):
    write(labelled.as_yolo(tmp_path, labelled.scenes(1)) / "data.yaml", text)
    with pytest.raises(UserError, match=cause):
        read_boxes(tmp_path)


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
    content = json.loads((file := labelled.as_coco(tmp_path, labelled.scenes(1))).read_text())
    content[part][0] |= change
    with pytest.raises(UserError, match=cause):
        read_boxes(write(file, json.dumps(content)))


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
