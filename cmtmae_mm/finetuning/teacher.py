"""The teacher: a finished model as it is, or a frozen encoder with a head fitted to the labels."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.registry import MODELS, DefaultScope

from cmtmae_mm.data.ranges import reading_for_model
from cmtmae_mm.errors import UserError, some
from cmtmae_mm.evaluation.probes import fit_logistic
from cmtmae_mm.finetuning.choices import budget_of, forward_work
from cmtmae_mm.finetuning.labelled import Labelled
from cmtmae_mm.finetuning.plan import Plan, plan
from cmtmae_mm.finetuning.request import FinetuneRequest
from cmtmae_mm.image_options import ImageOptions
from cmtmae_mm.labels.boxes import has_masks
from cmtmae_mm.labels.samples import Sample, paths_of
from cmtmae_mm.labels.split import classes_in
from cmtmae_mm.labels.trained import TrainedPhotos
from cmtmae_mm.serve.predictor import Predictor
from cmtmae_mm.tasks import KINDS, task_of
from cmtmae_mm.tasks.recipe import Budget
from cmtmae_mm.weights.model_file import TaskModel, find_model, read_model, write_model
from cmtmae_mm.weights.spec import EncoderSpec
from cmtmae_mm.weights.starts import read_start

CPU_TEACHER, GPU_TEACHER = "facebook/dinov2-small", "facebook/dinov2-base"
# On a CPU: the backbone's multiply-adds over all photos, and the limits of its patches.
CPU_WORK, PATCHES, DENSE_PATCHES = 10e12, (64, 256), (350, 800)


def teacher_of(request: FinetuneRequest) -> str:
    return request.teacher or (GPU_TEACHER if torch.cuda.is_available() else CPU_TEACHER)


def finished_teacher(request: FinetuneRequest, labels: Labelled) -> TaskModel | None:
    """None for an ENCODER."""
    if not (model := find_model(source := teacher_of(request))):
        return None
    if task_of(model.model) is not KINDS[request.kind]:
        raise UserError(
            f"The teacher {source} is a model of another task.\n"
            "To teach with its backbone, write that out with `cmtmae export --encoder-only`."
        )
    if odd := set(model.classes) ^ set(labels.classes):
        raise UserError(
            f"The teacher and --train must have the same classes, and only one has {some(odd)}."
        )
    if has_masks(labels.train) and "mask_head" not in model.model["roi_head"]:
        raise UserError(f"The boxes of --train have masks, and the teacher {source} gives none.")
    return model


def teacher_predictor(model: TaskModel, given: ImageOptions, photos: list[Sample]) -> Predictor:
    """The teacher, set to read the photos with the `given` --range and --bands.

    It keeps its own bands where the student takes another number of them.
    """
    if given.channels != model.reading.channels:
        given = replace(given, bands=None)
    reading = reading_for_model(paths_of(photos), model.reading, given)
    return Predictor(model).with_reading(reading).on_device()


def plan_teacher(request: FinetuneRequest, labels: Labelled, masks: Path, unlabelled: int) -> Plan:
    """Of `request.encoder`. The options that size the student are not the teacher's."""
    task = KINDS[request.kind](labels.classes)
    spec = read_start(request.encoder).spec.as_standard(channels=None)
    photos = unlabelled + len(labels.train) + len(labels.val)
    budget = budget_of(task)._replace(frozen=1, work=math.inf)
    budget = _sized(budget, spec, photos, DENSE_PATCHES if task.is_dense else PATCHES)
    own = replace(
        request,
        image_size=None,
        batch_size=None,
        epochs=request.epochs if task.is_dense else None,
    )
    found = plan(own, labels._replace(notes=[]), masks, teacher_budget=budget)
    if task.is_dense and not torch.cuda.is_available():
        found.config.custom_hooks.append({"type": "mmpretrain.FrozenFeaturesHook"})
    return found


def _sized(budget: Budget, spec: EncoderSpec, photos: int, limits: tuple[int, int]) -> Budget:
    return (
        budget
        if torch.cuda.is_available()
        else budget._replace(patches=affordable_patches(spec, photos, limits))
    )


def affordable_patches(spec: EncoderSpec, photos: int, limits: tuple[int, int] = PATCHES) -> int:
    """For one pass over the photos on a CPU."""
    return round(
        min(max(CPU_WORK / photos / forward_work(spec.on_grid((1, 1))), limits[0]), limits[1])
    )


def fit_linear_teacher(
    config: Config, samples: list[Sample], classes: list[str], path: Path
) -> None:
    """Writes a classifier whose head is logistic regression on the frozen features."""
    with DefaultScope.overwrite_default_scope("mmpretrain"):
        (model := MODELS.build(config.model)).init_weights()
    metainfo = {
        "classes": classes,
        "trained_on": TrainedPhotos.of_samples(samples, classes).packed(),
    }
    write_model(path, config.to_dict(), metainfo, model.state_dict())
    predictor, rows = Predictor(read_model(path), trusted=True).on_device(), list[Any]()
    predictor.model.head.fc.register_forward_pre_hook(lambda _, inputs: rows.extend(inputs[0]))
    paths = list(dict.fromkeys(sample["img_path"] for sample in samples))
    read = [paths[each.number] for each in predictor.predictions(list(map(Path, paths)))]
    by_path = dict(zip(read, rows, strict=True))
    features = torch.stack([by_path[sample["img_path"]] for sample in samples]).cpu()
    targets = torch.tensor([[n in classes_in(s) for n in range(len(classes))] for s in samples])
    is_single = isinstance(samples[0]["gt_label"], int)
    # A few photos cannot tell each channel's spread, so all share one.
    mean = features.mean(0)
    spread = (features - mean).square().mean().sqrt().clamp(min=1e-6)
    weight, bias = fit_logistic(
        (features - mean) / spread,
        targets.int().argmax(1) if is_single else targets.float(),
        len(classes),
    )
    model.head.fc.load_state_dict(
        {"weight": weight / spread, "bias": bias - weight @ mean / spread}
    )
    write_model(path, config.to_dict(), metainfo, model.state_dict())
