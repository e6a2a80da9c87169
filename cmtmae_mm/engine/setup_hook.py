"""What `CMTMAE` needs from any runner. The model registers `SetupHook` itself."""

import copy
from typing import Any

import torch
from mmengine.config import Config
from mmengine.dist import broadcast
from mmengine.hooks import CheckpointHook, Hook
from mmengine.runner import Runner
from mmpretrain.registry import HOOKS
from torch import nn

from cmtmae_mm.data.pipelines import channel_orders, check_orders_agree, sections, type_name
from cmtmae_mm.engine.optim.wrapper import GuardedOptimWrapper, precision_of
from cmtmae_mm.engine.sample_crops import sample_inputs
from cmtmae_mm.engine.start import stage1_source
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

CROPS_PER_CENTRE_PASS = 16


@HOOKS.register_module()
class SetupHook(Hook):
    """Starts stage 2, centres the teachers, moves the schedules, and adds `MomentumHook`.

    It also refuses settings that would be ignored.
    """

    priority = "HIGHEST"

    def before_train(self, runner: Runner) -> None:
        if self is not _first_hook(runner, SetupHook):
            return
        model: CMTMAE = unwrapped(runner.model)
        _check_validation(runner)
        _settle_colours(runner.cfg, model.data_preprocessor)
        _check_activation_checkpointing(runner.cfg)

        stage1 = stage1_source(runner.cfg, model.stage1_from)
        if stage1 and model.stage == 1:
            find_stage1(stage1, model.stage)  # which refuses it
        if model.stage == 2 and not runner._has_loaded:
            _start_stage2(model, runner, stage1)
        _check_normalisation(model)
        _check_crop_size(runner.cfg)

        files = getattr(runner.train_dataloader.dataset, "files", None)
        if files:
            model.backbone.note_inputs(reading=getattr(files, "reading", None))
        model.set_teacher_precision(precision_of(runner.optim_wrapper) == "bf16")
        model.set_progress(runner.iter / runner.max_iters)
        _record_origin(model, runner, stage1)
        _set_centres(model, runner)
        _choose_compiling(model, runner.max_iters)
        if runner.model is not model:
            runner.model.register_forward_pre_hook(_pass_on_alphas)
        if not _first_hook(runner, MomentumHook):
            runner.register_hook(MomentumHook())

    def before_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        unwrapped(runner.model).set_progress(runner.iter / runner.max_iters)

    def after_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        model = unwrapped(runner.model)
        runner.message_hub.update_scalar("train/alpha", model.target_alpha)
        if model.backbone.origin:
            model.backbone.origin[-1]["steps"] = runner.iter + 1


@HOOKS.register_module()
class MomentumHook(Hook):
    """Updates the momentum encoder once after each optimiser step, under any loop."""

    priority = "HIGH"

    def after_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        if self is not _first_hook(runner, MomentumHook):
            return
        model = unwrapped(runner.model)
        if model.momentum_encoder and runner.optim_wrapper.should_update():
            model.momentum_encoder.update(model.backbone)


def _first_hook(runner: Runner, hook_class: type[Hook]) -> Hook | None:
    """Returns the one that acts, since a config may name a hook that the model adds too."""
    return next((hook for hook in runner.hooks if isinstance(hook, hook_class)), None)


# Settings that would be ignored or misread.


def _check_validation(runner: Runner) -> None:
    if runner.val_loop:
        for metric in runner.val_loop.evaluator.metrics:
            if type(metric).__module__.startswith("mmpretrain."):
                raise UserError(
                    f"val_evaluator has {type(metric).__name__}, which needs class scores. "
                    "Pre-training gives features: use dict(type='KNNAccuracy'), or [] for the loss."
                )
        return
    need_validation = [
        type(scheduler).__name__
        for scheduler in _listed(runner.param_schedulers)
        if getattr(scheduler, "need_val_args", False)
    ]
    if any(isinstance(hook, CheckpointHook) and hook.save_best for hook in runner.hooks):
        need_validation.append("save_best")
    if need_validation:
        raise UserError(
            f"{need_validation[0]} acts on validation. "
            "Set val_dataloader, val_cfg and val_evaluator."
        )


