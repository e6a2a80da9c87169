"""The commands `train` and `test`, with OpenMMLab's usual arguments."""

import ast
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from mmengine.config import Config, DictAction
from mmengine.dist import is_main_process
from mmengine.utils import apply_to

from cmtmae_mm.data.pipelines import type_name
from cmtmae_mm.engine.config import load_config
from cmtmae_mm.engine.launch import build_runner
from cmtmae_mm.engine.start import last_saved
from cmtmae_mm.errors import UserError
from cmtmae_mm.runtime.outputs import output_files
from cmtmae_mm.serve.show_hook import ShowHook

SPACE = "\0"  # stands in for a space, since mmengine drops those; no argument can hold it
INNER_SPACES = re.compile(r"(?<=[^ ,(\[]) +(?=[^ ,)\]])")  # not those around commas and brackets


def train(
    resume: str | None, amp: bool, auto_scale_lr: bool, no_validate: bool, **common: Any
) -> None:
    config = _config_from(**common)
    if resume and resume != "auto":
        config.resume, config.load_from = True, resume
    elif resume and last_saved(Path(config.work_dir)):  # or else the run starts as configured
        config.resume, config.load_from = True, None
    if amp:
        _use_mixed_precision(config)
    if auto_scale_lr:
        config.auto_scale_lr.enable = True
    if no_validate:
        config.val_cfg = config.val_dataloader = config.val_evaluator = None
    build_runner(config).train()
    _leave_group()


def _use_mixed_precision(config: Config) -> None:
    is_guarded = type_name(config.get("optim_wrapper")) == "GuardedOptimWrapper"
    if not (is_guarded and torch.cuda.is_available()):
        config.optim_wrapper.type = "AmpOptimWrapper"
    elif config.optim_wrapper.get("precision") == "fp32":
        config.optim_wrapper.precision = "auto"  # which is mixed on a GPU


def test(checkpoint: str, out: Path | None, show_dir: Path | None, **common: Any) -> None:
    config = _config_from(**common)
    if config.get("test_cfg") is None:
        raise UserError("This config has no test set. Score an encoder with `cmtmae probe`.")
    config.load_from, config.resume = checkpoint, False
    runner = build_runner(config)
    if show_dir:
        runner.register_hook(ShowHook(show_dir))
    if out and is_main_process():
        with output_files("test", out) as folder:
            metrics = runner.test()
            folder.write_text(out.name, json.dumps(metrics, default=lambda value: value.tolist()))
    else:
        runner.test()
    _leave_group()


def _config_from(
    config: str,
    work_dir: str | None,
    cfg_options: list[str] | None,
    launcher: str,
    local_rank: int | None,  # torchrun sets LOCAL_RANK too
) -> Config:
    loaded = load_config(config, overrides(cfg_options))
    loaded.launcher = launcher
    loaded.work_dir = work_dir or loaded.work_dir
    return loaded


def _leave_group() -> None:
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


def overrides(cfg_options: list[str] | None) -> dict[str, Any]:
    """Reads --cfg-options as mmengine does, but a value keeps its spaces and may be a dict."""
    options = {}
    for option in cfg_options or []:
        key, _, text = option.partition("=")
        try:
            options[key] = _value_of(text.strip())
        except (AssertionError, RecursionError, SyntaxError, ValueError):
            raise UserError(
                f"Could not read the value of {key}: {text}\nPut text in quotes, as in "
                "\"KEY=dict(classes=('soil','crop'))\", or write KEY.classes=soil,crop."
            ) from None
    return options


def _value_of(text: str) -> Any:
    if text.lstrip("[( ").startswith(("dict(", "{'", '{"')):
        return _literal(ast.parse(text, mode="eval").body)
    if text.startswith(("[", "(")):
        with suppress(SyntaxError, TypeError, ValueError):
            sequence = ast.literal_eval(text)  # whose quoted items may hold commas and brackets
            if isinstance(sequence, list | tuple):
                return sequence
    protected = INNER_SPACES.sub(lambda spaces: SPACE * len(spaces[0]), text)
    value = DictAction._parse_iterable(protected)
    return apply_to(
        value, lambda item: isinstance(item, str), lambda item: item.replace(SPACE, " ")
    )


def _literal(node: ast.expr) -> Any:
    """As `ast.literal_eval`, with `dict(KEY=VALUE)` too."""
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "dict" and not node.args:
        return {keyword.arg: _literal(keyword.value) for keyword in node.keywords}
    if isinstance(node, ast.List):
        return [_literal(item) for item in node.elts]
    if isinstance(node, ast.Tuple):
        return tuple(_literal(item) for item in node.elts)
    return ast.literal_eval(node)
