"""Reading anything that serves as an ENCODER, and writing our own encoder file."""

import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors.torch import save

from cmtmae_mm.errors import UserError, some
from cmtmae_mm.runtime.log import warn
from cmtmae_mm.weights import keys
from cmtmae_mm.weights.atomic import atomic_write
from cmtmae_mm.weights.bare import from_bare_state
from cmtmae_mm.weights.checkpoints import (
    FORMAT_VERSION,
    check_version,
    header_of,
    read_checkpoint,
    read_weights_file,
)
from cmtmae_mm.weights.downloads import local_path
from cmtmae_mm.weights.public import public_name, read_public
from cmtmae_mm.weights.public.model import Unreadable
from cmtmae_mm.weights.public.to_encoder import to_encoder
from cmtmae_mm.weights.spec import EncoderSpec, EncoderWeights

ENCODER_FILE = "encoder.safetensors"


def write_encoder(path: Path, weights: EncoderWeights) -> None:
    header = {"format_version": FORMAT_VERSION, "encoder": asdict(weights.spec)}
    state = {name: tensor.cpu().contiguous() for name, tensor in weights.state.items()}
    with atomic_write(path) as partial:
        partial.write_bytes(save(state, metadata={"cmtmae": json.dumps(header)}))


def read_encoder(source: str | Path, prefix: str | None = None) -> EncoderWeights:
    """From an encoder file, a checkpoint, a work folder, a URL or a public ViT.

    Args:
        prefix: The start of the encoder's names in a checkpoint; by default `backbone.`.
    """
    if name := public_name(source):
        try:
            weights = to_encoder(read_public(name))
        except Unreadable:
            if not _is_timm_folder(Path(name)):
                raise
            source = name  # timm saves no sizes that were given as arguments; the shapes have them
        else:
            return EncoderWeights(weights.spec, _under(prefix, weights.state, source))
    path = local_path(source)
    for file in (ENCODER_FILE, "model.safetensors"):
        if (path / file).is_file():
            path = path / file
    path, content = read_checkpoint(path) if path.is_dir() else (path, read_weights_file(path))
    return encoder_in(content, path, prefix)


def encoder_in(content: dict[str, Any], path: Path, prefix: str | None = None) -> EncoderWeights:
    state = content.get("state_dict", content.get("model", content))
    state = _under(prefix, keys.under("module.", state) or state, path)
    if (header := header_of(content)) is None:
        return from_bare_state(state, path)
    check_version(header["format_version"], path)
    return EncoderWeights(EncoderSpec.of(header["encoder"]), state)


def without_task_parts(weights: EncoderWeights, path: str | Path) -> EncoderWeights:
    """Undoes what the fine-tuning and detection configs change in a backbone."""
    state = weights.state
    if "ln1.weight" not in state:  # the norm after the mean took the final one's place
        state = {re.sub(r"^ln2\.", "ln1.", name): tensor for name, tensor in state.items()}
    if tables := [name for name in state if ".rel_pos_" in name]:
        warn(f"An encoder has no windows or relative positions; those of {path} are left out.")
    return weights._replace(state={k: v for k, v in state.items() if k not in tables})


def _under(prefix: str | None, state: keys.State, source: str | Path) -> keys.State:
    """A file that holds only an encoder also answers to the usual prefix."""
    prefix = "backbone" if prefix is None else prefix.removesuffix(".")
    found = keys.under(f"{prefix}.", state)
    if not found and prefix not in ("backbone", ""):
        starts = {name.partition(".")[0] for name in state}
        raise UserError(
            f"No tensor in {source} has the prefix {prefix}; its names start with "
            f"{some(starts, 6)}. Correct init_cfg.prefix."
        )
    return found or state


def _is_timm_folder(path: Path) -> bool:
    config = path / "config.json"
    return config.is_file() and b'"pretrained_cfg"' in config.read_bytes()
