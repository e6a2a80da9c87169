"""Taking another run's weights: stage 1's in stage 2, or those of `load_from`."""

import inspect
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from mmengine.logging import print_log

from cmtmae_mm.errors import UserError
from cmtmae_mm.models.parts import DEFAULT_TYPES
from cmtmae_mm.models.student import Student
from cmtmae_mm.runtime.console import warn
from cmtmae_mm.weights import keys
from cmtmae_mm.weights.checkpoints import Checkpoint, read_pretraining
from cmtmae_mm.weights.downloads import local_path
from cmtmae_mm.weights.encoder_file import ENCODER_FILE, read_encoder
from cmtmae_mm.weights.spec import EncoderWeights
from cmtmae_mm.weights.strict import load_strictly

if TYPE_CHECKING:
    from cmtmae_mm.models.cmtmae import CMTMAE


def find_stage1(source: str | None, stage: int = 2) -> Path:
    if stage != 2:
        raise UserError(
            "stage1_from is set, but model.stage is 1. Remove it, or set model.stage=2."
        )
    if not source or not (path := local_path(source)).exists():
        raise UserError(
            f"Stage 2 starts from stage 1, and there is nothing at stage1_from={source}.\n"
            "Run stage 1 first, or add --cfg-options model.stage1_from=CHECKPOINT_OR_WORK_FOLDER."
        )
    return path


def load_stage1(model: "CMTMAE", source: str | None) -> Checkpoint:
    checkpoint = read_pretraining(path := find_stage1(source, model.stage))
    record, teacher = checkpoint.record, model.target_generator
    if record.model.get("stage", 1) != 1:
        raise UserError(
            f"stage1_from leads to {checkpoint.path}, a checkpoint of stage 2. To go on from its "
            "weights, give it as load_from."
        )
    _check_finished(checkpoint, is_named=not path.is_dir())
    start_from(model, checkpoint)
    if record.teacher and teacher and record.teacher["fingerprint"] != teacher.fingerprint:
        warn(f"Stage 1 had another teacher, {record.teacher['name']}.")
    return checkpoint


def restore(model: "CMTMAE", checkpoint: Checkpoint) -> None:
    """Takes every tensor, and the schedules' place. A run without a centre had one of zero."""
    neutral = {
        f"{name}_centre.{key}": torch.zeros_like(own) if key == "means" else torch.ones_like(own)
        for name, centre in model.centres.items()
        for key, own in centre.state_dict().items()
    }
    model.backbone.accept(checkpoint.record.encoder, checkpoint.path)
    print_log(load_strictly(model, neutral | checkpoint.state, checkpoint.path), "current")
    for centre in model.centres.values():
        centre.is_measured = True
    model.set_progress(checkpoint.progress)


def start_from(model: "CMTMAE", checkpoint: Checkpoint) -> None:
    """Takes the weights of a pre-training checkpoint, whose resolution and terms may differ.

    The teachers' centres are left to be measured. A missing momentum encoder is a copy of the
    student.
    """
    _load_student(model.backbone, checkpoint, "backbone.")
    if model.momentum_encoder:
        prefix = "momentum_encoder.encoder."
        if keys.under(prefix, checkpoint.state):
            _load_student(model.momentum_encoder.encoder, checkpoint, prefix)
        else:
            model.momentum_encoder.reset(model.backbone)
    _load_decoder(model, checkpoint)
    terms = keys.under("head.", checkpoint.state)
    load_strictly(model.head, terms, checkpoint.path, optional=("terms.",))


def _load_student(student: Student, checkpoint: Checkpoint, prefix: str) -> None:
    weights = EncoderWeights(checkpoint.record.encoder, keys.under(prefix, checkpoint.state))
    print_log(student.load_pretrained(weights, checkpoint.path), "current")


def _load_decoder(model: "CMTMAE", checkpoint: Checkpoint) -> None:
    """A decoder of another kind or size stays new, and so does a head of another width."""
    configs = checkpoint.record.model.get("neck"), model.config["neck"]
    before, now = (_decoder_settings(config, type(model.neck)) for config in configs)
    changed = [key for key in before | now if before.get(key) != now.get(key)]
    if changed:
        warn(f"{checkpoint.path} has another neck.{changed[0]}, so the decoder starts anew.")
        return
    state, fresh = keys.under("neck.", checkpoint.state), model.neck.state_dict()
    heads = tuple(name for name in state | fresh if re.match(r"\w+_pred\.", name))
    for name in heads:
        if name in state and name in fresh and state[name].shape != fresh[name].shape:
            del state[name]
    if "decoder_pos_embed" in fresh and checkpoint.record.encoder.grid != model.backbone.grid:
        state["decoder_pos_embed"] = fresh["decoder_pos_embed"]  # a fixed table
    print_log(load_strictly(model.neck, state, checkpoint.path, heads), "current")


def _decoder_settings(config: dict | None, kind: type) -> dict[str, Any]:
    """Those that shape its weights, with the defaults filled in."""
    parameters = inspect.signature(kind).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    settings = {"type": DEFAULT_TYPES["neck"], **defaults, **(config or {})}
    settings["type"] = settings["type"].removeprefix("mmpretrain.")
    return {key: value for key, value in settings.items() if key not in ("with_cp", "_scope_")}


def _check_finished(checkpoint: Checkpoint, is_named: bool) -> None:
    """A named file is the user's choice."""
    stock_record = checkpoint.content.get("message_hub", {}).get("runtime_info", {})
    steps = checkpoint.record.steps or stock_record.get("max_iters", 0)
    if checkpoint.step >= steps or _was_ended_by_a_hook(checkpoint):
        return
    stopped = f"stopped at step {checkpoint.step} of {steps}"
    if not is_named:
        raise UserError(
            f"Stage 1 is unfinished: it {stopped}. Run its command again to finish it.\n"
            f"To start from there anyway, add --cfg-options stage1_from={checkpoint.path}"
        )
    warn(f"Stage 1 {stopped}.")


def _was_ended_by_a_hook(checkpoint: Checkpoint) -> bool:
    """The encoder file beside it then has its weights. Any other is an earlier run's."""
    if not (file := checkpoint.path.with_name(ENCODER_FILE)).is_file():
        return False
    own = keys.under("backbone.", checkpoint.state)
    saved = read_encoder(file).state
    return all(name in own and torch.equal(own[name], value) for name, value in saved.items())
