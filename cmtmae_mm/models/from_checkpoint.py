"""The whole pre-training model of a checkpoint."""

from pathlib import Path
from typing import Any

from cmtmae_mm.errors import UserError
from cmtmae_mm.models.architecture import chosen_grid
from cmtmae_mm.models.cmtmae import CMTMAE
from cmtmae_mm.models.parts import registered, student_options
from cmtmae_mm.models.sources import TEACHER
from cmtmae_mm.weights.checkpoints import read_pretraining
from cmtmae_mm.weights.strict import load_strictly


def load_model(source: Path, image_size: tuple[int, int] | None = None) -> CMTMAE:
    checkpoint = read_pretraining(source)
    record, state = checkpoint.record, checkpoint.state
    config: dict[str, Any] = {**record.model, "compile_blocks": False, "init_cfg": None}
    # The record describes the encoder whole, so the one that it started from is not needed.
    spec = record.encoder
    if image_size:
        spec = spec.on_grid(chosen_grid(image_size, spec.patch_size))
    config["backbone"] = {**config["backbone"], **student_options(spec, checkpoint.path)}
    config["backbone"].pop("init_cfg", None)
    config["data_preprocessor"] = {"mean": spec.mean, "std": spec.std}
    terms, teachers = (config.get("head") or {}).get("terms", ()), config.get("teachers") or {}
    for part in (*config.values(), *terms, *teachers.values()):
        if isinstance(part, dict) and part.keys() & {"type", "_scope_"}:
            registered(part.get("_scope_") or part["type"], checkpoint.path)
    model = CMTMAE(**{key: value for key, value in config.items() if key != "type"})
    for name, teacher in model.teachers.items():
        saved = record.teacher if name == TEACHER else record.teachers.get(name)
        if saved and saved["fingerprint"] != teacher.fingerprint:
            raise UserError(
                f"The teacher {teacher.name} has changed since {checkpoint.path} was made."
            )
    model.set_progress(checkpoint.progress)
    if image_size and "neck.decoder_pos_embed" in state:  # a fixed table, which is made anew
        state["neck.decoder_pos_embed"] = model.neck.decoder_pos_embed
    load_strictly(model, state, checkpoint.path)
    model.backbone.note_inputs(reading=spec.reading)
    return model.eval()
