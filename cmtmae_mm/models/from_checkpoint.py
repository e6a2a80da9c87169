"""The whole pre-training model of a checkpoint."""

from pathlib import Path
from typing import Any

from mmpretrain.registry import MODELS

from cmtmae_mm.errors import UserError
from cmtmae_mm.models.architecture import chosen_grid
from cmtmae_mm.models.cmtmae import CMTMAE
from cmtmae_mm.weights.checkpoints import read_pretraining
from cmtmae_mm.weights.spec import EncoderSpec
from cmtmae_mm.weights.strict import load_strictly


def load_model(source: Path, image_size: tuple[int, int] | None = None) -> CMTMAE:
    checkpoint = read_pretraining(source)
    config: dict[str, Any] = {**checkpoint.run["model"], "compile_blocks": False, "init_cfg": None}
    # The record describes the encoder whole, so the one that it started from is not needed.
    spec = EncoderSpec.of(checkpoint.run["encoder"])
    if image_size:
        spec = spec.on_grid(chosen_grid(image_size, spec.patch_size))
    config["backbone"] = {**config["backbone"], **spec.backbone_options(), "init_cfg": None}
    config["data_preprocessor"] = {"mean": spec.mean, "std": spec.std}
    _check_types(config, checkpoint.path)
    model = MODELS.build(config)
    teacher, recorded = model.target_generator, checkpoint.run["teacher"]
    if teacher and teacher.fingerprint != recorded["fingerprint"]:
        raise UserError(f"The teacher {teacher.name} has changed since {checkpoint.path} was made.")
    state = checkpoint.content["state_dict"]
    if image_size:  # the decoder's table is fixed, so it is made anew
        state["neck.decoder_pos_embed"] = model.neck.decoder_pos_embed
    load_strictly(model, state, checkpoint.path)
    model.backbone.reading = spec.reading
    return model.eval()


def _check_types(config: dict[str, Any], path: Path) -> None:
    """A registry calls any dotted name that it is given, and this config comes from a file."""
    for part in (config, *config.values()):
        if isinstance(part, dict):
            kind = str(part.get("type", "CMTMAE")).removeprefix("mmpretrain.")
            module = getattr(MODELS.module_dict.get(kind), "__module__", "")
            if "_scope_" in part or not module.startswith("cmtmae_mm."):
                raise UserError(f"{path} names {kind}, which is not part of cmtmae_mm.")
