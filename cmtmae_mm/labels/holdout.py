"""Keeps the training and the validation samples apart, with their copies and twins.

A copy has the same bytes as a photo, and a twin is one of Roboflow's augmentations of it.
A family is all the samples that show one photo in any of these ways.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from random import Random

from cmtmae_mm.errors import some
from cmtmae_mm.labels.samples import Sample
from cmtmae_mm.runtime.console import warn

HELD_OUT_SHARE = 0.2
LONERS = -1  # the stratum of the photos whose rarest class is no other photo's rarest
# Roboflow calls the augmented twins of a.jpg a_jpg.rf.HASH.jpg.
TWIN_FILE = re.compile(r"([^/]+)\.rf\.[0-9a-zA-Z]{8,}\.\w+$")

Family = list[int]  # the indices of its samples, in rising order


def hold_out(
    samples: list[Sample], seed: int, is_trained: Callable[[Sample], bool] = lambda sample: False
) -> tuple[list[Sample], list[Sample]]:
    """Holds out a fifth of each class, but never all of it, and no photo that `is_trained`.

    Returns the training and the validation samples. Nothing is held out if either side would be
    left without labels.
    """
    random = Random(seed)
    held_out: set[int] = set()
    for stratum in _strata(samples):
        candidates = [
            family for family in stratum if not any(is_trained(samples[index]) for index in family)
        ]
        wanted = max(1, round(HELD_OUT_SHARE * len(stratum)))
        count = min(wanted, len(candidates), len(stratum) - 1)
        for family in random.sample(candidates, count):
            held_out.update(family)

    train = [sample for index, sample in enumerate(samples) if index not in held_out]
    val = [samples[index] for index in sorted(held_out)]
    if has_labels(train) and has_labels(val):
        return train, val
    return samples, []


def _strata(samples: list[Sample]) -> list[list[Family]]:
    """Groups the families by their class, or by the rarest one where they have several."""
    families = _families(samples)
    first_samples = [samples[family[0]] for family in families]
    rarest_classes = _rarest_classes(first_samples)
    strata = defaultdict(list)
    for family, sample, rarest in zip(families, first_samples, rarest_classes, strict=True):
        label = sample.get("gt_label")
        strata[label if isinstance(label, int) else rarest].append(family)
    return list(strata.values())


def _rarest_classes(samples: list[Sample]) -> list[int | None]:
    """Returns each photo's rarest class, `LONERS`, or None for a photo without a class."""
    class_sets = [classes_in(sample) for sample in samples]
    photos_with = Counter(label for labels in class_sets for label in labels)
    rarest = [
        min(labels, key=lambda label: (photos_with[label], label), default=None)
        for labels in class_sets
    ]
    stratum_sizes = Counter(label for label in rarest if label is not None)
    loners = {label for label, size in stratum_sizes.items() if size == 1}
    return [LONERS if label in loners else label for label in rarest]


def kept_apart(train: list[Sample], val: list[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Leaves a photo that is in both sets to validation, unless none would be left to train on."""
    only_in_train = without(train, val)
    shared = len(train) - len(only_in_train)
    if not shared:
        return train, val
    if not has_labels(only_in_train):
        warn("The validation photos include all the training photos. Those are only trained on.")
        return train, without(val, train)
    warn(f"Left out {shared:,} training photos that are scored too, or their copies or twins.")
    return only_in_train, val


def without(samples: list[Sample], others: list[Sample]) -> list[Sample]:
    """Returns the samples that are no photo of `others`, nor a copy or twin of one."""
    dropped: set[int] = set()
    for family in _families([*samples, *others]):
        reaches_into_others = family[-1] >= len(samples)
        if reaches_into_others:
            dropped.update(family)
    return [sample for index, sample in enumerate(samples) if index not in dropped]


def describe_copies(samples: Sequence[Sample]) -> list[str]:
    """Returns a note if there are copies or twins, and warns of those that are in two classes."""
    families = [family for family in _families(samples) if len(family) > 1]
    if not families:
        return []
    conflicts = []
    for family in families:
        members = [samples[index] for index in family]
        path_by_label = {str(member.get("gt_label")): member["img_path"] for member in members}
        if len(path_by_label) > 1:
            conflicts.append(" and ".join(path_by_label.values()))
    if conflicts:
        warn(
            f"{len(conflicts):,} photos are copied into two classes. "
            f"Keep one of each: {some(conflicts)}."
        )
    files = sum(len(family) for family in families)
    return [f"{files:,} files are copies or twins of {len(families):,} photos."]


def classes_in(sample: Sample) -> set[int]:
    """Returns the class numbers of a photo, or those of its boxes."""
    if "gt_label" not in sample:
        return {instance["bbox_label"] for instance in sample.get("instances", ())}
    label = sample["gt_label"]
    return set(label) if isinstance(label, list) else {label}


def has_labels(samples: list[Sample]) -> bool:
    """Tells whether any sample has a class, a mask, or a box that is not ignored."""
    return any(_is_labelled(sample) for sample in samples)


def _is_labelled(sample: Sample) -> bool:
    if "instances" in sample:
        return any(not instance.get("ignore_flag") for instance in sample["instances"])
    return sample.get("gt_label") != []


def twin_name(sample: Sample) -> str | None:
    """Returns the name that the twins of a photo share, if the sample is one of them."""
    match = TWIN_FILE.search(sample.get("img_path", ""))
    return match[1] if match else None


def identities(sample: Sample) -> list[object]:
    """Returns keys, of which two samples share one if they show the same photo."""
    keys = _file_keys(sample)
    twin = twin_name(sample)
    if twin:
        keys.append(("twin", twin))
    return keys


def _file_keys(sample: Sample) -> list[object]:
    keys: list[object] = []
    if sample.get("img_path"):
        keys.append(os.path.realpath(sample["img_path"]))
    if sample.get("digest"):
        keys.append(sample["digest"])
    return keys


def _families(samples: Sequence[Sample]) -> list[Family]:
    """Joins the samples that share a key, by union-find."""
    parents = list(range(len(samples)))

    def root_of(index: int) -> int:
        while parents[index] != index:
            index = parents[index]
        return index

    first_with_key: dict[object, int] = {}
    for index, sample in enumerate(samples):
        keys = _file_keys(sample)
        twin = twin_name(sample)
        if twin:  # in two classes, such files only happen to share a name
            keys.append((twin, str(sample.get("gt_label"))))
        for key in keys:
            relative = first_with_key.setdefault(key, index)
            roots = (root_of(index), root_of(relative))
            parents[max(roots)] = min(roots)

    families = defaultdict(list)
    for index in range(len(samples)):
        families[root_of(index)].append(index)
    return list(families.values())
