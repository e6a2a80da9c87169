"""Loaders with which mmengine's `load_checkpoint`, and so `get_model`, reads our files.

A model gets the record as `local_metadata["cmtmae"]` in its `_load_from_state_dict`. Of
another project's checkpoint, it gets the config's text as `local_metadata["cfg"]`. Of bare
tensors, it gets the path as `local_metadata["file"]`, since a config beside them may describe them.
"""

from collections import OrderedDict
from pathlib import Path
from typing import Any

from mmengine.runner.checkpoint import load_from_local as stock_load_from_local

from cmtmae_mm.compat.pickles import allowing_log_history
from cmtmae_mm.weights.checkpoints import Checkpoint, read_checkpoint
from cmtmae_mm.weights.downloads import local_path
from cmtmae_mm.weights.encoder_file import read_final_weights


def load_from_safetensors(filename: str, *args: Any, **kwargs: Any) -> dict:
    return _content_with_metadata(read_checkpoint(local_path(filename)))


def load_from_local(filename: str, *args: Any, **kwargs: Any) -> Any:
    """Loads as mmengine does, and also takes a work folder."""
    path = local_path(filename)
    if path.is_dir():
        return _content_with_metadata(read_final_weights(path))
    with allowing_log_history():
        content = stock_load_from_local(filename, *args, **kwargs)
    is_checkpoint = isinstance(content, dict) and isinstance(content.get("meta", {}), dict)
    if not is_checkpoint:
        return content
    return _content_with_metadata(Checkpoint(Path(filename), content))


def _content_with_metadata(checkpoint: Checkpoint) -> dict:
    content = checkpoint.content
    if "state_dict" not in content:
        return _with_root_metadata(content, {"file": str(checkpoint.path)})
    state = content["state_dict"]
    if checkpoint.stored_record:
        content["state_dict"] = _with_root_metadata(state, {"cmtmae": checkpoint.stored_record})
        task = checkpoint.record.task
        if task:
            palette = [tuple(colour) for colour in task["palette"] or ()]
            content["meta"]["dataset_meta"] = {"classes": task["classes"], "palette": palette}
    elif "cfg" in checkpoint.meta:
        content["state_dict"] = _with_root_metadata(state, {"cfg": checkpoint.meta["cfg"]})
    return content


def _with_root_metadata(state: dict, entries: dict[str, Any]) -> dict:
    """Adds to what torch hands the outermost module, whose name is the empty string."""
    by_module = dict(getattr(state, "_metadata", {}))
    by_module[""] = {**by_module.get("", {}), **entries}
    described: Any = OrderedDict(state)  # a plain dict takes no attribute
    described._metadata = by_module
    return described
