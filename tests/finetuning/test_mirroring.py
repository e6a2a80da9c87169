"""Photos are mirrored in training, unless that would mix their classes."""

import numpy as np
import pytest
from PIL import Image

from cmtmae_mm.finetuning import plan
from cmtmae_mm.finetuning.mirroring import mixed_by_mirroring
from cmtmae_mm.labels.masks import with_mask
from cmtmae_mm.tasks import TASKS
from cmtmae_mm.tasks.config_parts import ModelChoices
from cmtmae_mm.weights.starts import read_start
from tests.finetuning import labelled

SIDE = 28
ROWS, COLUMNS = np.indices((SIDE, SIDE))
LEFT, RIGHT = [2, 8, 10, 20], [18, 8, 26, 20]  # boxes


@pytest.fixture
def random():
    return np.random.default_rng(0)


def stripes(random, lean, tint=(1, 1, 1)):
    waves = np.sin((ROWS + lean * COLUMNS) / random.uniform(1, 2) + random.uniform(0, 7))
    grey = 120 + random.uniform(40, 90) * waves + random.normal(0, 8, waves.shape)
    return (grey[..., None] * tint).clip(0, 255).astype(np.uint8)


def blocks(random, *boxes_and_colours):
    pixels = random.integers(0, 60, (SIDE, SIDE, 3), np.uint8)
    for (left, top, right, bottom), colour in boxes_and_colours:
        pixels[top:bottom, left:right] += np.uint8(colour)
    return pixels


@pytest.fixture
def mixed(encoder, tmp_path):
    """Asks about photos, each of which is given as its pixels and its labels."""

    def ask(photos, classes=("a", "b", "c"), task="classify"):
        samples = []
        for number, (pixels, labels) in enumerate(photos):
            path = labelled.save(Image.fromarray(pixels), tmp_path / f"{number}.png")
            sample = {"img_path": str(path)}
            is_mask = isinstance(labels, np.ndarray)
            samples.append(with_mask(sample, labels, tmp_path) if is_mask else sample | labels)
        spec = read_start(encoder).spec.on_grid((2, 2))
        choices = ModelChoices(spec, spec.image_size, frozen_blocks=0, head_width=8)
        views = TASKS[task](list(classes)).views(samples, spec)
        return mixed_by_mirroring(list(classes), views, str(encoder), choices)

    return ask


def test_mirror_images_are_learnt_with_default_options(encoder, cmtmae, refused, tmp_path, random):
    for number in range(24):
        name, box = ("port", LEFT) if number % 2 else ("starboard", RIGHT)
        photo = Image.fromarray(blocks(random, (box, 190)))
        labelled.save(photo, tmp_path / f"set/{name}/{number}.png")
    command = "finetune", "classify", encoder, "--train", tmp_path / "set", "--epochs", 16
    command += "--batch-size", 4, "--image-size", SIDE, "--work-dir"
    shown = cmtmae(*command, tmp_path / "run")
    assert "mirroring would mix port and starboard" in shown
    assert "Top-1 100.0" in shown
    assert "--no-flip was False" in refused(*command, tmp_path / "run", "--no-flip")


def test_a_missed_pair_is_hinted_at_afterwards(encoder, cmtmae, tmp_path, random, monkeypatch):
    monkeypatch.setattr(plan, "mixed_by_mirroring", lambda *_: None)
    for number in range(8):
        photo = Image.fromarray(blocks(random, ([LEFT, RIGHT][number % 2], 190)))
        labelled.save(photo, tmp_path / f"set/{number % 2}/{number}.png")
    command = "finetune", "classify", encoder, "--train", tmp_path / "set", "--epochs", 1
    assert "add --no-flip" in cmtmae(*command, "--work-dir", tmp_path / "mirrored")
    assert "--no-flip" not in cmtmae(*command, "--work-dir", tmp_path / "plain", "--no-flip")
    configs = [(tmp_path / run / "config.py").read_text() for run in ("mirrored", "plain")]
    assert ["RandomFlip" in text for text in configs] == [True, False]


@pytest.mark.parametrize(
    ("leans", "tints", "expected"),
    [
        ((-1, 0, 1), (1, 1, 1), "a and c"),
        ((-1, 0, 1), (1, 1, (1, 0, 0)), None),  # the colour tells them apart
        ((1, 1, 1), (1, 1, 1), None),  # all lean the same way
        ((0, 0, 0), (1, 1, 1), None),
    ],
)
def test_only_classes_that_differ_by_their_side_are_found(mixed, random, leans, tints, expected):
    photos = [
        (stripes(random, leans[label], np.ones(3) * tints[label]), {"gt_label": label})
        for label in [0, 1, 2] * 8
    ]
    assert mixed(photos) == expected


def test_a_label_is_compared_with_the_photos_that_lack_it(mixed, random):
    photos = [(stripes(random, lean), {"gt_label": [1] * (lean > 0)}) for lean in [-1, 1] * 8]
    assert mixed(photos) == "b and what is unlabelled"


def test_names_decide_where_the_photos_are_too_few(mixed, random):
    photos = [(stripes(random, 0), {"gt_label": label}) for label in (0, 1)]
    assert mixed(photos, ["Left eye", "Right eye"]) == "Left eye and Right eye"
    assert mixed(photos, ["cleft", "bright"]) is None


def as_boxes(boxes):
    instances = [dict(bbox=box, bbox_label=label, ignore_flag=0) for label, box in boxes.items()]
    return {"instances": instances}


def as_mask(boxes):
    mask = np.zeros((SIDE, SIDE), np.uint8)
    for label, (left, top, right, bottom) in boxes.items():
        mask[top:bottom, left:right] = label
    return mask


FORMS = {"detect": as_boxes, "segment": as_mask}


@pytest.mark.parametrize("task", FORMS)
@pytest.mark.parametrize(
    ("right_colour", "boxes", "is_mixed"),
    [
        (190, {1: LEFT, 2: RIGHT}, True),
        (190, {1: LEFT}, True),  # its twin on the right is background
        ((190, 0, 0), {1: LEFT, 2: RIGHT}, False),
        (0, {1: LEFT}, False),
    ],
)
def test_like_objects_that_differ_by_their_place(
    mixed, random, task, right_colour, boxes, is_mixed
):
    photos = [
        (blocks(random, (LEFT, 190), (RIGHT, right_colour)), FORMS[task](boxes)) for _ in range(10)
    ]
    assert bool(mixed(photos, task=task)) == is_mixed


@pytest.mark.parametrize("task", FORMS)
def test_objects_that_face_two_ways_anywhere(mixed, random, task):
    photos = []
    for first, second in [(LEFT, RIGHT), (RIGHT, LEFT)] * 6:
        mask = as_mask({1: first, 2: second})[..., None]
        pixels = (mask == 1) * stripes(random, -1) + (mask == 2) * stripes(random, 1)
        photos.append((pixels, FORMS[task]({1: first, 2: second})))
    assert mixed(photos, task=task) == "b and c"
