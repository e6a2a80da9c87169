"""A trained encoder: as a plain module, and as the model that `get_model` builds."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from mmengine.utils import to_2tuple
from mmpretrain.models import ImageClassifier
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from cmtmae_mm.errors import UserError
from cmtmae_mm.models.architecture import chosen_grid
from cmtmae_mm.models.parts import build_part, student_options
from cmtmae_mm.models.preprocessor import Normalise, adopt_statistics, normalisation_mismatch
from cmtmae_mm.models.student import Student
from cmtmae_mm.weights.checkpoints import Checkpoint
from cmtmae_mm.weights.encoder_file import encoder_in, read_encoder
from cmtmae_mm.weights.spec import IMAGENET_MEAN, IMAGENET_STD, EncoderSpec, EncoderWeights


class Encoder(nn.Module):
    """Turns normalised images (B, C, height, width) into normed tokens (B, T, D).

    The class token and any registers come first, and the patches last. `spec` describes the
    encoder, and `normalise` prepares uint8 RGB images for it.
    """

    def __init__(
        self,
        weights: EncoderWeights,
        source: str | Path = "The encoder",
        image_size: int | Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        spec = weights.spec
        if image_size is not None:
            spec = spec.on_grid(chosen_grid(to_2tuple(image_size), spec.patch_size))
        self.backbone: Student = build_part("backbone", student_options(spec, source))
        self.backbone.load_pretrained(weights, source)
        self.spec = self.backbone.spec(spec.mean, spec.std)
        self.normalise = CheckedNormalise(spec.mean, spec.std)
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        return self.backbone(images)[-1]


def load_encoder(path: str | Path, image_size: int | Sequence[int] | None = None) -> Encoder:
    """Loads any ENCODER, on the CPU in eval mode. `image_size` replaces its own in `spec`."""
    return Encoder(read_encoder(path), path, image_size)


class CheckedNormalise(Normalise):
    """Refuses floats from 0 to 1, which would give a black picture."""

    def forward(self, images: Tensor) -> Tensor:
        is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
        can_check = images.is_floating_point() and images.numel() and not is_traced
        if can_check and 0 < images.max() < 1.5:
            raise UserError("`normalise` takes values from 0 to 255. Multiply these by 255.")
        return super().forward(images)


@MODELS.register_module()
class EncoderClassifier(ImageClassifier):
    """An `ImageClassifier` whose `pretrained` may be an encoder file or any checkpoint."""

    def _load_from_state_dict(self, state: dict, prefix: str, metadata: dict, *args: Any) -> None:
        parts = {name.partition(".")[0] for name in state}
        is_whole_model = self.with_head and {"backbone", "head"} <= parts
        if not prefix and not is_whole_model:
            load_encoder_into(self, state, metadata)
        super()._load_from_state_dict(state, prefix, metadata, *args)


def load_encoder_into(model: Any, state: dict, metadata: dict) -> None:
    """Loads the encoder in `state` strictly, and leaves the whole model's tensors there.

    mmengine would only warn of what does not fit.
    """
    if "file" in metadata:
        source = Path(metadata["file"])
        weights = read_encoder(source)
    else:
        source = Path("The pretrained file")
        weights = encoder_in(Checkpoint(source, {"state_dict": dict(state), "meta": metadata}))
    model.backbone.load_pretrained(weights, source)
    _match_normalisation(model.data_preprocessor, weights.spec)
    state.clear()
    state.update(model.state_dict())


def _match_normalisation(preprocessor: Any, spec: EncoderSpec) -> None:
    """The default normalisation gives way to the encoder's, and any other must equal it."""
    mismatch = normalisation_mismatch(spec, preprocessor)
    if not mismatch:
        return
    default_spec = replace(spec, mean=IMAGENET_MEAN, std=IMAGENET_STD)
    was_chosen = normalisation_mismatch(default_spec, preprocessor) is not None
    if was_chosen:
        raise UserError(mismatch)
    adopt_statistics(preprocessor, spec)
