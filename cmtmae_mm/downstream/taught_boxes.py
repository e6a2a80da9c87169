"""Which of a teacher's boxes become labels."""

from collections import Counter, defaultdict
from itertools import chain

import numpy as np

from cmtmae_mm.data.labels.boxes import has_masks
from cmtmae_mm.data.labels.samples import Labels

SCORES = 0.25, 0.7  # a box never counts below the first, and always from the second


def taught_boxes(
    found: dict[int, list[dict]], classes: list[str], real: Labels
) -> dict[int, list[dict]]:
    """Within those limits, each class keeps as many boxes for a photo as the real labels have."""
    numbers, scores = list(map(real.classes.index, classes)), defaultdict(list)
    for box in chain(*found.values()):
        scores[box["label"]].append(box["score"])
    counts = Counter(each["bbox_label"] for sample in real.samples for each in sample["instances"])
    least, masks = {}, has_masks(real.samples)
    for label, own in scores.items():
        wanted = round(counts[numbers[label]] * len(found) / len(real.samples))
        least[label] = np.clip(min(sorted(own)[::-1][:wanted], default=1), *SCORES)

    def is_kept(box: dict) -> bool:
        sides = np.subtract(box["box"][2:], box["box"][:2])
        return box["score"] >= least[box["label"]] and sides.min() >= 1

    def instance(box: dict) -> dict:
        own = {"bbox": box["box"], "bbox_label": numbers[box["label"]], "ignore_flag": 0}
        return own | ({"mask": box["mask"]} if masks else {})

    return {photo: list(map(instance, filter(is_kept, own))) for photo, own in found.items()}
