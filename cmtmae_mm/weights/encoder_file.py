"""Reading anything that serves as an ENCODER, and writing our own encoder file."""

import re
from pathlib import Path

from cmtmae_mm.errors import UserError, some
from cmtmae_mm.runtime.console import warn
from cmtmae_mm.weights import keys
from cmtmae_mm.weights.bare import NotAViT, from_bare_state
from cmtmae_mm.weights.bare_configs import has_timm_config
from cmtmae_mm.weights.checkpoints import Checkpoint, new_record, read_checkpoint
from cmtmae_mm.weights.downloads import local_path
from cmtmae_mm.weights.public import public_name, read_public
from cmtmae_mm.weights.public.model import ModelUnavailable
from cmtmae_mm.weights.public.to_encoder import to_encoder
from cmtmae_mm.weights.spec import EncoderWeights
from cmtmae_mm.weights.tensor_files import LIBRARY_WEIGHT_FILES, write_safetensors

ENCODER_FILE = "encoder.safetensors"
PYRAMID = "pyramid."  # the layers that `CMTMAEPyramid` adds to an encoder


def write_encoder(path: Path, weights: EncoderWeights) -> None:
    write_safetensors(path, weights.state, new_record(weights.spec))


def read_encoder(source: str | Path, prefix: str | None = None) -> EncoderWeights:
    """Reads an encoder file, a checkpoint, a work folder, a URL or a public ViT.

    Args:
        prefix: The start of the encoder's names in a checkpoint; by default `backbone.`.
    """
    name = public_name(source)
    if name is None:
        return encoder_in(read_final_weights(local_path(source)), prefix)
    try:
        spec, state = to_encoder(read_public(name), takes_fc_norm=True)
    except ModelUnavailable as unavailable:
        folder = Path(name)
        if not has_timm_config(folder):
            raise
        # timm saves no sizes that were given as arguments, but a ViT's shapes have them.
        path = local_path(source)
        try:
            return encoder_in(read_final_weights(path if path.is_file() else folder), prefix)
        except NotAViT:
            raise unavailable from None
    return EncoderWeights(spec, _encoder_tensors(state, prefix, source))


def read_final_weights(path: Path) -> Checkpoint:
    """Reads a file, or a folder's finished weights, or else the folder's newest checkpoint."""
    for name in (ENCODER_FILE, *LIBRARY_WEIGHT_FILES):
        if (path / name).is_file():
            return read_checkpoint(path / name)
    return read_checkpoint(path)


def encoder_in(checkpoint: Checkpoint, prefix: str | None = None) -> EncoderWeights:
    """Returns the encoder of our checkpoint, or of another project's."""
    state = _encoder_tensors(checkpoint.state, prefix, checkpoint.path)
    if checkpoint.stored_record is None:
        return from_bare_state(state, checkpoint)
    return EncoderWeights(checkpoint.record.encoder, state)


def _encoder_tensors(state: keys.State, prefix: str | None, source: str | Path) -> keys.State:
    prefix = "backbone" if prefix is None else prefix.removesuffix(".")
    tensors = keys.under(f"{prefix}.", state)
    if tensors:
        return tensors
    if prefix in ("backbone", ""):  # the file holds only an encoder
        return state
    prefixes = {name.partition(".")[0] for name in state}
    raise UserError(
        f"No tensor in {source} has the prefix {prefix}; its names start with "
        f"{some(prefixes, 6)}. Correct init_cfg.prefix."
    )


def without_task_parts(weights: EncoderWeights, path: str | Path) -> EncoderWeights:
    """Undoes what the fine-tuning and detection configs change in a backbone."""
    state = keys.not_under(PYRAMID, weights.state)
    if "ln1.weight" not in state:  # the norm after the mean took the final one's place
        state = {re.sub(r"^ln2\.", "ln1.", name): tensor for name, tensor in state.items()}
    if any(".rel_pos_" in name for name in state):
        warn(f"An encoder has no windows or relative positions; those of {path} are left out.")
        state = {name: tensor for name, tensor in state.items() if ".rel_pos_" not in name}
    return weights._replace(state=state)
