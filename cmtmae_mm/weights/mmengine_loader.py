"""Lets mmengine's `load_checkpoint`, and so `get_model`, read our files with their headers.

A model gets the header as `local_metadata["cmtmae"]` in its `_load_from_state_dict`.
"""

from collections import OrderedDict
from typing import Any

from mmengine.runner.checkpoint import CheckpointLoader
from mmengine.runner.checkpoint import load_from_local as stock_load_from_local

from cmtmae_mm.compat.pickles import allowing_log_history
from cmtmae_mm.weights.checkpoints import header_of, read_weights_file
from cmtmae_mm.weights.downloads import local_path


@CheckpointLoader.register_scheme([r".*\.safetensors$", r"https?://.*\.safetensors$"], force=True)
def load_from_safetensors(filename: str, *args: Any, **kwargs: Any) -> dict:
    return _with_header(read_weights_file(local_path(filename)))


@CheckpointLoader.register_scheme("", force=True)
def load_from_local(*args: Any, **kwargs: Any) -> Any:
    with allowing_log_history():
        content = stock_load_from_local(*args, **kwargs)
    return _with_header(content) if isinstance(content, dict) else content


def _with_header(content: dict) -> dict:
    if "state_dict" in content and (header := header_of(content)):
        metadata = getattr(content["state_dict"], "_metadata", {})
        state: Any = OrderedDict(content["state_dict"])
        state._metadata = {**metadata, "": {**metadata.get("", {}), "cmtmae": header}}
        content["state_dict"] = state
        if task := header.get("task"):
            palette = [tuple(colour) for colour in task["palette"] or ()]
            content["meta"]["dataset_meta"] = {"classes": task["classes"], "palette": palette}
    return content
