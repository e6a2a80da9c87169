"""Pictures of each class: whole photos, or the boxes and regions in them."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from random import Random
from typing import NamedTuple

import cv2
import numpy as np

from cmtmae_mm.data.decode import read_pixels, read_stored, read_whole
from cmtmae_mm.data.labels.samples import IGNORED, Sample
from cmtmae_mm.data.labels.split import classes_in
from cmtmae_mm.downstream.tiling.windows import Window
from cmtmae_mm.weights.spec import EncoderSpec

ALL_VIEWS, CLASS_VIEWS = 400, (30, 100)  # about so many in all, within these limits for a class
PHOTO_VIEWS = 4  # of one class in one photo
MOST_MASKS = 100
# The label of a photo without any. NO_CLASS - n is that of places opposite to objects of class n.
NO_CLASS = -1


class View(NamedTuple):
    labels: set[int]
    pixels: np.ndarray  # (height, width, bands)
    # Its centre's offset from the photo's, then its width and height, in shares of the photo.
    place: tuple[float, float, float, float] = (0, 0, 1, 1)

    def mirrored(self) -> "View":
        x, y, width, height = self.place
        return View(self.labels, self.pixels[:, ::-1], (-x, y, width, height))


def views_of(samples: list[Sample], classes: int, spec: EncoderSpec) -> Iterator[View]:
    """Views from a seeded choice of the photos, which has enough of each class.

    Whole photos get the input size of `spec`, and objects keep their own.
    """
    wanted, counts = np.clip(ALL_VIEWS // classes, *CLASS_VIEWS), Counter[int]()
    samples = Random(0).sample(samples, len(samples))
    for sample in samples[:MOST_MASKS] if "seg_map_path" in samples[0] else samples:
        path = Path(sample["img_path"])
        if "gt_label" in sample:
            labels = classes_in(sample) or {NO_CLASS}
            if any(counts[label] < wanted for label in labels):
                counts.update(labels)
                yield View(labels, read_whole(path, spec.image_size, spec.reading).numpy())
            continue
        is_mask = "seg_map_path" in sample
        regions = _regions(sample) if is_mask else _boxes(sample)
        labels = {label for label in regions if counts[label] < wanted}
        if not labels:
            continue
        photo = read_pixels(path, spec.reading)
        objects = [found for label, found in regions.items() if label > 0 or not is_mask]
        for label in sorted(labels):
            labelled = [*regions[label], *chain(*objects)]
            for window in regions[label][:PHOTO_VIEWS]:
                counts[label] += 1
                yield from _object_views(photo, window, label, labelled)


def _boxes(sample: Sample) -> dict[int, list[Window]]:
    by_label: dict[int, list[Window]] = {}
    for instance in sample["instances"]:
        window = Window(*(max(0, round(value)) for value in instance["bbox"]))
        if not instance["ignore_flag"]:
            by_label.setdefault(instance["bbox_label"], []).append(window)
    return by_label


def _regions(sample: Sample) -> dict[int, list[Window]]:
    """The boxes around each class's connected regions in the mask, the largest first."""
    mask, by_label = np.asarray(read_stored(Path(sample["seg_map_path"]))), {}
    for label in np.flatnonzero(np.bincount(mask.ravel())[:IGNORED]).tolist():
        regions = cv2.connectedComponentsWithStats((mask == label).view(np.uint8))[2][1:].tolist()
        regions.sort(key=lambda region: -region[cv2.CC_STAT_AREA])
        by_label[label] = [
            Window(x, y, x + width, y + height) for x, y, width, height, _ in regions
        ]
    return by_label


def _object_views(
    photo: np.ndarray, window: Window, label: int, labelled: list[Window]
) -> Iterator[View]:
    """An object, and the place opposite to it unless something there is `labelled`.

    Where only the left one of two like things has a label, the right one is such a place.
    """
    width = photo.shape[1]
    opposite = Window(width - window.right, window.top, width - window.left, window.bottom)
    if not (window.of(photo).size and opposite.of(photo).size):
        return
    yield _view(photo, window, label)
    x, y = (opposite.left + opposite.right) / 2, (opposite.top + opposite.bottom) / 2
    if not any(left <= x <= right and top <= y <= bottom for left, top, right, bottom in labelled):
        yield _view(photo, opposite, NO_CLASS - label)


def _view(photo: np.ndarray, window: Window, label: int) -> View:
    height, width = photo.shape[:2]
    left, top, right, bottom = np.divide(window, (width, height, width, height)).tolist()
    place = (left + right - 1) / 2, (top + bottom - 1) / 2, right - left, bottom - top
    return View({label}, window.of(photo), place)
