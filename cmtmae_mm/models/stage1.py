"""Starting stage 2 from stage 1."""

from pathlib import Path
from typing import TYPE_CHECKING

import torch
from mmengine.logging import print_log

from cmtmae_mm.errors import UserError
from cmtmae_mm.runtime.log import warn
from cmtmae_mm.weights import keys
from cmtmae_mm.weights.checkpoints import Checkpoint, read_pretraining
from cmtmae_mm.weights.downloads import local_path
from cmtmae_mm.weights.encoder_file import ENCODER_FILE, read_encoder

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
        raise UserError(f"stage1_from leads to {checkpoint.path}, a checkpoint of stage 2.")
    _check_finished(checkpoint, is_named=not path.is_dir())
    model.backbone.accept(record.encoder, checkpoint.path)
    print_log(model.start_from_stage1(checkpoint.state, checkpoint.path), "current")
    if record.teacher and teacher and record.teacher["fingerprint"] != teacher.fingerprint:
        warn(f"Stage 1 had another teacher, {record.teacher['name']}.")
    return checkpoint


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
