"""Was the run worth it? Compares the result with the start and the teacher on held-out images."""

import math
from pathlib import Path
from typing import NamedTuple

import torch
from mmengine.config import Config
from mmpretrain.registry import MODELS
from torch import Tensor

from cmtmae_mm.data.sources.photos import gather_photos
from cmtmae_mm.errors import UserError
from cmtmae_mm.labels.class_folders import has_class_folders
from cmtmae_mm.models.encoder import Encoder, load_encoder
from cmtmae_mm.models.parts import build_part
from cmtmae_mm.pretraining.held_out import HeldOut, KnnScore, best_score
from cmtmae_mm.runtime.console import warn
from cmtmae_mm.weights.encoder_file import ENCODER_FILE, read_encoder
from cmtmae_mm.weights.spec import EncoderSpec, EncoderWeights
from cmtmae_mm.weights.starts import widened

FIGURES = ("majority", "start", "teacher", "result", "error")  # of a `Verdict`, for --json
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
    """The lines that the user reads, and their k-NN top-1 figures in percent, where known."""

    lines: list[str]
    majority: float | None = None
    start: float | None = None
    teacher: float | None = None
    result: float | None = None
    error: float | None = None  # the result's standard error
    fit: str | None = None  # `whole`, if that did better than the usual crop


def judge(
    folder: Path,
    stage1: Config,
    init: str | None,
    val: str | None,
    exclude: list[str] | None = None,
) -> Verdict:
    """Scores the run in this work folder on the class folders in `val`."""
    if not val:
        return Verdict([UNLABELLED, ADD_VAL])
    files = gather_photos(val, exclude)
    if not has_class_folders(files):
        return Verdict([UNLABELLED, SORT_VAL])

    encoder = load_encoder(folder / "stage2")
    spec = encoder.spec
    held_out = HeldOut(files, spec, stage1.optim_wrapper.get("precision", "fp32"))
    result_by_fit = held_out.score_fits(encoder, "The result")
    result = best_score(result_by_fit)
    try:
        start = best_score(held_out.score_fits(_start_encoder(stage1, init, spec), "The start"))
        teacher = build_part("target_generator", stage1.model.target_generator, grid=spec.grid)
    except UserError as error:
        warn(f"The start or the teacher cannot be scored. {error}")
        line = f"k-NN is {result.percent:.1f}%, {result.form}."
        return Verdict([line], result=result.percent, fit=result.fit)
    teacher_score = held_out.score_teacher(teacher)

    images = len(result.correct)
    lines = [
        f"k-NN top-1 on {images:,} held-out images, sampling error {result.error:.1f}:",
        f"  {result.majority:5.1f}%  always the largest class",
        _score_line(start, f"the start, {init or 'random weights'}", spec.image_size),
        _score_line(teacher_score, f"the teacher, {teacher.name}", teacher.img_size),
        _score_line(result, "the result", spec.image_size),
        "Each is scored as saved and with standardised channels, and has the better figure.",
    ]
    if len(result_by_fit) > 1:
        cropped, whole = result_by_fit
        lines.append(
            f"The result has {cropped.percent:.1f}% with the centre crop and "
            f"{whole.percent:.1f}% with the whole image, and records the better."
        )
    lines.append(describe_change(result.correct, start.correct))
    if result.percent < start.percent:
        lines.append(_name_best_encoder(folder, held_out, init, start, result))
    return Verdict(
        lines,
        majority=result.majority,
        start=start.percent,
        teacher=teacher_score.percent,
        result=result.percent,
        error=result.error,
        fit=result.fit,
    )


def describe_change(result: Tensor, start: Tensor) -> str:
    """Words McNemar's test at about 95%, from the images that each of the two gets right."""
    gained = int((result & ~start).sum())
    lost = int((start & ~result).sum())
    if gained == lost:
        return "The result is no better and no worse than the start."
    word = "better" if gained > lost else "worse"
    points = 100 * abs(gained - lost) / len(result)
    if abs(gained - lost) > 2 * math.sqrt(gained + lost):
        return f"The result is {word} than the start, by {points:.1f} points."
    return f"The result is {points:.1f} points {word} than the start, which chance could explain."


def _start_encoder(stage1: Config, init: str | None, spec: EncoderSpec) -> Encoder:
    """Returns the student as it was before the first step. Random weights are drawn again."""
    if init:
        return Encoder(widened(read_encoder(init), spec.channels), init, spec.image_size)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(stage1.randomness.seed)
        backbone = MODELS.build(stage1.model.backbone)
    return Encoder(EncoderWeights(spec, backbone.state_dict()))


def _score_line(score: KnnScore, name: str, image_size: tuple[int, int]) -> str:
    height, width = image_size
    return f"  {score.percent:5.1f}%  {name}, at {height}x{width} px, {score.form}"


def _name_best_encoder(
    folder: Path, held_out: HeldOut, init: str | None, start: KnnScore, result: KnnScore
) -> str:
    """Scores stage 1's encoder too. A tie goes to the start, and then to the result."""
    halfway = folder / "stage1" / ENCODER_FILE
    scores = {init: start} if init else {}
    scores[str(folder / ENCODER_FILE)] = result
    scores[str(halfway)] = best_score(held_out.score_fits(load_encoder(halfway), "Stage 1"))
    winner = max(scores, key=lambda path: scores[path].percent)
    return f"The best saved encoder is {winner}, with {scores[winner].percent:.1f}%."
