"""The training and validation labels of any task, and their files in the work folder."""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cmtmae_mm.auto.request import FinetuneRequest
from cmtmae_mm.auto.work_folder import read_json
from cmtmae_mm.data.decode import read_stored
from cmtmae_mm.data.labels.layouts import splits_of
from cmtmae_mm.data.labels.masks import with_mask
from cmtmae_mm.data.labels.samples import IGNORED, Sample, Split
from cmtmae_mm.data.labels.split import describe_copies, hold_out, without
from cmtmae_mm.data.sources.excluded import Excluded
from cmtmae_mm.downstream.tasks import KINDS
from cmtmae_mm.errors import UserError
from cmtmae_mm.weights.atomic import write_text


class Labelled(NamedTuple):
    classes: list[str]
    train: list[Sample]
    val: list[Sample]  # empty if there are too few to hold any out
    notes: list[str]
    mask_values: dict[str, Any] | None = None
    unused: tuple[Split, ...] = ()  # the data set's other splits
    val_origin: str = "held out"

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
        """As OpenMMLab's standard annotation files."""
        metainfo = {"classes": self.classes}
        for split, samples in (("train", self.train), ("val", self.val)):
            numbered = [{**sample, "img_id": index} for index, sample in enumerate(samples)]
            content = {"metainfo": metainfo, "data_list": numbered}
            write_text(folder / f"{split}.json", json.dumps(content))

    @classmethod
    def read(cls, folder: Path, masks: Path) -> "Labelled":
        """What `write` left, in a work folder that may have moved."""
        train, val = (read_json(folder / f"{split}.json") for split in ("train", "val"))
        sets = (with_masks_in(own["data_list"], masks) for own in (train, val))
        return cls(train["metainfo"]["classes"], next(sets), next(sets), [])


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


def read_labelled(request: FinetuneRequest, folder: Path) -> Labelled:
    """`folder` gets any labels that are converted."""
    task, train = KINDS[request.kind], Path(request.train)
    splits, unused = _splits(request)
    left_out = Excluded(request.exclude or (), train if train.is_dir() else train.parent)
    classes, sets, notes, values = task.read_labels(splits, left_out.file, folder)
    left_out.warn_of_unused()
    samples = [sample for own in sets for sample in own]
    if task.is_dense and (turned := sum(sample["turned"] for sample in samples)):
        notes.append(
            f"{turned:,} photos are turned by their EXIF orientation. Their labels are taken to "
            "be drawn on the turned photo, as a viewer shows it."
        )
    notes += [f"The {name} split of {train.name} is not used." for name in unused]
    notes += describe_copies(list({sample["img_path"]: sample for sample in samples}.values()))
    if len(sets) == 1:
        return Labelled(
            classes, *hold_out(sets[0], request.seed), notes, values, (*unused.values(),)
        )
    origin = "in --val" if request.val else f"in the val split of {train.name}"
    return Labelled(classes, without(*sets), sets[1], notes, values, (*unused.values(),), origin)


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
