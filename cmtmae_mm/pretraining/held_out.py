"""Leave-one-out k-NN on held-out images in class folders, for encoders and teachers."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from cmtmae_mm.data.sources.files import ImageFiles
from cmtmae_mm.evaluation.features import Features, collect, features_of, stream_features
from cmtmae_mm.evaluation.probes import knn_guesses, standardised, with_labels
from cmtmae_mm.labels.class_folders import classes_of
from cmtmae_mm.models import Teacher
from cmtmae_mm.models.encoder import Encoder
from cmtmae_mm.runtime.devices import auto_precision, best_device
from cmtmae_mm.weights.spec import CROP_SHARE, EncoderSpec

CPU_IMAGES, GPU_IMAGES = 1000, 5000  # the most that are scored
HEAVY_WORK = 5e9  # multiply-adds an image, from which a CPU in fp32 takes half as many images
SAME_SHAPE = 0.06  # of the area: how far a crop may see more or less than in the input's shape


class KnnScore(NamedTuple):
    correct: Tensor  # for each image
    labels: Tensor
    form: str  # of the features: as saved, or standardised
    fit: str | None  # `whole`, or None for the usual crop

    @property
    def percent(self) -> float:
        return 100 * int(self.correct.sum()) / len(self.correct)

    @property
    def error(self) -> float:
        """The standard error of `percent`."""
        return math.sqrt(self.percent * (100 - self.percent) / len(self.correct))

    @property
    def majority(self) -> float:
        """The percentage that always guessing the largest class would get right."""
        return 100 * int(self.labels.bincount().max()) / len(self.labels)


def best_score(scores: Iterable[KnnScore]) -> KnnScore:
    """Returns the highest score. The first wins a tie."""
    return max(scores, key=lambda score: score.percent)


class HeldOut:
    """The images that a run is scored on.

    Args:
        spec: The run's encoder, whose image options hold for all that is scored.
        precision: The run's. Scoring takes bf16 if the run did, and the device still has it.
    """

    def __init__(self, files: ImageFiles, spec: EncoderSpec, precision: str) -> None:
        self.classes = classes_of(files)
        self.options = spec.reading
        self.device = best_device()
        self.in_bf16 = precision in ("bf16", "auto") and auto_precision() == "bf16"
        self.files = files.spread(self._most_images(spec))

    def score_fits(self, encoder: Encoder, name: str) -> list[KnnScore]:
        """Scores the usual crop, and the whole image too if its shape differs much."""
        encoder.spec = replace(encoder.spec, reading=self.options)
        encoder.to(self.device)
        cropped = self._collect(stream_features(encoder, self._fitted(None), label=name))
        scores = [self._score(cropped)]
        shape_difference = statistics.fmean(abs(share - CROP_SHARE**2) for share in cropped.seen)
        if shape_difference > SAME_SHAPE:
            whole = stream_features(encoder, self._fitted("whole"), label=f"{name}, whole images")
            scores.append(self._score(self._collect(whole), fit="whole"))
        return scores

    def score_teacher(self, teacher: Teacher) -> KnnScore:
        def mean_of_patches(images: Tensor) -> Tensor:
            output = teacher(images[:, : teacher.in_channels].to(self.device) / 255)
            return output.all_features()[:, 1:].mean(1)

        teacher.to(self.device)
        files = self._fitted("crop")
        batches = features_of(mean_of_patches, files, teacher.img_size, "The teacher")
        return self._score(self._collect(batches))

    def _most_images(self, spec: EncoderSpec) -> int:
        if self.device.type == "cuda":
            return GPU_IMAGES
        work = 12 * math.prod(spec.grid) * spec.depth * spec.width**2
        is_slow = work > HEAVY_WORK and not self.in_bf16
        return CPU_IMAGES // 2 if is_slow else CPU_IMAGES

    def _fitted(self, fit: str | None) -> ImageFiles:
        return self.files.read_with(replace(self.options, fit=fit))

    def _collect(self, batches: Iterable[Features]) -> Features:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.in_bf16):
            features = collect(batches)
        return features._replace(values=features.values.float().cpu())

    def _score(self, features: Features, fit: str | None = None) -> KnnScore:
        """Returns the better score of the features as they are and with standardised channels."""
        as_saved = with_labels(features, self.classes)
        forms = {"as saved": as_saved, "standardised": standardised(as_saved)[0]}
        return best_score(
            KnnScore(knn_guesses(labelled) == labelled.labels, labelled.labels, form, fit)
            for form, labelled in forms.items()
        )
