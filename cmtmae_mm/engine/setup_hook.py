"""What `CMTMAE` needs from any runner. The model registers this hook itself."""

import copy
from typing import Any

import torch
from mmengine.dist import broadcast
from mmengine.hooks import CheckpointHook, Hook
from mmengine.runner import Runner
from mmpretrain.registry import HOOKS
from torch import nn

from cmtmae_mm.data.pipelines import channel_orders, check_orders_agree, sections, type_name
from cmtmae_mm.engine.optim.wrapper import GuardedOptimWrapper, precision_of
from cmtmae_mm.engine.sample_crops import sample_inputs
from cmtmae_mm.errors import UserError
from cmtmae_mm.models import CMTMAE
from cmtmae_mm.models.architecture import pretrained_in
from cmtmae_mm.models.preprocessor import normalisation_mismatch
from cmtmae_mm.models.stage1 import find_stage1, load_stage1
from cmtmae_mm.runtime.compiling import STEPS_WORTH_COMPILING, compiling_failure
from cmtmae_mm.runtime.console import warn
from cmtmae_mm.runtime.devices import unwrapped
from cmtmae_mm.version import __version__
from cmtmae_mm.weights.origin import LOCAL, Training, shareable


@HOOKS.register_module()
class MomentumHook(Hook):
    """Acts once after each optimiser step, under any loop. `SetupHook` adds it if it is missing."""

    priority = "HIGH"

    def after_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        model = unwrapped(runner.model)
        first = self is next(hook for hook in runner.hooks if isinstance(hook, MomentumHook))
        if first and model.momentum_encoder and runner.optim_wrapper.should_update():
            model.momentum_encoder.update(model.backbone)


CROPS_AT_ONCE = 16


def stage1_source(config: Any, own: str | None) -> str | None:
    """The top-level key wins over the model's."""
    return config.get("stage1_from") or own


@HOOKS.register_module()
class SetupHook(Hook):
    """Starts stage 2, centres the teachers, moves the schedules, and adds `MomentumHook`.

    It also refuses settings that would be ignored.
    """

    priority = "HIGHEST"

    def before_train(self, runner: Runner) -> None:
        if self is not next(hook for hook in runner.hooks if isinstance(hook, SetupHook)):
            return
        model: CMTMAE = unwrapped(runner.model)
        _check_validation(runner)
        _check_colours(runner.cfg, model.data_preprocessor)
        if whole := {"backbone", "neck"} & {*_as_list(runner.cfg.get("activation_checkpointing"))}:
            raise UserError(
                f"activation_checkpointing would not act on the {whole.pop()}'s blocks. "
                "Set model.backbone.with_cp=True and model.neck.with_cp=True."
            )
        source = stage1_source(runner.cfg, model.stage1_from)
        if source and model.stage == 1:
            find_stage1(source, model.stage)
        if model.stage == 2 and not runner._has_loaded:
            checkpoint = load_stage1(model, source)
            if isinstance(runner.optim_wrapper, GuardedOptimWrapper):
                begun_in = checkpoint.content.get("optimizer", {}).get("precision")
                runner.optim_wrapper.keep_cpu_precision(begun_in)
            if hasattr(runner.train_loop, "history"):
                runner.train_loop.history = checkpoint.record.history
        spec = model.backbone.loaded_spec
        if spec and (mismatch := normalisation_mismatch(spec, model.data_preprocessor)):
            raise UserError(mismatch)
        if files := getattr(runner.train_dataloader.dataset, "files", None):
            model.backbone.note_inputs(reading=getattr(files, "reading", None))
        model.set_teacher_precision(precision_of(runner.optim_wrapper) == "bf16")
        model.set_progress(runner.iter / runner.max_iters)
        _record_origin(model, runner, source)
        _check_crop_size(runner)
        _set_centres(model, runner)
        _choose_compiling(model, runner.max_iters)
        if runner.model is not model:
            runner.model.register_forward_pre_hook(_pass_on_alphas)
        if not any(isinstance(hook, MomentumHook) for hook in runner.hooks):
            runner.register_hook(MomentumHook())

    def before_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        unwrapped(runner.model).set_progress(runner.iter / runner.max_iters)

    def after_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        model = unwrapped(runner.model)
        runner.message_hub.update_scalar("train/alpha", model.target_alpha)
        for training in model.backbone.origin[-1:]:
            training["steps"] = runner.iter + 1


