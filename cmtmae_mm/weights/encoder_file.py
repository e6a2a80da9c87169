"""Reading anything that serves as an ENCODER, and writing our own encoder file."""

import re
from pathlib import Path

from cmtmae_mm.errors import UserError, some
from cmtmae_mm.runtime.console import warn
from cmtmae_mm.weights import keys
from cmtmae_mm.weights.bare import NotAViT, from_bare_state
from cmtmae_mm.weights.checkpoints import Checkpoint, new_record, read_checkpoint
from cmtmae_mm.weights.descriptions import has_timm_config
from cmtmae_mm.weights.downloads import local_path
from cmtmae_mm.weights.public import public_name, read_public
from cmtmae_mm.weights.public.model import Unreadable
from cmtmae_mm.weights.public.to_encoder import to_encoder
from cmtmae_mm.weights.spec import EncoderWeights
from cmtmae_mm.weights.tensor_files import write_safetensors

ENCODER_FILE = "encoder.safetensors"
PYRAMID = "pyramid."  # the layers that `CMTMAEPyramid` adds to an encoder


def write_encoder(path: Path, weights: EncoderWeights) -> None:
    write_safetensors(path, weights.state, new_record(weights.spec))


def read_encoder(source: str | Path, prefix: str | None = None) -> EncoderWeights:
    """From an encoder file, a checkpoint, a work folder, a URL or a public ViT.

    Args:
        prefix: The start of the encoder's names in a checkpoint; by default `backbone.`.
    """
    name = public_name(source)
    if name is None:
        return _read_file(local_path(source), prefix)
    try:
        weights = to_encoder(read_public(name), takes_fc_norm=True)
    except Unreadable as unreadable:
        if not has_timm_config(Path(name)):
            raise
        # timm saves no sizes that were given as arguments, but a ViT's shapes have them.
        given = local_path(source)
        try:
            return _read_file(given if given.is_file() else Path(name), prefix)
        except NotAViT:
            raise unreadable from None
    return EncoderWeights(weights.spec, _under(prefix, weights.state, source))


def _read_file(path: Path, prefix: str | None) -> EncoderWeights:
    return encoder_in(read_result(path), prefix)


def read_result(path: Path) -> Checkpoint:
    """A file, or what a folder holds: its finished weights, or else its newest checkpoint."""
    for file in (ENCODER_FILE, "model.safetensors", "pytorch_model.bin"):
        if (path / file).is_file():
            path = path / file
    return read_checkpoint(path)


def encoder_in(checkpoint: Checkpoint, prefix: str | None = None) -> EncoderWeights:
    state = _under(prefix, checkpoint.state, checkpoint.path)
    if checkpoint.stored_record is None:
        return from_bare_state(state, checkpoint)
    return EncoderWeights(checkpoint.record.encoder, state)


def without_task_parts(weights: EncoderWeights, path: str | Path) -> EncoderWeights:
    """Undoes what the fine-tuning and detection configs change in a backbone."""
    state = {name: each for name, each in weights.state.items() if not name.startswith(PYRAMID)}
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
