"""Taking another pre-training run's weights: stage 1's in stage 2, or those of `load_from`."""

import inspect
import re
from pathlib import Path
from typing import Any

import torch
from mmengine.logging import print_log

from cmtmae_mm.errors import UserError
from cmtmae_mm.models.networks import MOMENTUM_PREFIX, STUDENT_PREFIX, Networks
from cmtmae_mm.models.parts import DEFAULT_TYPES
from cmtmae_mm.models.student import Student
from cmtmae_mm.runtime.console import warn
from cmtmae_mm.weights import keys
from cmtmae_mm.weights.checkpoints import Checkpoint, read_pretraining
from cmtmae_mm.weights.downloads import local_path
from cmtmae_mm.weights.encoder_file import ENCODER_FILE, read_encoder
from cmtmae_mm.weights.spec import EncoderWeights
from cmtmae_mm.weights.strict import load_strictly

DECODER_HEAD = re.compile(r"\w+_pred\.")  # how the names of a head's tensors begin


def load_stage1(model: Networks, source: str | None) -> Checkpoint:
    """Starts stage 2 from the checkpoint, work folder or URL of stage 1."""
    path = find_stage1(source, model.stage)
    checkpoint = read_pretraining(path)
    if checkpoint.record.model.get("stage", 1) != 1:
        raise UserError(
            f"stage1_from leads to {checkpoint.path}, a checkpoint of stage 2. To go on from its "
            "weights, give it as load_from."
        )
    _check_finished(checkpoint, is_named=not path.is_dir())
    start_from(model, checkpoint)
    saved_teacher, teacher = checkpoint.record.teacher, model.target_generator
    if saved_teacher and teacher and saved_teacher["fingerprint"] != teacher.fingerprint:
        warn(f"Stage 1 had another teacher, {saved_teacher['name']}.")
    return checkpoint


def find_stage1(source: str | None, stage: int = 2) -> Path:
    """Returns the local path of `stage1_from`, which only stage 2 may have."""
    if stage != 2:
        raise UserError(
            "stage1_from is set, but model.stage is 1. Remove it, or set model.stage=2."
        )
    path = local_path(source) if source else None
    if path is None or not path.exists():
        raise UserError(
            f"Stage 2 starts from stage 1, and there is nothing at stage1_from={source}.\n"
            "Run stage 1 first, or add --cfg-options model.stage1_from=CHECKPOINT_OR_WORK_FOLDER."
        )
    return path


def _check_finished(checkpoint: Checkpoint, is_named: bool) -> None:
    """Refuses an unfinished work folder. A named file is the user's choice, and gets a warning."""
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
    """A run that ended wrote an encoder file with the weights of its last checkpoint."""
    encoder_file = checkpoint.path.with_name(ENCODER_FILE)
    if not encoder_file.is_file():
        return False
    student = keys.under(STUDENT_PREFIX, checkpoint.state)
    encoder = read_encoder(encoder_file).state
    return all(name in student and torch.equal(student[name], encoder[name]) for name in encoder)


def start_from(model: Networks, checkpoint: Checkpoint) -> None:
    """Takes the weights of a pre-training checkpoint, whose resolution and terms may differ.

    The teachers' centres are left to be measured. A missing momentum encoder is a copy of the
    student.
    """
    _load_student(model.backbone, checkpoint, STUDENT_PREFIX)
    if model.momentum_encoder:
        if keys.under(MOMENTUM_PREFIX, checkpoint.state):
            _load_student(model.momentum_encoder.encoder, checkpoint, MOMENTUM_PREFIX)
        else:
            model.momentum_encoder.reset(model.backbone)
    _load_decoder(model, checkpoint)
    terms = keys.under("head.", checkpoint.state)
    load_strictly(model.head, terms, checkpoint.path, optional=("terms.",))


def _load_student(student: Student, checkpoint: Checkpoint, prefix: str) -> None:
    weights = EncoderWeights(checkpoint.record.encoder, keys.under(prefix, checkpoint.state))
    print_log(student.load_pretrained(weights, checkpoint.path), "current")


def _load_decoder(model: Networks, checkpoint: Checkpoint) -> None:
    """A decoder of another kind or size stays new, and so does a head of another width."""
    before = _decoder_settings(checkpoint.record.model.get("neck"), type(model.neck))
    now = _decoder_settings(model.neck_config, type(model.neck))
    changed = [key for key in before | now if before.get(key) != now.get(key)]
    if changed:
        warn(f"{checkpoint.path} has another neck.{changed[0]}, so the decoder starts anew.")
        return

    saved = keys.under("neck.", checkpoint.state)
    fresh = model.neck.state_dict()
    heads = tuple(name for name in saved | fresh if DECODER_HEAD.match(name))
    for name in heads:
        if name in saved and name in fresh and saved[name].shape != fresh[name].shape:
            del saved[name]
    if "decoder_pos_embed" in fresh and checkpoint.record.encoder.grid != model.backbone.grid:
        saved["decoder_pos_embed"] = fresh["decoder_pos_embed"]  # a fixed table
    print_log(load_strictly(model.neck, saved, checkpoint.path, optional=heads), "current")


def _decoder_settings(config: dict | None, decoder_class: type) -> dict[str, Any]:
    """Returns the settings that shape a decoder's weights, with the defaults filled in."""
    defaults = {
        name: parameter.default
        for name, parameter in inspect.signature(decoder_class).parameters.items()
        if parameter.default is not parameter.empty
    }
    settings = {"type": DEFAULT_TYPES["neck"], **defaults, **(config or {})}
    settings["type"] = settings["type"].removeprefix("mmpretrain.")
    return {key: value for key, value in settings.items() if key not in ("with_cp", "_scope_")}


def restore(model: Networks, checkpoint: Checkpoint) -> None:
    """Takes every tensor, and the schedules' place. A run without a centre had a neutral one."""
    neutral_centres = {}
    for teacher, centre in model.centres.items():
        for name, tensor in centre.neutral_state().items():
            neutral_centres[f"{teacher}_centre.{name}"] = tensor
    model.backbone.accept(checkpoint.record.encoder, checkpoint.path)
    print_log(load_strictly(model, neutral_centres | checkpoint.state, checkpoint.path), "current")
    for centre in model.centres.values():
        centre.is_measured = True
    model.set_progress(checkpoint.progress)
