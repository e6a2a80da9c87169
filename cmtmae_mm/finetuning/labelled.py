"""The training and validation labels of any task, and their files in the work folder."""

import hashlib
import json
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cmtmae_mm.data.decode import read_stored
from cmtmae_mm.data.sources.gather import Excluded
from cmtmae_mm.errors import UserError
from cmtmae_mm.finetuning.request import FinetuneRequest
from cmtmae_mm.labels.layouts import splits_of
from cmtmae_mm.labels.masks import with_mask
from cmtmae_mm.labels.samples import IGNORED, Known, Sample, Split
from cmtmae_mm.labels.split import describe_copies, has_labels, hold_out, kept_apart
from cmtmae_mm.labels.trained import NO_PHOTOS, TrainedPhotos
from cmtmae_mm.runtime.files import read_json, write_text
from cmtmae_mm.tasks import KINDS

TRAINED_BEFORE = "the start or the teacher was trained on them"


class Labelled(NamedTuple):
    classes: list[str]
    train: list[Sample]
    val: list[Sample]  # empty if there are too few to hold any out
    notes: list[str]
    mask_values: dict[str, Any] | None = None
    unused: tuple[Split, ...] = ()  # the data set's other splits
    val_origin: str = "held out"
    inherited: TrainedPhotos = NO_PHOTOS  # those that the model learns from its start or teacher

    def fingerprint(self) -> str:
        """It leaves out where the work folder is, and the photos' bytes."""
        samples = [
            {key: value for key, value in sample.items() if key != "digest"}
            | {"seg_map_path": Path(sample.get("seg_map_path", "")).name}
            for sample in (*self.train, *self.val)
        ]
        return f"{len(self.train)} + {len(self.val)} photos, {_hash([self.classes, samples])}"

    def contents(self) -> str:
        return _hash([sample["digest"] for sample in (*self.train, *self.val)])

    def write(self, folder: Path) -> None:
        """Writes OpenMMLab's annotation files, whose `metainfo` goes into the model file."""
        trained = self.inherited | TrainedPhotos.of_samples(self.train, self.classes)
        for split, samples in (("train", self.train), ("val", self.val)):
            metainfo: dict[str, Any] = {"classes": self.classes}
            if split == "train":
                metainfo["trained_on"] = trained.packed()
            numbered = [{**sample, "img_id": index} for index, sample in enumerate(samples)]
            content = {"metainfo": metainfo, "data_list": numbered}
            write_text(folder / f"{split}.json", json.dumps(content))

    @classmethod
    def read(cls, folder: Path, masks: Path) -> "Labelled":
        """What `write` left, in a work folder that may have moved."""
        train, val = (read_json(folder / f"{split}.json") for split in ("train", "val"))
        return cls(
            classes=train["metainfo"]["classes"],
            train=with_masks_in(train["data_list"], masks),
            val=with_masks_in(val["data_list"], masks),
            notes=[],
            inherited=TrainedPhotos.unpacked(train["metainfo"].get("trained_on", "")),
        )


def with_masks_in(samples: list[Sample], folder: Path) -> list[Sample]:
    return [
        sample | {"seg_map_path": str(folder / Path(mask).name)}
        if (mask := sample.get("seg_map_path"))
        else sample
        for sample in samples
    ]


def renumbered(samples: list[Sample], old: list[str], new: list[str], masks: Path) -> list[Sample]:
    """For the same classes in another order."""
    numbers = np.array([*map(new.index, old), *range(len(old), IGNORED + 1)])

    def changed(sample: Sample) -> Sample:
        if "gt_label" in sample:
            return sample | {"gt_label": numbers[sample["gt_label"]].tolist()}
        if "instances" in sample:
            own = [
                each | {"bbox_label": int(numbers[each["bbox_label"]])}
                for each in sample["instances"]
            ]
            return sample | {"instances": own}
        return with_mask(
            sample,
            numbers.astype(np.uint8)[np.asarray(read_stored(Path(sample["seg_map_path"])))],
            masks,
        )

    return samples if old == new else list(map(changed, samples))


def read_labelled(
    request: FinetuneRequest,
    folder: Path,
    trained_before: TrainedPhotos = NO_PHOTOS,
    known: Known | None = None,
) -> Labelled:
    """Reads the labels, and splits them so that no photo of `trained_before` is scored.

    `folder` gets any labels that are converted. With `known`, they get the meaning that it has.
    """
    task, train = KINDS[request.kind], Path(request.train)
    splits, unused = _splits(request)
    left_out = Excluded(request.exclude or (), train if train.is_dir() else train.parent)
    classes, sets, notes, values = task.read_labels(splits, left_out.file, folder, known)
    left_out.warn_of_unused()
    samples = [sample for own in sets for sample in own]
    if task.is_dense and (turned := sum(sample["turned"] for sample in samples)):
        notes.append(
            f"{turned:,} photos are turned by their EXIF orientation. Their labels are taken to "
            "be drawn on the turned photo, as a viewer shows it."
        )
    notes += [f"The {name} split of {train.name} is not used." for name in unused]
    notes += describe_copies(list({sample["img_path"]: sample for sample in samples}.values()))
    labels = Labelled(classes, sets[0], [], notes, values, tuple(unused.values()))
    if len(sets) > 1:
        origin = "in --val" if request.val else f"in the val split of {train.name}"
        labels = _with_val(labels, sets[1], origin, trained_before)
    return labels if labels.val else _with_held_out(labels, request.seed, trained_before)


def _with_val(
    labels: Labelled, given: list[Sample], origin: str, trained_before: TrainedPhotos
) -> Labelled:
    """Adds those of the given photos that can be scored, which may be none."""
    notes = list(labels.notes)
    new = trained_before.new_among(given, labels.classes)
    if count := len(given) - len(new):
        notes.append(f"Left out {count:,} of the {len(given):,} photos {origin}: {TRAINED_BEFORE}.")
    train, val = kept_apart(labels.train, new)
    if len(val) < len(given) and not has_labels(val):
        notes.append(f"No labelled photo {origin} is new, so none of them is scored.")
        return labels._replace(notes=notes)
    return labels._replace(train=train, val=val, notes=notes, val_origin=origin)


def _with_held_out(labels: Labelled, seed: int, trained_before: TrainedPhotos) -> Labelled:
    is_trained = partial(trained_before.holds, classes=labels.classes)
    notes = list(labels.notes)
    if count := sum(map(is_trained, labels.train)):
        notes.append(f"{count:,} photos cannot be held out: {TRAINED_BEFORE}.")
    train, val = hold_out(labels.train, seed, is_trained)
    return labels._replace(train=train, val=val, notes=notes)


def _splits(request: FinetuneRequest) -> tuple[list[Split], dict[str, Split]]:
    """Those of training and any validation, and --train's other splits."""
    is_dense, train = KINDS[request.kind].is_dense, Path(request.train)
    own = splits_of(train, is_dense) or {"train": Split(train)}
    if "train" not in own:
        raise UserError(f"{train} has only the splits {', '.join(own)}, and none for training.")
    chosen = [own.pop("train")]
    if request.val:
        given = splits_of(val := Path(request.val), is_dense)
        chosen.append(given.get("val") or given.get("test") or Split(val))
    elif "val" in own:
        chosen.append(own.pop("val"))
    return chosen, own


def _hash(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:8]
