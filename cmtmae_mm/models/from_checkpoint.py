"""Building the whole pre-training model of a checkpoint."""

from pathlib import Path
from typing import Any

from cmtmae_mm.errors import UserError
from cmtmae_mm.models.architecture import chosen_grid
from cmtmae_mm.models.cmtmae import CMTMAE
from cmtmae_mm.models.parts import registered_class, student_options
from cmtmae_mm.models.sources import TEACHER
from cmtmae_mm.weights.checkpoints import Checkpoint, read_pretraining
from cmtmae_mm.weights.spec import EncoderSpec
from cmtmae_mm.weights.strict import load_strictly

DECODER_POSITIONS = "neck.decoder_pos_embed"


def load_pretraining_model(source: Path, image_size: tuple[int, int] | None = None) -> CMTMAE:
    """Returns the model in a checkpoint or a work folder, in eval mode, for any `image_size`."""
    checkpoint = read_pretraining(source)
    spec = checkpoint.record.encoder
    if image_size:
        spec = spec.on_grid(chosen_grid(image_size, spec.patch_size))
    arguments = _model_arguments(checkpoint, spec)
    _check_types(arguments, checkpoint.path)
    model = CMTMAE(**arguments)
    _check_teachers(model, checkpoint)

    state = checkpoint.state
    if image_size and DECODER_POSITIONS in state:  # a fixed table, which is made anew
        state[DECODER_POSITIONS] = model.neck.decoder_pos_embed
    load_strictly(model, state, checkpoint.path)
    model.set_progress(checkpoint.progress)
    model.backbone.note_inputs(reading=spec.reading)
    return model.eval()


def _model_arguments(checkpoint: Checkpoint, spec: EncoderSpec) -> dict[str, Any]:
    """The spec describes the student whole, so the encoder that it started from is not needed."""
    recorded = {key: value for key, value in checkpoint.record.model.items() if key != "type"}
    backbone = recorded["backbone"] | student_options(spec, checkpoint.path)
    backbone.pop("init_cfg", None)
    return recorded | {
        "backbone": backbone,
        "data_preprocessor": {"mean": spec.mean, "std": spec.std},
        "compile_blocks": False,
        "init_cfg": None,
    }


def _check_types(arguments: dict[str, Any], source: Path) -> None:
    """A file may name only registered parts, and only in the registry that they are in."""
    terms = (arguments.get("head") or {}).get("terms", ())
    teachers = arguments.get("teachers") or {}
    for part in (*arguments.values(), *terms, *teachers.values()):
        if not isinstance(part, dict):
            continue
        if "type" in part:
            registered_class(part["type"], source)
        if part.get("_scope_") not in (None, "mmpretrain"):
            raise UserError(
                f"{source} names the scope {part['_scope_']}, which is not registered for CMTMAE. "
                "Its parts must be in mmpretrain's MODELS."
            )


def _check_teachers(model: CMTMAE, checkpoint: Checkpoint) -> None:
    recorded = {TEACHER: checkpoint.record.teacher, **checkpoint.record.teachers}
    for name, teacher in model.teachers.items():
        saved = recorded.get(name)
        if saved and saved["fingerprint"] != teacher.fingerprint:
            raise UserError(
                f"The teacher {teacher.name} has changed since {checkpoint.path} was made."
            )
