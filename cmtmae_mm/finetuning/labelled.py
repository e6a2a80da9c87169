"""The training and validation labels of any task, and their files in the work folder."""

import hashlib
import json
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from cmtmae_mm.data.sources.gather import Excluded
from cmtmae_mm.errors import UserError
from cmtmae_mm.finetuning.request import FinetuneRequest
from cmtmae_mm.labels.holdout import describe_copies, has_labels, hold_out, kept_apart
from cmtmae_mm.labels.samples import ModelClasses, Sample, Split
from cmtmae_mm.labels.trained import NO_PHOTOS, TrainedPhotos
from cmtmae_mm.runtime.files import read_json, write_text

# Under this key, a sample of any task may name a file of its labels in the work folder.
LABEL_FILE_KEY = "seg_map_path"
WAS_TRAINED_ON = "the start or the teacher was trained on them"


class TrainValLabels(NamedTuple):
    classes: list[str]
    train: list[Sample]
    val: list[Sample]  # empty if there are too few to hold any out
    notes: list[str]
    mask_values: dict[str, Any] | None = None
    unused: tuple[Split, ...] = ()  # the data set's other splits
    val_origin: str = "held out"
    inherited: TrainedPhotos = NO_PHOTOS  # those that the model learns from its start or teacher

    @property
    def samples(self) -> list[Sample]:
        return self.train + self.val

    def fingerprint(self) -> str:
        """Identifies the labels, but for the photos' bytes and where the work folder is."""
        samples = []
        for sample in self.samples:
            portable = {key: value for key, value in sample.items() if key != "digest"}
            portable[LABEL_FILE_KEY] = Path(sample.get(LABEL_FILE_KEY, "")).name
            samples.append(portable)
        return f"{len(self.train)} + {len(self.val)} photos, {_hash([self.classes, samples])}"

    def contents(self) -> str:
        """Identifies the photos' bytes."""
        return _hash([sample["digest"] for sample in self.samples])

    def write(self, folder: Path) -> None:
        """Writes OpenMMLab's annotation files, whose `metainfo` goes into the model file."""
        trained = self.inherited | TrainedPhotos.of_samples(self.train, self.classes)
        metainfo: dict[str, Any] = {"classes": self.classes}
        train_metainfo = metainfo | {"trained_on": trained.packed()}
        _write_annotations(folder / "train.json", train_metainfo, self.train)
        _write_annotations(folder / "val.json", metainfo, self.val)

    @classmethod
    def read(cls, folder: Path, masks: Path) -> "TrainValLabels":
        """Reads what `write` left, in a work folder that may have moved."""
        train = read_json(folder / "train.json")
        val = read_json(folder / "val.json")
        return cls(
            classes=train["metainfo"]["classes"],
            train=with_label_files_in(train["data_list"], masks),
            val=with_label_files_in(val["data_list"], masks),
            notes=[],
            inherited=TrainedPhotos.unpacked(train["metainfo"].get("trained_on", "")),
        )


def with_label_files_in(samples: list[Sample], folder: Path) -> list[Sample]:
    def moved(sample: Sample) -> Sample:
        if LABEL_FILE_KEY not in sample:
            return sample
        return sample | {LABEL_FILE_KEY: str(folder / Path(sample[LABEL_FILE_KEY]).name)}

    return list(map(moved, samples))


def _write_annotations(path: Path, metainfo: dict[str, Any], samples: list[Sample]) -> None:
    numbered = [sample | {"img_id": number} for number, sample in enumerate(samples)]
    write_text(path, json.dumps({"metainfo": metainfo, "data_list": numbered}))


def _hash(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:8]


def read_labelled(
    request: FinetuneRequest,
    folder: Path,
    trained_before: TrainedPhotos = NO_PHOTOS,
    known: ModelClasses | None = None,
) -> TrainValLabels:
    """Reads the labels, and splits them so that no photo of `trained_before` is scored.

    `folder` gets any labels that are converted. With `known`, they get the meaning that it has.
    """
    task, source = request.task_class, Path(request.train)
    splits, unused = _splits(request)
    excluded = Excluded(request.exclude or (), source if source.is_dir() else source.parent)
    read = task.read_labels(splits, excluded.file, folder, known)
    excluded.warn_of_unused()

    samples = [sample for split in read.sets for sample in split]
    one_for_each_file = {sample["img_path"]: sample for sample in samples}
    notes = read.notes + task.notes_on(samples)
    notes += [f"The {name} split of {source.name} is not used." for name in unused]
    notes += describe_copies(list(one_for_each_file.values()))
    labels = TrainValLabels(
        classes=read.classes,
        train=read.sets[0],
        val=[],
        notes=notes,
        mask_values=read.mask_values,
        unused=tuple(unused.values()),
    )
    if len(read.sets) > 1:
        origin = "in --val" if request.val else f"in the val split of {source.name}"
        labels = _with_val(labels, read.sets[1], origin, trained_before)
    return labels if labels.val else _with_held_out(labels, request.seed, trained_before)


def _splits(request: FinetuneRequest) -> tuple[list[Split], dict[str, Split]]:
    """Returns the splits for training and any validation, and --train's other ones by name."""
    task, train = request.task_class, Path(request.train)
    in_train = task.splits_in(train) or {"train": Split(train)}
    if "train" not in in_train:
        names = ", ".join(in_train)
        raise UserError(f"{train} has only the splits {names}, and none for training.")
    chosen = [in_train.pop("train")]
    if request.val:
        val = Path(request.val)
        in_val = task.splits_in(val)
        chosen.append(in_val.get("val") or in_val.get("test") or Split(val))
    elif "val" in in_train:
        chosen.append(in_train.pop("val"))
    return chosen, in_train


def _with_val(
    labels: TrainValLabels, offered: list[Sample], origin: str, trained_before: TrainedPhotos
) -> TrainValLabels:
    """Adds those of the offered photos that can be scored, which may be none."""
    notes = list(labels.notes)
    new = trained_before.new_among(offered, labels.classes)
    if len(new) < len(offered):
        count = len(offered) - len(new)
        notes.append(
            f"Left out {count:,} of the {len(offered):,} photos {origin}: {WAS_TRAINED_ON}."
        )
    train, val = kept_apart(labels.train, new)
    if len(val) < len(offered) and not has_labels(val):
        notes.append(f"No labelled photo {origin} is new, so none of them is scored.")
        return labels._replace(notes=notes)
    return labels._replace(train=train, val=val, notes=notes, val_origin=origin)


def _with_held_out(
    labels: TrainValLabels, seed: int, trained_before: TrainedPhotos
) -> TrainValLabels:
    is_trained = partial(trained_before.holds, classes=labels.classes)
    notes = list(labels.notes)
    count = sum(map(is_trained, labels.train))
    if count:
        notes.append(f"{count:,} photos cannot be held out: {WAS_TRAINED_ON}.")
    train, val = hold_out(labels.train, seed, is_trained)
    return labels._replace(train=train, val=val, notes=notes)
