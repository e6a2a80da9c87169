"""From a request and its labels to a config, and the samples of an epoch."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mmengine.config import Config

from cmtmae_mm.data.ranges import reading_for_predicting, reading_for_training
from cmtmae_mm.errors import some
from cmtmae_mm.finetuning.choices import (
    budget_of,
    choose_length,
    choose_model,
    choose_tiling,
    photo_sizes,
)
from cmtmae_mm.finetuning.configure import configure
from cmtmae_mm.finetuning.labelled import TrainValLabels
from cmtmae_mm.finetuning.mirroring import mixed_by_mirroring
from cmtmae_mm.finetuning.request import FinetuneRequest
from cmtmae_mm.image_options import ImageOptions
from cmtmae_mm.labels.samples import Sample, paths_of
from cmtmae_mm.migrations import has_replaced_neck
from cmtmae_mm.runtime.devices import device_name
from cmtmae_mm.tasks import task_of
from cmtmae_mm.tasks.base import Task
from cmtmae_mm.tasks.config_parts import Budget, ModelChoices
from cmtmae_mm.tasks.tiles import HeightWidth, tiles_of
from cmtmae_mm.weights.model_file import find_model
from cmtmae_mm.weights.spec import EncoderSpec
from cmtmae_mm.weights.starts import read_start, widened_spec

REAL_SHARE = 0.15  # of a student's epoch, at least, is photos with real labels


class RunPlan(NamedTuple):
    config: Config
    epoch_samples: TrainValLabels  # as they are trained on and validated: repeated, or in tiles
    summary: list[tuple[str, str]]  # topics, each with a line that may be empty

    def describe(self, *topics: str) -> str:
        """Returns the summary's lines on these topics, or on all."""
        return "\n".join(
            f"{topic:<9} {line}"
            for topic, line in self.summary
            if line and (topic in topics or not topics)
        )


def plan_run(
    request: FinetuneRequest,
    labels: TrainValLabels,
    masks: Path,
    taught: Sequence[Sample] = (),
    teacher_budget: Budget | None = None,
) -> RunPlan:
    """Plans the training of one model.

    Args:
        masks: The folder for the label files of tiles.
        taught: Samples with a teacher's labels, to train on beside `labels`.
        teacher_budget: Makes the model a teacher, within this budget.
    """
    task = request.task_class(labels.classes)
    budget = teacher_budget or _student_budget(task, is_taught=bool(taught))
    start, values_note = _start_for(request, labels)
    choices = choose_model(request, task, start, labels.train, budget)
    choices = choices._replace(is_teacher=teacher_budget is not None)
    tile, tiles_note = choose_tiling(request, task, choices.size, labels.train)
    epoch = _epoch(task, labels, taught, tile, masks)
    parts = task.config_parts(choices, epoch.train, epoch.val)
    length = choose_length(request, choices, budget, len(epoch.train), len(epoch.val))
    flips, flips_note = _choose_flips(request, task, labels, choices)

    config = configure(replace(request, flip=flips), task, choices, parts, length, len(epoch.train))
    if not (epoch.val and parts.curve):
        config.val_dataloader = config.val_evaluator = config.val_cfg = None
    _record_for_model_file(config, task, labels, tile)
    head_note = "" if choices.is_teacher else _keep_head(request.encoder, task, config)

    height, width = choices.size
    scored = f"{len(labels.val):,} {labels.val_origin}" if epoch.val else "too few to hold any out"
    unit = "tiles" if tile else "photos"
    summary = [
        ("Model", f"{request.encoder} at {height}x{width} px, with {parts.description}"),
        ("Trained", _trained_layers(choices)),
        ("Head", head_note),
        ("Classes", f"{len(labels.classes):,}: {some(labels.classes, 8)}"),
        ("Photos", f"{len(labels.train):,} to train on, {scored}"),
        ("Taught", f"{len(taught):,} more, with the teacher's labels" if taught else ""),
        ("Tiles", tiles_note),
        ("Flips", flips_note),
        ("Length", f"{length.epochs} epochs, {length.batch} {unit} a step"),
        ("Device", f"{request.devices} x {device_name()}"),
    ]
    summary += [("Labels", note) for note in labels.notes]
    summary.append(("Values", values_note))
    return RunPlan(config, epoch, summary)


