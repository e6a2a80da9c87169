"""Runs a fine-tuned model on photos of any size."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from mmengine.config import ConfigDict
from mmengine.dataset import Compose, pseudo_collate
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODELS, DefaultScope
from torch.utils.data import DataLoader, Dataset

from cmtmae_mm.compat.installs import require
from cmtmae_mm.data.decode import DamagedImage, Source, measure, read_whole
from cmtmae_mm.data.pipelines import sections, type_name
from cmtmae_mm.errors import UserError, some
from cmtmae_mm.runtime.log import warn
from cmtmae_mm.runtime.progress import Progress
from cmtmae_mm.runtime.workers import loader_workers
from cmtmae_mm.weights.model_file import TaskModel
from cmtmae_mm.weights.spec import Reading
from cmtmae_mm.weights.strict import load_strictly

SCOPES = {"classify": "mmpretrain", "segment": "mmseg", "detect": "mmdet"}
# Larger photos are reduced first, since a model gives several planes of the photo's size.
MOST_PIXELS, MOST_VALUES, MASKS_AT_ONCE = 2**22, 2**27, 100
# A registry calls any dotted name that it is given, and this config comes from a file.
KNOWN_TYPES = {
    *("CMTMAEViT", "WindowedViT", "SimplePyramid", "LN2d", "GN", "BN", "SyncBN", "TruncNormal"),
    *("ImageClassifier", "GlobalAveragePooling", "ClsBatchNormNeck", "LinearClsHead", "Mixup"),
    *("CutMix", "LabelSmoothLoss", "CrossEntropyLoss", "L1Loss", "EncoderDecoder", "UPerHead"),
    *("SegDataPreProcessor", "Feature2Pyramid", "FCNHead", "SegformerHead", "FasterRCNN"),
    *("MaskRCNN", "DetDataPreprocessor", "RPNHead", "AnchorGenerator", "StandardRoIHead", "nms"),
    *("SingleRoIExtractor", "RoIAlign", "Shared2FCBBoxHead", "Shared4Conv1FCBBoxHead"),
    *("FCNMaskHead", "MaxIoUAssigner", "RandomSampler", "Resize", "ResizeEdge", "CenterCrop"),
    *("PackInputs", "PackSegInputs", "PackDetInputs"),
}


class Answer(NamedTuple):
    number: int  # of the photo among those given
    size: tuple[int, int]  # the photo's width and height
    photo: np.ndarray  # RGB, perhaps reduced
    sample: Any  # the model's data sample, for `photo`


class Predictor:
    def __init__(self, saved: TaskModel, trusted: bool = False) -> None:
        self.saved, self.scope = saved, SCOPES[saved.task]
        require(self.scope)
        self.steps = [step for step in saved.pipeline if not type_name(step).startswith("Load")]
        kinds = {
            str(part["type"]) for part in sections([saved.model, self.steps]) if "type" in part
        }
        unknown = {kind for kind in kinds if kind.removeprefix("mmpretrain.") not in KNOWN_TYPES}
        if unknown and not trusted:
            raise UserError(
                f"{saved.source} names {some(unknown)}, which no shipped config has. "
                f"Run it with its config in {self.scope}'s own inferencer."
            )
        with DefaultScope.overwrite_default_scope(self.scope):
            self.model = revert_sync_batchnorm(MODELS.build(ConfigDict(saved.model))).eval()
            self.pipeline = Compose(self.steps)
        load_strictly(self.model, saved.state, saved.source)

    @torch.no_grad()
    def answers(self, paths: Sequence[Source], reading: Reading | None = None) -> Iterator[Answer]:
        """In order. A damaged photo is named and left out."""
        planes = {"classify": 128, "segment": len(self.saved.classes), "detect": MASKS_AT_ONCE}
        most_pixels = min(MOST_PIXELS, MOST_VALUES // planes[self.saved.task])
        photos = _Photos(paths, self.pipeline, most_pixels, reading or self.saved.reading)
        batch_size = 16 if self.saved.task == "classify" else 1
        loader = DataLoader(photos, batch_size, num_workers=loader_workers(), collate_fn=list)
        with Progress(desc="Predicting", total=len(paths)) as progress:
            for batch in loader:
                for reason in (item for item in batch if isinstance(item, str)):
                    warn(f"Skipped: {reason}")
                if read := [item for item in batch if isinstance(item, Answer)]:
                    samples = self.model.test_step(pseudo_collate([each.sample for each in read]))
                    for each, sample in zip(read, samples, strict=True):
                        yield each._replace(sample=sample.cpu())
                progress.update(len(batch))


class _Photos(Dataset):
    def __init__(
        self, paths: Sequence[Source], pipeline: Compose, most_pixels: int, reading: Reading
    ) -> None:
        self.reading = reading
        self.paths, self.pipeline, self.most_pixels = paths, pipeline, most_pixels

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Answer | str:
        """Its sample is still the model's input."""
        try:
            width, height, _ = measure(self.paths[index], decode=False)
            share = min(1, math.sqrt(self.most_pixels / (width * height)))
            shape = math.ceil(share * height), math.ceil(share * width)
            photo = read_whole(self.paths[index], shape, self.reading).numpy()
        except DamagedImage as error:
            return str(error)
        loaded = {"img": photo[..., ::-1].copy(), "img_shape": shape, "ori_shape": shape}
        return Answer(index, (width, height), photo, self.pipeline(loaded | {"img_path": None}))
