"""Leave-one-out k-NN of encoders and teachers, all on the same held-out images."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from cmtmae_mm.data.labels.class_folders import classes_of
from cmtmae_mm.data.sources.files import ImageFiles
from cmtmae_mm.evaluation.features import Features, collect, features_of, stream_features
from cmtmae_mm.evaluation.probes import knn_guesses, standardised, with_labels
from cmtmae_mm.models import Teacher
from cmtmae_mm.models.encoder import Encoder
from cmtmae_mm.runtime.devices import auto_precision, best_device
from cmtmae_mm.weights.spec import CROP_SHARE, EncoderSpec

CPU_IMAGES, GPU_IMAGES = 1000, 5000
HEAVY = 5e9  # multiply-adds an image, from which a CPU in fp32 takes half as many images
SAME_SHAPE = 0.06  # of the area: how far a crop may see more or less than in the input's shape


class Scored(NamedTuple):
    correct: Tensor
    labels: Tensor
    form: str  # as saved, or standardised
    fit: str | None

    @property
    def percent(self) -> float:
        return 100 * int(self.correct.sum()) / len(self.correct)


def best(found: Iterable[Scored]) -> Scored:
    """The first wins a tie."""
    return max(found, key=lambda scored: scored.percent)


class HeldOut:
    """Scores in bf16 if the run trained in it, and the device still has it."""

    def __init__(self, files: ImageFiles, spec: EncoderSpec, precision: str) -> None:
        self.classes, self.reading, self.device = classes_of(files), spec.reading, best_device()
        on_gpu = self.device.type == "cuda"
        self.bf16 = precision in ("bf16", "auto") and auto_precision() == "bf16"
        is_slow = not self.bf16 and 12 * math.prod(spec.grid) * spec.depth * spec.width**2 > HEAVY
        self.files = files.spread(GPU_IMAGES if on_gpu else CPU_IMAGES // (1 + is_slow))

    def by_fit(self, encoder: Encoder, name: str) -> list[Scored]:
        """The usual crop, and then the whole image unless the two have much the same shape."""
        encoder.spec = replace(encoder.spec, reading=self.reading)
        encoder.to(self.device)
        cropped = self._collect(stream_features(encoder, self._fitted(None), label=name))
        found = [self._score(cropped)]
        if statistics.fmean(abs(share - CROP_SHARE**2) for share in cropped.seen) > SAME_SHAPE:
            whole = stream_features(encoder, self._fitted("whole"), label=f"{name}, whole images")
            found.append(self._score(self._collect(whole), "whole"))
        return found

    def of_teacher(self, teacher: Teacher) -> Scored:
        def network(images: Tensor) -> Tensor:
            output = teacher(images[:, : teacher.in_channels].to(self.device) / 255)
            return output.all_features()[:, 1:].mean(1)

        teacher.to(self.device)
        batches = features_of(network, self._fitted("crop"), teacher.img_size, "The teacher")
        return self._score(self._collect(batches))

    def _fitted(self, fit: str | None) -> ImageFiles:
        return self.files.read_with(replace(self.reading, fit=fit))

    def _collect(self, batches: Iterable[Features]) -> Features:
        with torch.autocast(self.device.type, torch.bfloat16, self.bf16):
            features = collect(batches)
        return features._replace(values=features.values.float().cpu())

    def _score(self, features: Features, fit: str | None = None) -> Scored:
        plain = with_labels(features, self.classes)
        forms = {"as saved": plain, "standardised": standardised(plain)[0]}
        return best(
            Scored(knn_guesses(own) == own.labels, own.labels, form, fit)
            for form, own in forms.items()
        )
