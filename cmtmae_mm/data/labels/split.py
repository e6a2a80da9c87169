"""Keeping the training and the validation samples apart, with their copies and twins."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from random import Random

from cmtmae_mm.data.labels.samples import Sample
from cmtmae_mm.errors import some
from cmtmae_mm.runtime.log import warn

HELD_OUT = 0.2
# Roboflow calls the augmented twins of a.jpg a_jpg.rf.HASH.jpg.
TWIN = re.compile(r"([^/]+)\.rf\.[0-9a-zA-Z]{8,}\.\w+$")


def identities(sample: Sample) -> list[object]:
    """Two samples that share one of these show the same photo."""
    twin = TWIN.search(path := sample.get("img_path", ""))
    found = path and os.path.realpath(path), sample.get("digest"), twin and (twin[1],)
    return list(filter(None, found))


def families(samples: Sequence[Sample]) -> list[list[int]]:
    """The indices of each photo's samples. Twins in two classes only share a file name."""
    parents, owners = list(range(len(samples))), dict[object, int]()

    def root(index: int) -> int:
        while parents[index] != index:
            index = parents[index]
        return index

    for index, sample in enumerate(samples):
        for key in identities(sample):
            key = (key, str(sample.get("gt_label"))) if isinstance(key, tuple) else key
            low, high = sorted((root(index), root(owners.setdefault(key, index))))
            parents[high] = low
    members = defaultdict(list)
    for index in range(len(samples)):
        members[root(index)].append(index)
    return list(members.values())


def describe_copies(samples: Sequence[Sample]) -> list[str]:
    """A note if there are any, and a warning if they are in two classes."""
    several = [[samples[index] for index in own] for own in families(samples) if own[1:]]
    rivals = ({str(s.get("gt_label")): s["img_path"] for s in own} for own in several)
    if pairs := [" and ".join(paths.values()) for paths in rivals if len(paths) > 1]:
        warn(f"{len(pairs):,} photos are copied into two classes. Keep one of each: {some(pairs)}.")
    count = sum(map(len, several))
    note = f"{count:,} files are copies or twins of {len(several):,} photos"
    return [f"{note}."] if several else []


def hold_out(samples: list[Sample], seed: int) -> tuple[list[Sample], list[Sample]]:
    """A fifth of each class, and never all of one. None, if that leaves nothing to score."""
    photos, groups = families(samples), defaultdict(list)
    firsts = [samples[own[0]] for own in photos]
    for own, sample, rarest in zip(photos, firsts, _rarest_objects(firsts), strict=True):
        groups[
            rarest if isinstance(sample.get("gt_label"), list) else sample.get("gt_label", rarest)
        ].append(own)
    random, held = Random(seed), set[int]()
    for group in groups.values():
        count = min(len(group) - 1, max(1, round(HELD_OUT * len(group))))
        held.update(*random.sample(group, count))
    train = [sample for index, sample in enumerate(samples) if index not in held]
    val = [samples[index] for index in sorted(held)]
    return (train, val) if _has_labels(train) and _has_labels(val) else (samples, [])


def classes_in(sample: Sample) -> set[int]:
    """Those of its boxes, or its own."""
    label = sample.get("gt_label", [each["bbox_label"] for each in sample.get("instances", ())])
    return set(label) if isinstance(label, list) else {label}


def _has_labels(samples: list[Sample]) -> bool:
    samples = [sample for sample in samples if sample.get("gt_label") != []]
    boxes = (sample.get("instances", [{}]) for sample in samples)
    return any(not each.get("ignore_flag") for own in boxes for each in own)


def _rarest_objects(samples: list[Sample]) -> list[int | None]:
    """Each photo's rarest class. Photos that share theirs with no other are grouped as -1."""
    objects = list(map(classes_in, samples))
    photos_with = Counter(label for labels in objects for label in labels)
    rarest = [min(sorted(labels), key=photos_with.__getitem__, default=None) for labels in objects]
    sharing = Counter(rarest)
    return [-1 if label is not None and sharing[label] == 1 else label for label in rarest]


def without(train: list[Sample], val: list[Sample]) -> list[Sample]:
    shown = [own for own in families([*train, *val]) if own[-1] >= len(train)]
    scored = {index for own in shown for index in own}
    rest = [sample for index, sample in enumerate(train) if index not in scored]
    if not rest or not _has_labels(rest):
        warn("--val holds all the training photos, so its scores say nothing of new ones.")
        return train
    if count := len(train) - len(rest):
        warn(f"Left out {count:,} training photos that are scored too, or their copies or twins.")
    return rest
