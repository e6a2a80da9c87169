"""Was the run worth it? k-NN on the held-out images, for the start, the teacher and the result."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from mmengine.config import Config
from mmpretrain.registry import MODELS
from torch import Tensor

from cmtmae_mm.data.sources.files import ImageFiles
from cmtmae_mm.data.sources.photos import gather_photos
from cmtmae_mm.errors import UserError
from cmtmae_mm.evaluation.features import Features, collect, features_of, stream_features
from cmtmae_mm.evaluation.probes import knn_guesses, standardised, with_labels
from cmtmae_mm.labels.class_folders import classes_of, has_class_folders
from cmtmae_mm.models import Teacher
from cmtmae_mm.models.encoder import Encoder, load_encoder
from cmtmae_mm.models.parts import build_part
from cmtmae_mm.runtime.console import warn
from cmtmae_mm.runtime.devices import auto_precision, best_device
from cmtmae_mm.weights.encoder_file import ENCODER_FILE, read_encoder
from cmtmae_mm.weights.spec import CROP_SHARE, EncoderSpec, EncoderWeights
from cmtmae_mm.weights.starts import widened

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


FIGURES = ("majority", "start", "teacher", "result", "error")
UNLABELLED = (
    "Without labels, the report can show that the loss fell and that the features did not "
    "collapse, but not whether they are better than the start's."
)
ADD_VAL = (
    "To know, sort some hundreds of images into class folders. Give them as --val, or run "
    "`cmtmae probe` on the start and on the result."
)
SORT_VAL = (
    "--val has no class folders, so it gave no k-NN. Sort its images into some, and run "
    "`cmtmae probe` on the start and on the result."
)


class Verdict(NamedTuple):
    """k-NN top-1 in percent, or None if unknown. `error` is the result's standard error."""

    lines: list[str]
    majority: float | None = None
    start: float | None = None
    teacher: float | None = None
    result: float | None = None
    error: float | None = None
    fit: str | None = None  # `whole`, if that did better than the usual crop


def judge(
    folder: Path, first: Config, init: str | None, val: str | None, exclude: list[str] | None = None
) -> Verdict:
    """For the work folder of both stages, whose stage 1 has the config `first`."""
    if not val:
        return Verdict([UNLABELLED, ADD_VAL])
    if not has_class_folders(files := gather_photos(val, exclude)):
        return Verdict([UNLABELLED, SORT_VAL])
    spec = (encoder := load_encoder(folder / "stage2")).spec
    held_out = HeldOut(files, spec, first.optim_wrapper.get("precision", "fp32"))
    result = best(fits := held_out.by_fit(encoder, "The result"))
    share, count = result.percent, len(result.correct)
    try:
        start = best(held_out.by_fit(_start(first, init, spec), "The start"))
        teacher = build_part("target_generator", first.model.target_generator, grid=spec.grid)
    except UserError as error:
        warn(f"The start or the teacher cannot be scored. {error}")
        return Verdict([f"k-NN is {share:.1f}%, {result.form}."], result=share, fit=result.fit)
    frozen = held_out.of_teacher(teacher)
    figures = {
        "majority": 100 * int(result.labels.bincount().max()) / count,
        "start": start.percent,
        "teacher": frozen.percent,
        "result": share,
        "error": math.sqrt(share * (100 - share) / count),
    }
    own, large = ("x".join(map(str, size)) for size in (spec.image_size, teacher.img_size))
    origin = init or "random weights"
    lines = [
        f"k-NN top-1 on {count:,} held-out images, sampling error {figures['error']:.1f}:",
        f"  {figures['majority']:5.1f}%  always the largest class",
        f"  {figures['start']:5.1f}%  the start, {origin}, at {own} px, {start.form}",
        f"  {figures['teacher']:5.1f}%  the teacher, {teacher.name}, at {large} px, {frozen.form}",
        f"  {share:5.1f}%  the result, at {own} px, {result.form}",
        "Each is scored as saved and with standardised channels, and has the better figure.",
    ]
    if len(fits) > 1:
        lines.append(
            f"The result has {fits[0].percent:.1f}% with the centre crop and "
            f"{fits[1].percent:.1f}% with the whole image, and records the better."
        )
    lines.append(compare(result.correct, start.correct))
    if share < figures["start"]:
        halfway = folder / "stage1" / ENCODER_FILE
        saved = {init: figures["start"]} if init else {}
        saved |= {
            str(folder / ENCODER_FILE): share,  # which wins a tie with stage 1
            str(halfway): best(held_out.by_fit(load_encoder(halfway), "Stage 1")).percent,
        }
        winner = max(saved, key=saved.__getitem__)
        lines.append(f"The best saved encoder is {winner}, with {saved[winner]:.1f}%.")
    return Verdict(lines, **figures, fit=result.fit)


def compare(result: Tensor, start: Tensor) -> str:
    """McNemar's test at about 95%, on the images that only one of the two gets right."""
    gained, lost = int((result & ~start).sum()), int((start & ~result).sum())
    if gained == lost:
        return "The result is no better and no worse than the start."
    word, points = "better" if gained > lost else "worse", 100 * abs(gained - lost) / len(result)
    if abs(gained - lost) > 2 * math.sqrt(gained + lost):
        return f"The result is {word} than the start, by {points:.1f} points."
    return f"The result is {points:.1f} points {word} than the start, which chance could explain."


def _start(first: Config, init: str | None, spec: EncoderSpec) -> Encoder:
    if init:
        return Encoder(widened(read_encoder(init), spec.channels), init, spec.image_size)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(first.randomness.seed)
        backbone = MODELS.build(first.model.backbone)
    return Encoder(EncoderWeights(spec, backbone.state_dict()))
