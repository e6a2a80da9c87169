"""train and test, with OpenMMLab's usual arguments."""

import json
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from mmengine.config import Config
from mmengine.dist import is_main_process

from cmtmae_mm.cli.overrides import overrides
from cmtmae_mm.data.pipelines import type_name
from cmtmae_mm.engine.config import load_config
from cmtmae_mm.engine.hooks.show import ShowHook
from cmtmae_mm.engine.launch import build_runner
from cmtmae_mm.engine.start import last_saved
from cmtmae_mm.errors import UserError
from cmtmae_mm.weights.atomic import write_text
from cmtmae_mm.weights.outputs import check_replaceable


def train(
    resume: str | None, amp: bool, auto_scale_lr: bool, no_validate: bool, **common: Any
) -> None:
    config = _configure(**common)
    if resume and resume != "auto":
        config.resume, config.load_from = True, resume
    elif resume and last_saved(Path(config.work_dir)):  # or else the run starts as configured
        config.resume, config.load_from = True, None
    is_guarded = type_name(config.get("optim_wrapper")) == "GuardedOptimWrapper"
    if amp and is_guarded and torch.cuda.is_available():
        if config.optim_wrapper.get("precision") == "fp32":
            config.optim_wrapper.precision = "auto"  # which is mixed on a GPU
    elif amp:
        config.optim_wrapper.type = "AmpOptimWrapper"
    if auto_scale_lr:
        config.auto_scale_lr.enable = True
    if no_validate:
        config.val_cfg = config.val_dataloader = config.val_evaluator = None
    build_runner(config).train()
    _leave_group()


def test(checkpoint: str, out: Path | None, show_dir: Path | None, **common: Any) -> None:
    config = _configure(**common)
    if config.get("test_cfg") is None:
        raise UserError("This config has no test set. Score an encoder with `cmtmae probe`.")
    if out:
        check_replaceable(out, "test")
    config.load_from, config.resume = checkpoint, False
    runner = build_runner(config)
    if show_dir:
        runner.register_hook(ShowHook(show_dir))
    metrics = runner.test()
    if out and is_main_process():
        write_text(out, json.dumps(metrics, default=lambda value: value.tolist()))
    _leave_group()


def _configure(
    config: str,
    work_dir: str | None,
    cfg_options: list[str] | None,
    launcher: str,
    local_rank: int | None,
) -> Config:
    loaded = load_config(config, overrides(cfg_options))
    loaded.launcher, loaded.work_dir = launcher, work_dir or loaded.work_dir
    return loaded


def _leave_group() -> None:
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
