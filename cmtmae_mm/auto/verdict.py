"""Was the run worth it? k-NN on the held-out images, for the start, the teacher and the result."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from mmengine.config import Config
from mmpretrain.registry import MODELS
from torch import Tensor

from cmtmae_mm.data.centred import centred_batches
from cmtmae_mm.data.labels.class_folders import classes_of, has_class_folders, labels_of
from cmtmae_mm.data.sources.files import ImageFiles
from cmtmae_mm.data.sources.gather import gather
from cmtmae_mm.errors import UserError
from cmtmae_mm.evaluation.features import Features, collect, stream_features
from cmtmae_mm.evaluation.probes import Labelled, knn_guesses
from cmtmae_mm.models.encoder import Encoder, load_encoder
from cmtmae_mm.models.parts import build_part
from cmtmae_mm.runtime.devices import best_device
from cmtmae_mm.runtime.log import warn
from cmtmae_mm.weights.encoder_file import ENCODER_FILE
from cmtmae_mm.weights.spec import EncoderSpec, EncoderWeights

CPU_IMAGES, GPU_IMAGES = 1000, 5000
FIGURES = ("majority", "start", "teacher", "result", "error")
UNLABELLED = (
    "Without labels, the report can show that the loss fell and that the features did not "
    "collapse, but not whether they are better than the start's.",
    "To know, sort some hundreds of images into class folders. Give them as --val, or run "
    "`cmtmae probe` on the start and on the result.",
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
    if not val or not has_class_folders(files := gather(val, exclude)):
        return Verdict(list(UNLABELLED))
    classes = classes_of(files)
    files = files.spread(GPU_IMAGES if torch.cuda.is_available() else CPU_IMAGES)

    def correct(features: Features) -> Tensor:
        labels = torch.tensor(labels_of(features.names, classes))
        return knn_guesses(Labelled(features.values.cpu(), labels)) == labels

    def by_fit(encoder: Encoder) -> dict[str | None, Features]:
        """The usual crop comes first, and so wins a tie."""
        encoder.spec, found = replace(encoder.spec, reading=spec.reading), {}
        for fit in (None, "whole"):
            files.reading = replace(spec.reading, fit=fit)
            found[fit] = collect(stream_features(encoder.to(best_device()), files))
        return found

    def score(encoder: Encoder) -> Tensor:
        return max(map(correct, by_fit(encoder).values()), key=_percent)

    spec = (encoder := load_encoder(folder / "stage2")).spec
    features = by_fit(encoder)
    results = {fit: correct(own) for fit, own in features.items()}
    result = results[fit := max(results, key=lambda fit: _percent(results[fit]))]
    counts = torch.tensor(labels_of(features[fit].names, classes)).bincount()
    try:
        start = score(_start(first, init, spec))
        teacher = build_part("target_generator", first.model.target_generator, grid=spec.grid)
    except UserError as error:
        warn(f"The start or the teacher cannot be scored. {error}")
        return Verdict([f"k-NN is {_percent(result):.1f}%."], result=_percent(result), fit=fit)
    share, count = _percent(result), len(result)
    figures = {
        "majority": 100 * int(counts.max()) / count,
        "start": _percent(start),
        "teacher": _percent(correct(_teacher_features(teacher, files))),
        "result": share,
        "error": math.sqrt(share * (100 - share) / count),
    }
    sizes = ["x".join(map(str, size)) for size in (spec.image_size, teacher.img_size)]
    lines = [
        f"k-NN top-1 on {count:,} held-out images, sampling error {figures['error']:.1f}:",
        f"  {figures['majority']:5.1f}%  always the largest class",
        f"  {figures['start']:5.1f}%  the start, {init or 'random weights'}, at {sizes[0]} px",
        f"  {figures['teacher']:5.1f}%  the teacher, {teacher.name}, at {sizes[1]} px",
        f"  {share:5.1f}%  the result, at {sizes[0]} px",
        f"The result has {_percent(results[None]):.1f}% with the centre crop and "
        f"{_percent(results['whole']):.1f}% with the whole image, and records the better.",
        compare(result, start),
    ]
    if share < figures["start"]:
        halfway = folder / "stage1" / ENCODER_FILE
        saved = {init: figures["start"]} if init else {}
        saved |= {
            str(halfway): _percent(score(load_encoder(halfway))),
            str(folder / ENCODER_FILE): share,
        }
        best = max(saved, key=saved.__getitem__)
        lines.append(f"The best saved encoder is {best}, with {saved[best]:.1f}%.")
    return Verdict(lines, **figures, fit=fit)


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
        return load_encoder(init, spec.image_size)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(first.randomness.seed)
        backbone = MODELS.build(first.model.backbone)
    return Encoder(EncoderWeights(spec, backbone.state_dict()))


def _teacher_features(teacher: Any, files: ImageFiles) -> Features:
    teacher = teacher.to(best_device())
    return collect(
        Features(names, teacher(images.to(best_device()) / 255).all_features()[:, 1:].mean(1))
        for names, images in centred_batches(files, teacher.img_size, batch_size=16)
    )


def _percent(correct: Tensor) -> float:
    return 100 * int(correct.sum()) / len(correct)
