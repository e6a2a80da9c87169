"""Resumes a run that began under a fast config of the first release, which had no rolling store."""

from pathlib import Path

from mmengine.config import Config

from cmtmae_mm.engine.config import load_config
from cmtmae_mm.weights.checkpoints import checkpoints_in

USUAL_BATCH = 512  # ViT-B's, which was 128 with four masks an image


def keep_released_recipe(config: Config) -> str | None:
    """Takes the recipe from the config that the run saved. Returns a note if it did."""
    folder = Path(config.get("work_dir", ""))
    file = folder / Path(config.filename or "").name
    resumes = config.get("resume") and file.is_file() and checkpoints_in(folder)
    if not (config.get("train_cfg") or {}).get("store") or not resumes:
        return None
    saved = load_config(file)
    if "store" in saved.train_cfg or not (saved.model.get("head") or {}).get("visible_weight"):
        return None
    # The fast configs changed these, and so the same command line no longer gives the old values.
    del config.train_cfg.store
    config.train_cfg.max_epochs = saved.train_cfg.max_epochs
    config.optim_wrapper.optimizer = saved.optim_wrapper.optimizer
    config.auto_scale_lr, config.model.masker = saved.auto_scale_lr, saved.model.masker
    if config.train_dataloader.batch_size == USUAL_BATCH:
        config.train_dataloader.batch_size = saved.train_dataloader.batch_size
    return f"This run began without a rolling store, so it keeps the recipe saved in {file}."
