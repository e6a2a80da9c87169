"""Photos that are far larger than those of training."""

import numpy as np
import pytest
from PIL import Image

import cmtmae_mm
from cmtmae_mm.serve.predict import Model
from cmtmae_mm.serve.predictor import Predictor
from cmtmae_mm.serve.scenes import SceneProbe
from cmtmae_mm.tasks.tiles import NOTHING, Findings, Rectangle
from cmtmae_mm.weights.model_file import read_model
from tests.finetuning import labelled
from tests.finetuning.labelled import HEIGHT, WIDTH
from tests.finetuning.tuning import VAL

SIDE = 10  # of a scene, in photos. Shrunk whole, its objects have two or three pixels


def scene_of(places):
    """A scene with one object in each of these photos, and the objects' boxes."""
    scene, boxes = Image.new("RGB", (SIDE * WIDTH, SIDE * HEIGHT), (128, 128, 128)), []
    for place in places:
        corner = WIDTH * (place % SIDE), HEIGHT * (place // SIDE)
        objects = VAL[f"p0{place % 4}"]
        scene.paste(labelled.draw(objects), corner)
        boxes.append(np.add(objects[0][1], corner * 2))
    return scene, np.array(boxes)


def is_drawn(mask, box):
    """The mask covers the box, and spills little around it."""
    x, y, u, v = box
    inside, around = mask[y:v, x:u], mask[max(0, y - 20) : v + 20, max(0, x - 20) : u + 20]
    return inside.mean() > 0.7 and around.sum() < 2 * inside.size


def share_found(result, boxes):
    if hasattr(result, "mask"):
        return np.mean([is_drawn(result.mask, box) for box in boxes])
    errors = np.abs(boxes[:, None] - result.boxes).max(2)
    return np.mean((errors < (boxes[:, 2:3] - boxes[:, :1]) / 2).any(1))


@pytest.mark.parametrize("task", ["segment", "detect"])
@pytest.mark.parametrize("places", [range(0, SIDE**2, 3), [14]])
def test_the_objects_of_a_wide_scene_are_found(tuned, warnings, task, places):
    scene, boxes = scene_of(places)
    assert share_found(cmtmae_mm.load_model(tuned(task) / "run")(scene), boxes) >= 0.75
    assert f"as with --tile {HEIGHT}x{WIDTH}" in warnings()
    assert share_found(cmtmae_mm.load_model(tuned(task) / "run", tile="off")(scene), boxes) < 0.3


@pytest.mark.parametrize("task", ["segment", "detect"])
def test_a_photo_of_higher_resolution_stays_whole(tuned, task):
    default, whole = (cmtmae_mm.load_model(tuned(task) / "run", tile=t) for t in (None, "off"))
    for name, times in (("p00", 2), ("p01", 3), ("p02", 6)):
        photo = labelled.draw(VAL[name]).resize((times * WIDTH, times * HEIGHT))
        np.testing.assert_equal(default(photo)._asdict(), whole(photo)._asdict())


@pytest.mark.parametrize(
    ("blot", "in_tile", "score", "expected"),
    [(40, 20, 0.9, True), (24, 20, 0.9, False), (40, 20, 0.6, False), (40, 0, 0.9, False)],
)
def test_a_small_object_that_was_drawn_too_large_shows_a_scene(blot, in_tile, score, expected):
    def square(side, filled, score):
        labels = np.full((side, side), NOTHING)
        labels[side - filled :, side - filled :] = 1
        return Findings(labels, np.full((side, side), score))

    starts = range(0, 200, 50)
    rows = [[Rectangle(x, y, x + 50, y + 50) for x in starts] for y in starts]
    probe = SceneProbe(square(200, blot, 0.7), rows)
    assert probe.tile_to_check == rows[-1][-1]
    assert probe.was_smeared(rows[-1][-1], square(50, in_tile, score)) == expected
    assert SceneProbe(square(200, 60, 0.7), rows).tile_to_check is None


def test_a_model_file_without_sizes_names_the_option(tuned, warnings):
    older = read_model(tuned("detect") / "run")._replace(photo_sizes=None)
    scene, boxes = scene_of([14])
    assert share_found(Model(Predictor.of(older))(scene), boxes) == 0
    assert "give their size as --tile" in warnings()
