"""Reading a config with its command-line overrides."""

from pathlib import Path
from typing import Any

from mmengine.config import Config

from cmtmae_mm.compat.text_files import read_config
from cmtmae_mm.data.pipelines import sections
from cmtmae_mm.engine.data_root import set_data_root
from cmtmae_mm.errors import UserError, first_line, some
from cmtmae_mm.migrations import upgrade_config
from cmtmae_mm.runtime.files import RECORDS

_PACKAGE = Path(__file__).resolve().parents[1]
# The wheel holds the shipped configs in the package, and a checkout beside it.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.with_name("configs")

# A runner reads these, so they may be set where the config lacks them.
RUNNER_KEYS = {
    "activation_checkpointing",
    "auto_scale_lr",
    "compile",
    "custom_hooks",
    "custom_imports",
    "data_preprocessor",
    "experiment_name",
    "find_unused_parameters",
    "launcher",
    "load_from",
    "log_level",
    "log_processor",
    "model_wrapper_cfg",
    "randomness",
    "resume",
    "stage1_from",
    "sync_bn",
    "val_cfg",
    "val_dataloader",
    "val_evaluator",
    "visualizer",
    "work_dir",
}
# In a config that `pretrain` or `finetune` saved, these name files in the command's work folder.
WORK_FOLDER_KEYS = ("report", "stage1_from", "listing", "ann_file")


def load_config(name: str | Path, options: dict[str, Any] | None = None) -> Config:
    """Reads a file, or the shipped config of that name, and applies `options` by dotted keys.

    A new `data_root` moves every data set.
    """
    path = _find_config(name)
    try:
        config = read_config(path)
    except Exception as error:  # a config is a program, and can raise anything
        raise UserError(f"Could not read {path}: {first_line(error)}.") from error
    if "model" not in config:
        raise UserError(f"{path} defines no model. Inherit a shipped config through `_base_`.")
    upgrade_config(config)
    _follow_work_folder(config, path.absolute().parent)
    _apply_options(config, options or {}, path)
    config.setdefault("work_dir", f"work_dirs/{path.stem}")
    return config


def _find_config(name: str | Path) -> Path:
    for path in (Path(name), CONFIGS / str(name).removeprefix("configs/")):
        if path.is_file():
            return path
    raise UserError(f"There is no config {name}. The shipped ones are in {CONFIGS}.")


def _follow_work_folder(config: Config, folder: Path) -> None:
    """Keeps a config that `pretrain` or `finetune` saved in `folder` to it, though it was moved."""
    is_work_folder = any((folder / name).exists() for name in RECORDS.values())
    old_folder = Path(config.get("work_dir", "")).parent
    if not is_work_folder or not old_folder.is_absolute():
        return
    has_moved = False
    for section in list(sections(config._cfg_dict)):
        for key in filter(section.get, WORK_FOLDER_KEYS):
            path = Path(str(section[key]))
            # A path that leads here already shows that the user changed `work_dir` instead.
            if path.is_relative_to(old_folder) and not path.is_relative_to(folder):
                section[key] = str(folder / path.relative_to(old_folder))
                has_moved = True
    if has_moved:
        config.work_dir = str(folder / Path(config.work_dir).name)


def _apply_options(config: Config, options: dict[str, Any], path: Path) -> None:
    top_keys = {key.split(".")[0] for key in options}
    unknown = top_keys - set(config) - RUNNER_KEYS
    if unknown:
        raise UserError(f"{path.name} has no setting {some(unknown)}. Check the spelling.")
    options = dict(options)
    if "data_root" in options:
        root = options.pop("data_root")
        set_data_root(config, root if isinstance(root, list | tuple) else str(root))
    if options.get("load_from"):
        config.pop("resume", None)  # a saved config's would take the weights for a run to resume
    config.merge_from_dict(options)
