"""The teacher: a finished model as it is, or a frozen encoder with a head fitted to the labels."""

import math
from dataclasses import replace
from pathlib import Path

import torch
from mmengine.config import Config
from mmengine.registry import MODELS, DefaultScope
from torch import Tensor

from cmtmae_mm.errors import UserError, some
from cmtmae_mm.evaluation.probes import fit_logistic
from cmtmae_mm.finetuning.choices import budget_of, forward_work
from cmtmae_mm.finetuning.labelled import TrainValLabels
from cmtmae_mm.finetuning.plan import RunPlan, plan_run
from cmtmae_mm.finetuning.request import FinetuneRequest
from cmtmae_mm.labels.samples import Sample
from cmtmae_mm.labels.trained import TrainedPhotos
from cmtmae_mm.serve.predictor import Predictor
from cmtmae_mm.tasks import task_of
from cmtmae_mm.weights.model_file import TaskModel, find_model, read_model, write_model
from cmtmae_mm.weights.spec import EncoderSpec
from cmtmae_mm.weights.starts import read_start

CPU_TEACHER, GPU_TEACHER = "facebook/dinov2-small", "facebook/dinov2-base"
CPU_WORK = 10e12  # a backbone's multiply-adds, in one pass over all photos on a CPU


def teacher_of(request: FinetuneRequest) -> str:
    return request.teacher or (GPU_TEACHER if torch.cuda.is_available() else CPU_TEACHER)


def finished_teacher(request: FinetuneRequest, labels: TrainValLabels) -> TaskModel | None:
    """Returns the teacher if it is a MODEL that fits the labels, and None for an ENCODER."""
    source = teacher_of(request)
    model = find_model(source)
    if not model:
        return None
    if task_of(model.model) is not request.task_class:
        raise UserError(
            f"The teacher {source} is a model of another task.\n"
            "To teach with its backbone, write that out with `cmtmae export --encoder-only`."
        )
    unshared = set(model.classes) ^ set(labels.classes)
    if unshared:
        raise UserError(
            "The teacher and --train must have the same classes, and only one has "
            f"{some(unshared)}."
        )
    request.task_class.pseudo_labeller().check_teacher(model, source, labels.train)
    return model


def plan_teacher(
    request: FinetuneRequest, encoder: str, labels: TrainValLabels, masks: Path, unlabelled: int
) -> RunPlan:
    """Plans a head on a frozen encoder. The options that size the student are not the teacher's."""
    task = request.task_class(labels.classes)
    labeller = task.pseudo_labeller()
    is_on_cpu = not torch.cuda.is_available()
    spec = read_start(encoder).spec.as_standard(channels=None)
    budget = budget_of(task)._replace(frozen_share=1, work=math.inf)
    if is_on_cpu:
        patches = affordable_patches(
            spec, unlabelled + len(labels.samples), labeller.teacher_patches
        )
        budget = budget._replace(patches=patches)

    epochs = None if labeller.fits_linear_head else request.epochs
    request = replace(request, encoder=encoder, image_size=None, batch_size=None, epochs=epochs)
    plan = plan_run(request, labels._replace(notes=[]), masks, teacher_budget=budget)
    if is_on_cpu and not labeller.fits_linear_head:
        plan.config.custom_hooks.append({"type": "mmpretrain.FrozenFeaturesHook"})
    return plan


def affordable_patches(spec: EncoderSpec, photos: int, limits: tuple[int, int]) -> int:
    """Returns the patches of an input, within `limits`, for one pass over the photos on a CPU."""
    fewest, most = limits
    affordable = CPU_WORK / photos / forward_work(spec.on_grid((1, 1)))
    return round(min(max(affordable, fewest), most))


def fit_linear_teacher(config: Config, labels: TrainValLabels, targets: Tensor, path: Path) -> None:
    """Writes a classifier whose head is logistic regression on the frozen features."""
    with DefaultScope.overwrite_default_scope(config.default_scope):
        model = MODELS.build(config.model)
        model.init_weights()
    trained = TrainedPhotos.of_samples(labels.train, labels.classes)
    metainfo = {"classes": labels.classes, "trained_on": trained.packed()}
    # The features come from a model file along `predict`'s path, as they will when it teaches.
    write_model(path, config.to_dict(), metainfo, model.state_dict())
    features = _head_inputs(Predictor.of(read_model(path), trusted=True).on_device(), labels.train)

    # A few photos cannot tell each channel's spread, so all share one.
    mean = features.mean(0)
    spread = (features - mean).square().mean().sqrt().clamp(min=1e-6)
    weight, bias = fit_logistic((features - mean) / spread, targets, len(labels.classes))
    model.head.fc.load_state_dict(
        {"weight": weight / spread, "bias": bias - weight @ mean / spread}
    )
    write_model(path, config.to_dict(), metainfo, model.state_dict())


def _head_inputs(predictor: Predictor, samples: list[Sample]) -> Tensor:
    rows: list[Tensor] = []
    predictor.network.head.fc.register_forward_pre_hook(lambda _, inputs: rows.extend(inputs[0]))
    paths = list(dict.fromkeys(Path(sample["img_path"]) for sample in samples))
    read = [paths[prediction.number] for prediction in predictor.predictions(paths)]
    by_path = dict(zip(read, rows, strict=True))
    return torch.stack([by_path[Path(sample["img_path"])] for sample in samples]).cpu()