def _settle_colours(config: Config, preprocessor: Any) -> None:
    """Has the preprocessor give RGB where the config leaves that open, or checks that it does."""
    datasets = [loader["dataset"] for loader in _loaders(config) if "dataset" in loader]
    is_our_loop = type_name(config.get("train_cfg")) == "PretrainLoop"
    if is_our_loop and datasets and type_name(datasets[0]) == "ImageCrops":
        del datasets[0]  # its batches are always RGB
    orders = {order for dataset in datasets for order in channel_orders(dataset)}
    check_orders_agree(orders)
    if preprocessor.to_rgb is None and "unknown" in orders:
        raise UserError(
            "The channel order of a pipeline is not known. Set model.data_preprocessor.to_rgb "
            "to True if it gives BGR, as OpenMMLab's do, or to False if it gives RGB."
        )
    for order in orders - {"unknown"}:
        needs_swap = order == "BGR"
        if preprocessor.to_rgb is None:
            preprocessor.to_rgb = needs_swap
        elif preprocessor.to_rgb != needs_swap:
            raise UserError(
                f"The pipeline gives {order}, and the student and the teacher need RGB. "
                f"Set the data preprocessor's to_rgb={needs_swap}."
            )


def _check_activation_checkpointing(config: Config) -> None:
    for module in _listed(config.get("activation_checkpointing")):
        if module in ("backbone", "neck"):
            raise UserError(
                f"activation_checkpointing would not act on the {module}'s blocks. "
                "Set model.backbone.with_cp=True and model.neck.with_cp=True."
            )


def _check_normalisation(model: CMTMAE) -> None:
    spec = model.backbone.loaded_spec
    mismatch = normalisation_mismatch(spec, model.data_preprocessor) if spec else None
    if mismatch:
        raise UserError(mismatch)


def _check_crop_size(config: Config) -> None:
    if type_name(config.get("train_cfg")) == "PretrainLoop":  # whose runner supplies it
        return
    for section in sections(_loaders(config)):
        if type_name(section) == "ImageCrops" and not section.get("size"):
            raise UserError("Under a stock loop, ImageCrops needs dataset.size=(HEIGHT, WIDTH).")


def _loaders(config: Config) -> list[dict]:
    return [config.get(key) or {} for key in ("train_dataloader", "val_dataloader")]


def _listed(value: Any) -> list:
    """Returns a list for one of mmengine's settings that take nothing, one value or several."""
    if isinstance(value, list | tuple):
        return list(value)
    return [value] if value else []


# Preparing the model.


def _start_stage2(model: CMTMAE, runner: Runner, stage1: str | None) -> None:
    """Takes over stage 1's weights, precision and history."""
    checkpoint = load_stage1(model, stage1)
    if isinstance(runner.optim_wrapper, GuardedOptimWrapper):
        begun_in = checkpoint.content.get("optimizer", {}).get("precision")
        runner.optim_wrapper.keep_cpu_precision(begun_in)
    if hasattr(runner.train_loop, "history"):
        runner.train_loop.history = checkpoint.record.history


def _record_origin(model: CMTMAE, runner: Runner, stage1: str | None) -> None:
    """Adds this run to those that made the student. A resumed run is the last of them already."""
    student = model.backbone
    earlier = copy.deepcopy(student.spec().origin)
    if runner.iter and earlier:
        student.origin = earlier
        return
    start = None
    if not earlier and student.init_cfg:
        start = shareable(pretrained_in(student.init_cfg)[0])
    elif not earlier and (stage1 or runner.cfg.get("load_from")):  # a file without a record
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


@torch.no_grad()
def _set_centres(model: CMTMAE, runner: Runner) -> None:
    """Measures the teachers' centres. A resumed run keeps its own, which may be zero."""
    if model.centres and runner.iter == 0:
        batches = sample_inputs(model, runner.train_dataloader).split(CROPS_PER_CENTRE_PASS)
        for name, centre in model.centres.items():
            with torch.compiler.set_stance("force_eager"):
                outputs = (model.ask(name, model.crops(inputs)) for inputs in batches)
                centre.measure(torch.cat([output.all_features() for output in outputs]))
            for buffer in centre.buffers():
                broadcast(buffer)  # the ranks must stay bit-equal
    for centre in model.centres.values():
        centre.is_measured = True


def _choose_compiling(model: CMTMAE, steps: int) -> None:
    is_worth_it = model.device.type == "cuda" and steps >= STEPS_WORTH_COMPILING
    if model.config["compile_blocks"] == "auto" and is_worth_it:
        model.set_compiled(True)
    failure = compiling_failure(model.device) if model.is_compiled else None
    if failure:
        warn(f"torch.compile fails here, so the run goes on without it, slower: {failure}.")
        model.set_compiled(False)


def _pass_on_alphas(wrapper: nn.Module, arguments: tuple) -> None:
    """On several ranks, a hook's `runner.model.alpha = ...` lands on the model's wrapper."""
    for name in vars(wrapper).keys() & {"alpha", "mask_alpha", "target_alpha"}:
        setattr(wrapper.module, name, vars(wrapper).pop(name))
