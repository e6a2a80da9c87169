"""Pictures of each class, in which `finetune` looks for classes that mirroring would mix."""

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from random import Random
from typing import NamedTuple

import numpy as np

from cmtmae_mm.data.decode import read_pixels, read_whole
from cmtmae_mm.labels.holdout import classes_in
from cmtmae_mm.labels.samples import Sample
from cmtmae_mm.tasks.tiles import Rectangle
from cmtmae_mm.weights.spec import EncoderSpec

ALL_VIEWS = 400  # about so many are taken, within the limits below for each class
FEWEST_OF_CLASS, MOST_OF_CLASS = 30, 100
MOST_IN_PHOTO = 4  # of one class
# The label of a photo without any. NO_LABEL - n is that of places opposite to class n.
NO_LABEL = -1

RegionsByLabel = dict[int, list[Rectangle]]


class View(NamedTuple):
    labels: set[int]
    pixels: np.ndarray  # (height, width, bands)
    # Its centre's offset from the photo's, then its width and height, in shares of the photo.
    place: tuple[float, float, float, float] = (0, 0, 1, 1)
    is_input: bool = False  # whether it is a whole photo at the size of the model's input

    def mirrored(self) -> "View":
        x, y, width, height = self.place
        return self._replace(pixels=self.pixels[:, ::-1], place=(-x, y, width, height))


def photo_views(samples: list[Sample], classes: int, spec: EncoderSpec) -> Iterator[View]:
    """Yields a seeded choice of whole photos, which has enough of each class."""
    wanted = _wanted_of_class(classes)
    counts = Counter[int]()
    for sample in _shuffled(samples):
        labels = classes_in(sample) or {NO_LABEL}
        if any(counts[label] < wanted for label in labels):
            counts.update(labels)
            pixels = read_whole(Path(sample["img_path"]), spec.image_size, spec.reading)
            yield View(labels, pixels.numpy(), is_input=True)


def object_views(
    samples: list[Sample],
    classes: int,
    spec: EncoderSpec,
    regions_in: Callable[[Sample], RegionsByLabel],
    background: int | None = None,
    most_photos: int | None = None,
) -> Iterator[View]:
    """Yields a seeded choice of objects at their own size, which has enough of each class."""
    wanted = _wanted_of_class(classes)
    counts = Counter[int]()
    for sample in _shuffled(samples)[:most_photos]:
        regions = regions_in(sample)
        labels = sorted(label for label in regions if counts[label] < wanted)
        if not labels:
            continue
        photo = read_pixels(Path(sample["img_path"]), spec.reading)
        objects = [region for label in regions if label != background for region in regions[label]]
        for label in labels:
            for region in regions[label][:MOST_IN_PHOTO]:
                counts[label] += 1
                yield from _object_and_opposite(photo, region, label, [*regions[label], *objects])


def _wanted_of_class(classes: int) -> int:
    return min(max(ALL_VIEWS // classes, FEWEST_OF_CLASS), MOST_OF_CLASS)


def _shuffled(samples: list[Sample]) -> list[Sample]:
    return Random(0).sample(samples, len(samples))


def _object_and_opposite(
    photo: np.ndarray, region: Rectangle, label: int, labelled: list[Rectangle]
) -> Iterator[View]:
    """Yields an object, and the place opposite to it unless something there is `labelled`.

    Where only the left one of two like things has a label, the right one is such a place.
    """
    width = photo.shape[1]
    opposite = region._replace(left=width - region.right, right=width - region.left)
    if not (region.of(photo).size and opposite.of(photo).size):
        return
    yield _view(photo, region, label)
    x = (opposite.left + opposite.right) / 2
    y = (opposite.top + opposite.bottom) / 2
    if not any(left <= x <= right and top <= y <= bottom for left, top, right, bottom in labelled):
        yield _view(photo, opposite, NO_LABEL - label)


def _view(photo: np.ndarray, region: Rectangle, label: int) -> View:
    height, width = photo.shape[:2]
    left, top, right, bottom = np.divide(region, (width, height, width, height)).tolist()
    place = (left + right - 1) / 2, (top + bottom - 1) / 2, right - left, bottom - top
    return View({label}, region.of(photo), place)
