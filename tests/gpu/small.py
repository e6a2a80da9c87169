"""The ViT-B configs at the smallest size, and a hook that forbids waiting for the card."""

import torch
from mmengine.hooks import Hook

from cmtmae_mm.engine.config import load_config
from tests.support import model_config


def vit_b(clip, photos, folder, stage=1, recipe="", options=None):
    """Six steps of four images in each process. Every setting but the sizes is the shipped one."""
    config = load_config(f"cmtmae_vit-b_{recipe}stage{stage}.py", {"data_root": str(photos)})
    config.model.pop("target_generator")
    config.model.update(model_config(clip))
    config.work_dir = str(folder / f"stage{stage}")
    if stage == 2:
        config.model.stage1_from = str(folder / "stage1")
    small = {"train_dataloader.batch_size": 4, "train_cfg.max_epochs": 1.5}
    config.merge_from_dict(small | {"default_hooks.monitor": None} | (options or {}))
    return config


class NoWaits(Hook):
    """In every step but the first and the last, which read the losses."""

    def before_train_iter(self, runner, **kwargs):
        is_inner = 0 < runner.iter < runner.max_iters - 1
        torch.cuda.set_sync_debug_mode("error" if is_inner else "default")


def losses(runner):
    stage = runner.bare_model.stage
    rows = runner.train_loop.history
    return [row["loss"] for row in rows if "loss" in row and row["stage"] == stage]
