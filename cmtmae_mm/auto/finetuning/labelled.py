"""The training and validation labels of any task, and their files in the work folder."""

import hashlib
import json
from pathlib import Path
from typing import NamedTuple

from cmtmae_mm.auto.request import FinetuneRequest
from cmtmae_mm.data.labels.samples import Sample
from cmtmae_mm.data.labels.split import hold_out, without
from cmtmae_mm.data.sources.excluded import Excluded
from cmtmae_mm.downstream.tasks import TASKS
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


def read_labelled(request: FinetuneRequest, folder: Path) -> Labelled:
    """`folder` gets any labels that are converted."""
    task, train = TASKS[request.task], Path(request.train)
    sources = [train, Path(request.val)] if request.val else [train]
    left_out = Excluded(request.exclude or (), train if train.is_dir() else train.parent)
    classes, sets, notes = task.read_labels(sources, left_out.file, folder)
    left_out.warn_of_unused()
    if task.is_dense and (turned := sum(s["turned"] for samples in sets for s in samples)):
        notes.append(
            f"{turned:,} photos are turned by their EXIF orientation. Their labels are taken to "
            "be drawn on the turned photo, as a viewer shows it."
        )
    parts = (without(*sets), sets[1]) if request.val else hold_out(sets[0], request.seed)
    return Labelled(classes, *parts, notes)
