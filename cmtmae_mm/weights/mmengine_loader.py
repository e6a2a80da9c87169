"""Loaders with which mmengine's `load_checkpoint`, and so `get_model`, reads our files.

A model gets the record as `local_metadata["cmtmae"]` in its `_load_from_state_dict`. Of
another project's checkpoint, it gets the config's text as `local_metadata["cfg"]`.
"""

from collections import OrderedDict
from pathlib import Path
from typing import Any

from mmengine.runner.checkpoint import load_from_local as stock_load_from_local

from cmtmae_mm.compat.pickles import allowing_log_history
from cmtmae_mm.weights.checkpoints import Checkpoint, read_checkpoint
from cmtmae_mm.weights.downloads import local_path
from cmtmae_mm.weights.encoder_file import read_result


def load_from_safetensors(filename: str, *args: Any, **kwargs: Any) -> dict:
    return _with_record(read_checkpoint(local_path(filename)))


def load_from_local(filename: str, *args: Any, **kwargs: Any) -> Any:
    if local_path(filename).is_dir():
        return _with_record(read_result(local_path(filename)))
    with allowing_log_history():
        content = stock_load_from_local(filename, *args, **kwargs)
    is_named = isinstance(content, dict) and isinstance(content.get("meta", {}), dict)
    return _with_record(Checkpoint(Path(filename), content)) if is_named else content


def _with_record(checkpoint: Checkpoint) -> dict:
    content = checkpoint.content
    if "state_dict" not in content:
        return content
    if checkpoint.stored_record:
        _add_metadata(content, {"cmtmae": checkpoint.stored_record})
        task = checkpoint.record.task
        if task:
            palette = [tuple(colour) for colour in task["palette"] or ()]
            content["meta"]["dataset_meta"] = {"classes": task["classes"], "palette": palette}
    elif "cfg" in checkpoint.meta:
        _add_metadata(content, {"cfg": checkpoint.meta["cfg"]})
    return content


def _add_metadata(content: dict, entries: dict[str, Any]) -> None:
    metadata = getattr(content["state_dict"], "_metadata", {})
    state: Any = OrderedDict(content["state_dict"])
    state._metadata = {**metadata, "": {**metadata.get("", {}), **entries}}
    content["state_dict"] = state
