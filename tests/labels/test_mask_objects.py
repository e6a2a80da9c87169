"""Masks that number single objects are told from masks of classes."""

import numpy as np
import pytest

from cmtmae_mm import UserError
from tests.finetuning.labelled import write
from tests.labels.reading import read_set, write_set


def scattered(value_lists, side=8):
    """Returns a mask for each list, with each value as a square in a random cell of a grid."""
    random = np.random.default_rng(0)
    masks = []
    for values in value_lists:
        cells = np.zeros(side**2, np.uint16)
        cells[random.choice(side**2, len(values), replace=False)] = values
        masks.append(np.kron(cells.reshape(side, side), np.pad(np.ones((3, 3), np.uint16), 1)))
    return masks


@pytest.mark.parametrize("counts", [(2, 6, 3, 0, 5), (30, 41, 55), (200, 230, 254), (300, 300)])
def test_objects_are_one_foreground_in_training_and_later(tmp_path, counts):
    masks = scattered([range(1, count + 1) for count in counts], side=20)
    scheme, numbers = read_set(write_set(tmp_path / "train", masks))
    assert scheme.classes == ["background", "foreground"]
    assert np.array_equal(numbers, np.array(masks) > 0)
    later = scattered([[7, 900]])
    assert np.array_equal(read_set(write_set(tmp_path / "val", later), scheme)[1][0], later[0] > 0)


@pytest.mark.parametrize(
    "values", [[range(1, 13)] * 6, [range(1, 7)] * 8, [range(n, n + 4) for n in range(1, 21, 4)]]
)
def test_values_that_may_be_objects_are_refused_until_names_decide(tmp_path, values):
    masks = scattered(values)
    with pytest.raises(UserError, match="look like objects"):
        read_set(write_set(tmp_path, masks))
    write(tmp_path / "classes.txt", "cell")
    scheme, numbers = read_set(tmp_path)
    assert scheme.classes == ["background", "cell"]
    assert np.array_equal(numbers, np.array(masks) > 0)
    write(tmp_path / "classes.txt", "\n".join(f"c{n}" for n in range(np.max(masks) + 1)))
    assert np.array_equal(read_set(tmp_path)[1], masks)


def test_classes_of_one_piece_are_told_by_their_look_or_their_place(tmp_path):
    masks = scattered([range(1, count) for count in (9, 14, 16, 20)])
    photos = [(12 * mask).astype(np.uint8) for mask in masks]
    assert np.array_equal(read_set(write_set(tmp_path / "look", masks, photos=photos))[1], masks)
    organs = scattered([range(1, 16)]) * 5
    assert np.array_equal(read_set(write_set(tmp_path / "place", organs))[1], organs)
    pieces = scattered([[*range(1, count)] * 2 for count in (9, 14, 16, 20)])
    assert np.array_equal(read_set(write_set(tmp_path / "pieces", pieces))[1], pieces)


@pytest.mark.parametrize("count", [3, 4])
def test_a_few_alike_things_in_each_photo_are_no_classes(tmp_path, count):
    masks = scattered([range(1, count + 1)] * 12)
    photos = [np.uint8(200 * (mask > 0)) for mask in masks]
    with pytest.raises(UserError, match="look like objects"):
        read_set(write_set(tmp_path / "alike", masks, photos=photos))

    for mask in masks:  # now each number has a shape of its own
        for value in range(1, count + 1):
            rows, columns = np.nonzero(mask == value)
            mask[rows[:value], columns[:value]] = 0
    photos = [np.uint8(200 * (mask > 0)) for mask in masks]
    assert np.array_equal(read_set(write_set(tmp_path / "shapes", masks, photos=photos))[1], masks)
