"""Resumes a run that began under a fast config of the first release, which had no rolling store."""

from pathlib import Path

from mmengine.config import Config

from cmtmae_mm.engine.config import load_config
from cmtmae_mm.weights.checkpoints import checkpoints_in

RECIPE = ("train_cfg", "optim_wrapper", "auto_scale_lr", "param_scheduler")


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
    for key in RECIPE:
        config[key] = saved[key]
    config.model.masker, config.model.neck = saved.model.masker, saved.model.neck
    config.model.head = saved.model.head
    config.train_dataloader.batch_size = saved.train_dataloader.batch_size
    return f"This run began without a rolling store, so it keeps the recipe saved in {file}."
