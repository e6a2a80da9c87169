"""The training and validation labels of any task, and their files in the work folder."""

import hashlib
import json
from pathlib import Path
from typing import NamedTuple

from cmtmae_mm.data.labels.boxes import read_boxes
from cmtmae_mm.data.labels.classes import read_classes
from cmtmae_mm.data.labels.mask_values import Scheme
from cmtmae_mm.data.labels.masks import read_masks, with_plain_mask
from cmtmae_mm.data.labels.samples import Sample
from cmtmae_mm.data.labels.split import hold_out, without
from cmtmae_mm.data.sources.excluded import Excluded
from cmtmae_mm.runtime.progress import Progress
from cmtmae_mm.weights.atomic import write_text


class Labelled(NamedTuple):
    classes: list[str]
    train: list[Sample]
    val: list[Sample]
    notes: list[str]

    def fingerprint(self) -> str:
        """It leaves out where the work folder is."""
        samples = [
            sample | {"seg_map_path": Path(sample.get("seg_map_path", "")).name}
            for sample in (*self.train, *self.val)
        ]
        digest = hashlib.sha256(json.dumps([self.classes, samples]).encode()).hexdigest()[:8]
        return f"{len(self.train)} + {len(self.val)} photos, {digest}"

    def write(self, folder: Path) -> None:
        """As OpenMMLab's standard annotation files."""
        metainfo = {"classes": self.classes}
        for split, samples in (("train", self.train), ("val", self.val)):
            numbered = [{"img_id": index, **sample} for index, sample in enumerate(samples)]
            content = {"metainfo": metainfo, "data_list": numbered}
            write_text(folder / f"{split}.json", json.dumps(content))


def read_labelled(
    task: str, train: Path, val: Path | None, seed: int, exclude: list[str] | None, folder: Path
) -> Labelled:
    """`folder` gets the masks as plain class numbers."""
    notes, left_out = [], Excluded(exclude or (), train if train.is_dir() else train.parent)
    if task == "segment":
        scheme, sets = read_masks([train, val] if val else [train], left_out.file)
        classes, sets = scheme.classes, [_plain(samples, scheme, folder) for samples in sets]
        notes.append(scheme.note)
    else:
        read = read_classes if task == "classify" else read_boxes
        classes, samples = read(train, None, left_out.file)
        sets = [samples, read(val, classes, left_out.file).samples] if val else [samples]
    left_out.warn_of_unused()
    if task != "classify" and (turned := sum(s["turned"] for samples in sets for s in samples)):
        notes.append(
            f"{turned:,} photos are turned by their EXIF orientation. Their labels are taken to "
            "be drawn on the turned photo, as a viewer shows it."
        )
    parts = (without(*sets), sets[1]) if val else hold_out(sets[0], seed)
    return Labelled(classes, *parts, notes)


def _plain(samples: list[Sample], scheme: Scheme, folder: Path) -> list[Sample]:
    shown = Progress(samples, desc="Preparing masks")
    return [with_plain_mask(sample, scheme, folder / "masks") for sample in shown]
