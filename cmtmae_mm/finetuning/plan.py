"""From a request and its labels to a config, and the samples of an epoch."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from mmengine.config import Config

from cmtmae_mm.data.ranges import reading_for, reading_for_model
from cmtmae_mm.errors import UserError, some
from cmtmae_mm.finetuning.choices import budget_of, choose, choose_length, choose_scale, photo_sizes
from cmtmae_mm.finetuning.configure import configure
from cmtmae_mm.finetuning.labelled import Labelled
from cmtmae_mm.finetuning.mirroring import mixed_by_mirroring
from cmtmae_mm.finetuning.request import FinetuneRequest
from cmtmae_mm.image_options import ImageOptions
from cmtmae_mm.labels.samples import Sample, paths_of
from cmtmae_mm.labels.split import classes_in
from cmtmae_mm.migrations import has_replaced_neck
from cmtmae_mm.runtime.devices import device_name
from cmtmae_mm.tasks import KINDS, task_of
from cmtmae_mm.tasks.base import DenseTask, Task
from cmtmae_mm.tasks.recipe import Budget, Choices
from cmtmae_mm.tasks.tiles import Size, windows
from cmtmae_mm.weights.model_file import find_model
from cmtmae_mm.weights.spec import EncoderSpec
from cmtmae_mm.weights.starts import read_start, widened_spec

FEW_STEPS = 20
REAL_SHARE = 0.15  # of a student's epoch, at least, is photos with real labels


class Plan(NamedTuple):
    config: Config
    epoch: Labelled  # as they are trained on and validated: repeated, or in tiles
    summary: str


def plan(
    request: FinetuneRequest,
    labels: Labelled,
    masks: Path,
    taught: Sequence[Sample] = (),
    teacher_budget: Budget | None = None,
) -> Plan:
    """`masks` gets those of tiles. `taught` has a teacher's labels, and a budget plans one."""
    task = KINDS[request.kind](labels.classes)
    budget = teacher_budget or budget_of(task)
    if taught:
        budget = budget._replace(
            steps=round(budget.taught * budget.steps), work=budget.taught * budget.work
        )
    start, values = _start(request, labels)
    choices = choose(request, start, labels.train, budget)._replace(is_teacher=bool(teacher_budget))
    tile, tiling = choose_scale(request, task, choices.size, labels.train)
    repeats = max(1, round(REAL_SHARE / (1 - REAL_SHARE) * len(taught) / len(labels.train)))
    train, val = (
        _in_tiles(task, own, tile, masks)
        for own in ([*labels.train * repeats, *taught], labels.val)
    )
    epoch = labels._replace(train=task.for_training(train), val=val)
    _check_shapes(epoch, choices)
    length = choose_length(request, choices, budget, len(epoch.train), len(val))
    recipe = task.recipe(choices, epoch.train)
    recipe.model["backbone"]["init_cfg"] = {"type": "Pretrained", "checkpoint": request.encoder}
    is_trained = task.is_dense or not choices.is_teacher  # or else only its head is fitted
    mixed = request.flip and is_trained and mixed_by_mirroring(labels, request.encoder, choices)
    request = replace(request, flip=False) if mixed else request
    config = configure(request, task, choices.spec, recipe, length)
    sizes = photo_sizes(labels.train) if task.is_dense else None
    recorded = {"tile": tile, "mask_values": labels.mask_values, "photo_sizes": sizes}
    config.update({key: value for key, value in recorded.items() if value})  # for the model file
    if len(epoch.train) < FEW_STEPS * length.batch:  # saving would take much of the time
        config.default_hooks.checkpoint.interval = config.train_cfg.val_interval
    if not val:
        config.val_dataloader = config.val_evaluator = config.val_cfg = None
    elif not task.is_dense:  # mmpretrain's means count a class that is absent as zero
        config.custom_hooks[0].factor = len(labels.classes) / len(
            set().union(*map(classes_in, val))
        )
    (height, width), scored = choices.size, f"{len(labels.val):,} {labels.val_origin}"
    lines = [
        ("Model", f"{request.encoder} at {height}x{width} px, with {recipe.name}"),
        ("Trained", _trained(choices)),
        ("Head", "" if choices.is_teacher else _keep_head(request.encoder, task, config)),
        ("Classes", f"{len(labels.classes):,}: {some(labels.classes, 8)}"),
        (
            "Photos",
            f"{len(labels.train):,} to train on, {scored if val else 'too few to hold any out'}",
        ),
        ("Taught", f"{len(taught):,} more, with the teacher's labels" if taught else ""),
        ("Tiles", tiling),
        ("Flips", f"none, since mirroring would mix {mixed}" if mixed else ""),
        (
            "Length",
            f"{length.epochs} epochs, {length.batch} {'tiles' if tile else 'photos'} a step",
        ),
        ("Device", f"{request.devices} x {device_name()}"),
        *(("Labels", note) for note in labels.notes),
        ("Values", values),
    ]
    return Plan(config, epoch, "\n".join(f"{label:<9} {line}" for label, line in lines if line))


def _start(request: FinetuneRequest, labels: Labelled) -> tuple[EncoderSpec, str]:
    """With the bands and range of these photos, and a line about them."""
    spec = read_start(request.encoder).spec
    spec = spec if spec.is_timm else spec.as_standard(channels=None)
    reading, note = reading_for(paths_of(labels.train), spec.reading, request.reading)
    if reading.range is None:  # so deep photos among those that are scored need --range
        reading_for_model(paths_of(labels.val), reading, ImageOptions())
    spec = replace(spec, reading=ImageOptions(reading.bands, reading.range))
    return widened_spec(spec, reading.channels), note


def _in_tiles(task: Task, samples: list[Sample], tile: Size | None, masks: Path) -> list[Sample]:
    if not (tile and isinstance(task, DenseTask)):
        return samples
    tiles = (list(chain(*windows((s["height"], s["width"]), tile))) for s in samples)
    return [part for s, own in zip(samples, tiles, strict=True) for part in task.cut(s, own, masks)]


def _check_shapes(labels: Labelled, choices: Choices) -> None:
    """A detector's input keeps each photo's shape, and must keep a row of it."""
    for sample in (each for each in (*labels.train, *labels.val) if "instances" in each):
        short, long = sorted((sample["width"], sample["height"]))
        if short * max(choices.size) < long:
            raise UserError(
                f"{sample['img_path']} is too thin to train on. Cut it up, or --exclude it."
            )


def _trained(choices: Choices) -> str:
    depth = choices.spec.depth
    if choices.is_teacher or not depth:
        return "the head" if choices.is_teacher else "all layers"
    return f"the head and the last {depth - choices.frozen_blocks} of {depth} blocks"


def _keep_head(source: str, task: Task, config: Config) -> str:
    """Where the start is a finished model of this task. Returns a line about it."""
    if (
        not (model := find_model(source))
        or task_of(model.model) is not type(task)
        or not model.spec
    ):
        return ""
    if not (kept := set(model.classes) & set(task.classes)):
        return ""
    if has_replaced_neck(model.model):
        return "new, since the start has an earlier release's neck; its encoder is kept"
    config.custom_hooks.append({"type": "mmpretrain.KeepHeadHook", "model": source})
    gone = set(model.classes) - kept
    return f"kept for {some(kept, 8)}" + f"; not for {some(gone)}, which --train lacks" * bool(gone)