def _student_budget(task: Task, is_taught: bool) -> Budget:
    budget = budget_of(task)
    if not is_taught:
        return budget
    share = budget.student_share
    return budget._replace(steps=round(share * budget.steps), work=share * budget.work)


def _start_for(request: FinetuneRequest, labels: TrainValLabels) -> tuple[EncoderSpec, str]:
    """Returns the encoder's spec, set to read these photos, and a line about their values."""
    spec = read_start(request.encoder).spec
    if not spec.is_timm:
        spec = spec.as_standard(channels=None)
    reading, note = reading_for_training(paths_of(labels.train), spec.reading, request.reading)
    check_readable(labels.val, reading)
    spec = replace(spec, reading=replace(reading, fit=None))
    return widened_spec(spec, reading.channels), note


def check_readable(photos: list[Sample], reading: ImageOptions) -> None:
    """Refuses deep photos where those of training, having 8 bits, gave the model no range."""
    if reading.range is None:
        reading_for_predicting(paths_of(photos), reading, ImageOptions())


def _epoch(
    task: Task,
    labels: TrainValLabels,
    taught: Sequence[Sample],
    tile: HeightWidth | None,
    masks: Path,
) -> TrainValLabels:
    repeats = max(1, round(REAL_SHARE / (1 - REAL_SHARE) * len(taught) / len(labels.train)))
    train = _in_tiles(task, [*labels.train * repeats, *taught], tile, masks)
    if taught:
        train = task.pseudo_labeller().in_one_form(train, labels.classes)
    return labels._replace(train=train, val=_in_tiles(task, labels.val, tile, masks))


def _in_tiles(
    task: Task, samples: list[Sample], tile: HeightWidth | None, masks: Path
) -> list[Sample]:
    if not (tile and task.tiler):
        return samples
    parts = []
    for sample in samples:
        parts += task.tiler.cut(sample, tiles_of(sample, tile), masks)
    return parts


def _choose_flips(
    request: FinetuneRequest, task: Task, labels: TrainValLabels, choices: ModelChoices
) -> tuple[bool, str]:
    """Returns whether photos are mirrored in training, and a line about that."""
    is_only_fitted = choices.is_teacher and task.pseudo_labeller().fits_linear_head
    if not request.flip or is_only_fitted:
        return request.flip, ""
    views = task.views(labels.train, choices.spec)
    mixed = mixed_by_mirroring(labels.classes, views or (), request.encoder, choices)
    if mixed:
        return False, f"none, since mirroring would mix {mixed}"
    if views is None:
        return True, f"not checked for `{task.name}`; if left and right matter, add --no-flip"
    return True, ""


def _record_for_model_file(
    config: Config, task: Task, labels: TrainValLabels, tile: HeightWidth | None
) -> None:
    if tile:
        config.tile = tile
    if labels.mask_values:
        config.mask_values = labels.mask_values
    if task.tiler:  # `predict` then knows a photo that is far larger
        config.photo_sizes = photo_sizes(labels.train)


def _keep_head(source: str, task: Task, config: Config) -> str:
    """Keeps the head of a start that is a finished model of this task, and says what it keeps."""
    model = find_model(source)
    if not model or not model.spec or task_of(model.model) is not type(task):
        return ""
    kept = set(model.classes) & set(task.classes)
    if not kept:
        return ""
    if has_replaced_neck(model.model):
        return "new, since the start has an earlier release's neck; its encoder is kept"
    config.custom_hooks.append({"type": "mmpretrain.KeepHeadHook", "model": source})
    note = f"kept for {some(kept, 8)}"
    dropped = set(model.classes) - kept
    return f"{note}; not for {some(dropped)}, which --train lacks" if dropped else note


def _trained_layers(choices: ModelChoices) -> str:
    if choices.is_teacher:
        return "the head"
    depth = choices.spec.depth
    if not depth:
        return "all layers"
    return f"the head and the last {depth - choices.frozen_blocks} of {depth} blocks"
