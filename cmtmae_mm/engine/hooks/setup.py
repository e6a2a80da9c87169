"""What `CMTMAE` needs from any runner. The model registers this hook itself."""

from collections.abc import Iterable
from typing import Any, cast

import torch
from mmengine.hooks import CheckpointHook, Hook
from mmengine.runner import Runner
from mmpretrain.registry import HOOKS
from torch import Tensor

from cmtmae_mm.data.pipelines import channel_orders, type_name
from cmtmae_mm.engine.hooks.momentum import MomentumHook
from cmtmae_mm.engine.optim.wrapper import precision_of
from cmtmae_mm.errors import UserError
from cmtmae_mm.models import CMTMAE, TeacherOutput
from cmtmae_mm.models.preprocessor import normalisation_mismatch
from cmtmae_mm.models.stage1 import find_stage1, load_stage1
from cmtmae_mm.runtime.compiling import compiling_failure
from cmtmae_mm.runtime.devices import unwrapped
from cmtmae_mm.runtime.log import warn

FIRST_CROPS = 64


def stage1_source(config: Any, own: str | None) -> str | None:
    """The top-level key wins over the model's."""
    return config.get("stage1_from") or own


@HOOKS.register_module()
class SetupHook(Hook):
    """Starts stage 2, has the momentum encoder updated, and refuses what would be ignored."""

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
            if hasattr(runner.train_loop, "history"):
                runner.train_loop.history = checkpoint.record.history
        spec = model.backbone.loaded_spec
        if spec and (mismatch := normalisation_mismatch(spec, model.data_preprocessor)):
            raise UserError(mismatch)
        if files := getattr(runner.train_dataloader.dataset, "files", None):
            model.backbone.note_inputs(reading=getattr(files, "reading", None))
        model.set_teacher_precision(precision_of(runner.optim_wrapper) == "bf16")
        if runner.iter == 0:  # stage 1's centre may be of another teacher, or other images
            _measure_centre(model, runner.train_dataloader)
        if model.is_compiled and (cause := compiling_failure(model.device)):
            warn(f"torch.compile fails here, so the run goes on without it, slower: {cause}.")
            model.set_compiled(False)
        if not any(isinstance(hook, MomentumHook) for hook in runner.hooks):
            runner.register_hook(MomentumHook())


def first_inputs(model: CMTMAE, batches: Iterable[dict]) -> Tensor:
    """This rank's first crops, normalised."""
    crops: list[Tensor] = []
    for batch in batches:
        crops += model.data_preprocessor(batch)["inputs"][: FIRST_CROPS - len(crops)]
        if len(crops) == FIRST_CROPS:
            break
    return torch.stack(crops)


@torch.no_grad()
def _measure_centre(model: CMTMAE, batches: Iterable[dict]) -> None:
    if not model.teacher_centre:
        return
    with torch.compiler.set_stance("force_eager"):
        teacher = cast(TeacherOutput, model.ask_teacher(first_inputs(model, batches)))
        model.teacher_centre.measure(teacher.all_features())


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
    if orders >= {"BGR", "RGB"}:
        raise UserError("One pipeline gives RGB and another BGR. Make them agree.")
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
