"""Keeping the training and the validation samples apart, with their copies and twins."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from random import Random

from cmtmae_mm.errors import some
from cmtmae_mm.labels.samples import Sample
from cmtmae_mm.runtime.console import warn

HELD_OUT = 0.2
# Roboflow calls the augmented twins of a.jpg a_jpg.rf.HASH.jpg.
TWIN = re.compile(r"([^/]+)\.rf\.[0-9a-zA-Z]{8,}\.\w+$")


def twin_name(sample: Sample) -> str | None:
    """The name that the augmented twins of a photo share, if it is one of them."""
    match = TWIN.search(sample.get("img_path", ""))
    return match[1] if match else None


def identities(sample: Sample) -> list[object]:
    """Two samples that share one of these show the same photo."""
    path, twin = sample.get("img_path"), twin_name(sample)
    found = path and os.path.realpath(path), sample.get("digest"), twin and (twin,)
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


def hold_out(
    samples: list[Sample], seed: int, is_trained: Callable[[Sample], bool] = lambda sample: False
) -> tuple[list[Sample], list[Sample]]:
    """Holds out a fifth of each class, but never all of it, and no photo that `is_trained`.

    Nothing is held out if either side would be left without labels.
    """
    photos, groups = families(samples), defaultdict(list)
    firsts = [samples[photo[0]] for photo in photos]
    for photo, sample, rarest in zip(photos, firsts, _rarest_objects(firsts), strict=True):
        label = sample.get("gt_label")
        groups[label if isinstance(label, int) else rarest].append(photo)
    random, held = Random(seed), set[int]()
    for group in groups.values():
        new = [photo for photo in group if not any(is_trained(samples[index]) for index in photo)]
        wanted = max(1, round(HELD_OUT * len(group)))
        held.update(*random.sample(new, min(wanted, len(new), len(group) - 1)))
    train = [sample for index, sample in enumerate(samples) if index not in held]
    val = [samples[index] for index in sorted(held)]
    return (train, val) if has_labels(train) and has_labels(val) else (samples, [])


def classes_in(sample: Sample) -> set[int]:
    """Those of its boxes, or its own."""
    label = sample.get("gt_label", [each["bbox_label"] for each in sample.get("instances", ())])
    return set(label) if isinstance(label, list) else {label}


def has_labels(samples: list[Sample]) -> bool:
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


def without(samples: list[Sample], others: list[Sample]) -> list[Sample]:
    """The samples that are no photo of `others`, nor a copy or twin of one."""
    shared = [photo for photo in families([*samples, *others]) if photo[-1] >= len(samples)]
    dropped = {index for photo in shared for index in photo}
    return [sample for index, sample in enumerate(samples) if index not in dropped]


def kept_apart(train: list[Sample], val: list[Sample]) -> tuple[list[Sample], list[Sample]]:
    """A photo that is in both sets is only scored, unless that leaves nothing to train on."""
    rest = without(train, val)
    count = len(train) - len(rest)
    if not count:
        return train, val
    if not has_labels(rest):
        warn("The validation photos include all the training photos. Those are only trained on.")
        return train, without(val, train)
    warn(f"Left out {count:,} training photos that are scored too, or their copies or twins.")
    return rest, val