def _record_origin(model: CMTMAE, runner: Runner, stage1: str | None) -> None:
    """Adds this run to those that made the student. A resumed run is the last of them already."""
    student = model.backbone
    earlier = copy.deepcopy(student.spec().origin)
    if runner.iter and earlier:
        student.origin = earlier
        return
    start = None
    if student.init_cfg and not earlier:
        start = shareable(pretrained_in(student.init_cfg)[0])
    elif (stage1 or runner.cfg.get("load_from")) and not earlier:  # a file without a record
        start = LOCAL
    training = Training(
        recipe=runner.cfg.get("recipe"),
        stage=model.stage,
        start=start,
        teachers=[shareable(teacher.name) for teacher in model.teachers.values()],
        steps=runner.iter,
        images=len(runner.train_dataloader.dataset),
        version=__version__,
    )
    student.origin = (*earlier, training)


def _check_crop_size(runner: Runner) -> None:
    if type_name(runner.cfg.get("train_cfg")) == "PretrainLoop":  # which supplies it
        return
    for section in sections([runner.cfg.get(f"{split}_dataloader") for split in ("train", "val")]):
        if type_name(section) == "ImageCrops" and not section.get("size"):
            raise UserError("Under a stock loop, ImageCrops needs dataset.size=(HEIGHT, WIDTH).")


@torch.no_grad()
def _set_centres(model: CMTMAE, runner: Runner) -> None:
    """A run keeps those that it began with, which are zero if its checkpoint has none."""
    centres = model.centres
    if centres and runner.iter == 0:
        batches = sample_inputs(model, runner.train_dataloader).split(CROPS_AT_ONCE)
        for name, centre in centres.items():
            with torch.compiler.set_stance("force_eager"):
                outputs = (model.ask(name, model.crops(inputs)) for inputs in batches)
                centre.measure(torch.cat([output.all_features() for output in outputs]))
            for measured in centre.buffers():
                broadcast(measured)  # the ranks must stay bit-equal
    for centre in centres.values():
        centre.is_measured = True


def _choose_compiling(model: CMTMAE, steps: int) -> None:
    is_worth_it = model.device.type == "cuda" and steps >= STEPS_WORTH_COMPILING
    if model.config["compile_blocks"] == "auto" and is_worth_it:
        model.set_compiled(True)
    if model.is_compiled and (cause := compiling_failure(model.device)):
        warn(f"torch.compile fails here, so the run goes on without it, slower: {cause}.")
        model.set_compiled(False)


def _pass_on_alphas(wrapper: nn.Module, arguments: tuple) -> None:
    """On several ranks, a hook's `runner.model.alpha = ...` lands on the model's wrapper."""
    for name in vars(wrapper).keys() & {"alpha", "mask_alpha", "target_alpha"}:
        setattr(wrapper.module, name, vars(wrapper).pop(name))


def _as_list(value: Any) -> list:
    return list(value) if isinstance(value, list | tuple) else [value] if value else []


def _check_validation(runner: Runner) -> None:
    if runner.val_loop:
        for metric in runner.val_loop.evaluator.metrics:
            if type(metric).__module__.startswith("mmpretrain."):
                raise UserError(
                    f"val_evaluator has {type(metric).__name__}, which needs class scores. "
                    "Pre-training gives features: use dict(type='KNNAccuracy'), or [] for the loss."
                )
        return
    schedulers = _as_list(runner.param_schedulers)
    idle = [type(each).__name__ for each in schedulers if getattr(each, "need_val_args", False)]
    idle += ["save_best" for h in runner.hooks if isinstance(h, CheckpointHook) and h.save_best]
    if idle:
        raise UserError(
            f"{idle[0]} acts on validation. Set val_dataloader, val_cfg and val_evaluator."
        )


def _check_colours(config: Any, preprocessor: Any) -> None:
    loaders = (config.get(f"{split}_dataloader") or {} for split in ("train", "val"))
    datasets = [loader["dataset"] for loader in loaders if "dataset" in loader]
    if (
        datasets
        and type_name(datasets[0]) == "ImageCrops"
        and type_name(config.train_cfg) == "PretrainLoop"
    ):
        del datasets[0]  # its batches are always RGB
    orders = {order for dataset in datasets for order in channel_orders(dataset)}
    check_orders_agree(orders)
    if preprocessor.to_rgb is None and "unknown" in orders:
        raise UserError(
            "The channel order of a pipeline is not known. Set model.data_preprocessor.to_rgb "
            "to True if it gives BGR, as OpenMMLab's do, or to False if it gives RGB."
        )
    for order in orders - {"unknown"}:
        if preprocessor.to_rgb is None:
            preprocessor.to_rgb = order == "BGR"
        elif preprocessor.to_rgb != (order == "BGR"):
            raise UserError(
                f"The pipeline gives {order}, and the student and the teacher need RGB. "
                f"Set the data preprocessor's to_rgb={order == 'BGR'}."
            )
