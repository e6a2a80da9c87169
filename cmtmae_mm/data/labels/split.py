"""Keeping the training and the validation samples apart."""

import os
from collections import Counter, defaultdict
from random import Random

from cmtmae_mm.data.labels.samples import Sample
from cmtmae_mm.errors import UserError
from cmtmae_mm.runtime.log import warn

HELD_OUT = 0.2


def hold_out(samples: list[Sample], seed: int) -> tuple[list[Sample], list[Sample]]:
    """A fifth of each class, and never all of one."""
    groups = defaultdict(list)
    for index, (sample, rarest) in enumerate(zip(samples, _rarest_objects(samples), strict=True)):
        groups[sample.get("gt_label", rarest)].append(index)
    random, held = Random(seed), set[int]()
    for group in groups.values():
        held.update(random.sample(group, min(len(group) - 1, max(1, round(HELD_OUT * len(group))))))
    if not held:
        raise UserError("--train has too few photos to hold some out. Add more, or give --val.")
    return [s for i, s in enumerate(samples) if i not in held], [samples[i] for i in sorted(held)]


def _rarest_objects(samples: list[Sample]) -> list[int | None]:
    """Each photo's rarest class. Photos that share theirs with no other are grouped as -1."""
    objects = [{each["bbox_label"] for each in sample.get("instances", ())} for sample in samples]
    photos_with = Counter(label for labels in objects for label in labels)
    rarest = [min(sorted(labels), key=photos_with.__getitem__, default=None) for labels in objects]
    sharing = Counter(rarest)
    return [-1 if label is not None and sharing[label] == 1 else label for label in rarest]


def without(train: list[Sample], val: list[Sample]) -> list[Sample]:
    scored = {os.path.realpath(sample["img_path"]) for sample in val}
    rest = [sample for sample in train if os.path.realpath(sample["img_path"]) not in scored]
    if not rest:
        warn("--val holds all the training photos, so its scores say nothing of new ones.")
    elif len(rest) < len(train):
        warn(f"{len(train) - len(rest):,} photos of --train are in --val, and are not trained on.")
    return rest or train
