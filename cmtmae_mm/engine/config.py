"""Reading a config with its command-line overrides."""

from pathlib import Path
from typing import Any

from mmengine.config import Config

from cmtmae_mm.compat.text_files import read_config
from cmtmae_mm.data.pipelines import sections
from cmtmae_mm.engine.data_root import set_data_root
from cmtmae_mm.errors import UserError, first_line, some
from cmtmae_mm.migrations import upgrade_config

_PACKAGE = Path(__file__).resolve().parents[1]
# The wheel holds the shipped configs in the package, and a checkout beside it.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.with_name("configs")


_OWN_PATHS = ("report", "stage1_from", "listing", "ann_file")
_RUNNER_KEYS = {
    *("work_dir", "load_from", "resume", "launcher", "randomness", "experiment_name", "log_level"),
    *("custom_hooks", "custom_imports", "visualizer", "log_processor", "auto_scale_lr", "compile"),
    *("model_wrapper_cfg", "find_unused_parameters", "sync_bn", "activation_checkpointing"),
    *("stage1_from", "data_preprocessor", "val_dataloader", "val_cfg", "val_evaluator"),
}


def load_config(name: str | Path, options: dict[str, Any] | None = None) -> Config:
    """`name` is a file, or the path of a shipped config. A new `data_root` moves every data set."""
    options = options or {}
    shipped = CONFIGS / str(name).removeprefix("configs/")
    path = Path(name) if Path(name).is_file() else shipped
    if not path.is_file():
        raise UserError(f"There is no config {name}. The shipped ones are in {CONFIGS}.")
    try:
        config = read_config(path)
    except Exception as error:  # a config is a program, and can raise anything
        raise UserError(f"Could not read {path}: {first_line(error)}.") from error
    if "model" not in config:
        raise UserError(f"{path} defines no model. Inherit a shipped config through `_base_`.")
    upgrade_config(config)
    _follow_folder(config, path.absolute())
    if unknown := {key.split(".")[0] for key in options} - {*config.keys(), *_RUNNER_KEYS}:
        raise UserError(f"{path.name} has no setting {some(unknown)}. Check the spelling.")
    if "data_root" in options:
        several = isinstance(options["data_root"], list | tuple)
        set_data_root(config, options["data_root"] if several else str(options["data_root"]))
    if options.get("load_from"):
        config.pop("resume", None)  # a saved config's would take the weights for a run to resume
    config.merge_from_dict({key: value for key, value in options.items() if key != "data_root"})
    config.setdefault("work_dir", f"work_dirs/{path.stem}")
    return config


def _follow_folder(config: Config, file: Path) -> None:
    """A config that `pretrain` or `finetune` saved keeps to its work folder, if that is copied."""
    here, written = file.parent, Path(config.get("work_dir", "")).parent
    parts = [config._cfg_dict, *sections([*config.values()])]
    places = [(part, key) for part in parts for key in _OWN_PATHS if part.get(key)]
    # Paths that lead here already show that the user moved `work_dir`, and not the folder.
    places = [(s, key) for s, key in places if not Path(str(s[key])).is_relative_to(here)]
    places = [(s, key) for s, key in places if Path(str(s[key])).is_relative_to(written)]
    saved = any((here / name).exists() for name in ("request.json", "finetune.json"))
    if saved and places and written.is_absolute():
        config.work_dir = str(here / Path(config.work_dir).name)
        for section, key in places:
            section[key] = str(here / Path(section[key]).relative_to(written))
