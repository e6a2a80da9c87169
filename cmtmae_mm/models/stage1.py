"""Starting stage 2 from stage 1."""

from pathlib import Path
from typing import Any

from mmengine.logging import print_log

from cmtmae_mm.errors import UserError
from cmtmae_mm.runtime.log import warn
from cmtmae_mm.weights import keys
from cmtmae_mm.weights.checkpoints import Checkpoint, read_pretraining
from cmtmae_mm.weights.downloads import local_path
from cmtmae_mm.weights.spec import EncoderSpec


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


def load_stage1(model: Any, source: str | None) -> Checkpoint:
    checkpoint = read_pretraining(find_stage1(source, model.stage))
    run, state, teacher = checkpoint.run, checkpoint.content["state_dict"], model.target_generator
    if run["model"].get("stage", 1) != 1:
        raise UserError(f"stage1_from leads to {checkpoint.path}, a checkpoint of stage 2.")
    model.backbone.accept(EncoderSpec.of(run["encoder"]), checkpoint.path)
    state = keys.under("module.", state) or state
    print_log(model.start_from_stage1(state, checkpoint.path), "current")
    stock_record = checkpoint.content.get("message_hub", {}).get("runtime_info", {})
    if checkpoint.step < (steps := run.get("steps", stock_record.get("max_iters", 0))):
        warn(f"Stage 1 stopped at step {checkpoint.step} of {steps}.")
    if run["teacher"] and teacher and run["teacher"]["fingerprint"] != teacher.fingerprint:
        warn(f"Stage 1 had another teacher, {run['teacher']['name']}.")
    return checkpoint
