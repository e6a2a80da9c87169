"""Loads a checkpoint into a whole model, as `load_from` and resuming do."""

from torch import nn

from cmtmae_mm.errors import UserError
from cmtmae_mm.models.backbone import CMTMAEViT
from cmtmae_mm.models.student import Student
from cmtmae_mm.models.vitdet import resize_offsets
from cmtmae_mm.weights.checkpoints import Checkpoint
from cmtmae_mm.weights.encoder_file import encoder_in
from cmtmae_mm.weights.keys import State
from cmtmae_mm.weights.spec import EncoderSpec
from cmtmae_mm.weights.strict import SAME_CONFIG, load_strictly

POSITIONS = "backbone.pos_embed"
AS_ENCODER = "give it as model.backbone.init_cfg=dict(type='Pretrained', checkpoint=FILE)"


def load_whole_model(model: nn.Module, checkpoint: Checkpoint, is_resuming: bool) -> str:
    """Copies every tensor, and returns a line for the log.

    A new run may have another input size than the checkpoint. A resumed one may not, since its
    optimiser has a state for each position.
    """
    state = checkpoint.state
    backbone = getattr(model, "backbone", None)
    if "pos_embed" in state:
        raise UserError(f"{checkpoint.path} holds only an encoder. To start from it, {AS_ENCODER}.")
    if checkpoint.stored_record and isinstance(backbone, Student):
        backbone.accept(checkpoint.record.encoder, checkpoint.path)
    if is_resuming:
        return load_strictly(model, state, checkpoint.path)
    if isinstance(backbone, CMTMAEViT) and POSITIONS in state:
        state = _on_new_grid(state, _saved_spec(checkpoint, backbone), backbone)
    cure = f"{SAME_CONFIG}\nTo start from its encoder alone, {AS_ENCODER}."
    return load_strictly(model, state, checkpoint.path, cure=cure)


def _saved_spec(checkpoint: Checkpoint, backbone: CMTMAEViT) -> EncoderSpec:
    """Returns the spec of the checkpoint's ViT. Another project's config is checked here."""
    if checkpoint.stored_record:
        return checkpoint.record.encoder
    has_same_table = checkpoint.state[POSITIONS].shape == backbone.pos_embed.shape
    if has_same_table and "cfg" not in checkpoint.meta:  # the run's config is all that describes it
        return backbone.spec()
    spec = encoder_in(checkpoint).spec
    if spec.heads:
        backbone.accept(spec, checkpoint.path)
    return spec


def _on_new_grid(state: State, spec: EncoderSpec, backbone: CMTMAEViT) -> State:
    """Returns the state with each table of positions in the size that `backbone` has."""
    fitted = {POSITIONS: backbone.fitted_positions(state[POSITIONS], spec)}
    for name, table in backbone.named_parameters(prefix="backbone"):
        if ".rel_pos_" in name and name in state and spec.grid != backbone.grid:
            fitted[name] = resize_offsets(state[name].float(), len(table))
    return state | fitted
