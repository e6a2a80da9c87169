"""The standard teachers: CLIP's vision tower, any other public ViT, or an encoder file."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from cmtmae_mm.errors import UserError, check_choice
from cmtmae_mm.models.backbone import block_indices
from cmtmae_mm.models.parts import is_ours
from cmtmae_mm.models.preprocessor import Normalise
from cmtmae_mm.models.sources import TeacherOutput
from cmtmae_mm.models.teachers.base import Teacher, fingerprint_of
from cmtmae_mm.models.teachers.towers import (
    GeneralTower,
    PlainTower,
    pools_by_attention,
    with_slope_in_mlp,
)
from cmtmae_mm.models.tokens import resize
from cmtmae_mm.weights.downloads import is_url, repository_file
from cmtmae_mm.weights.encoder_file import read_encoder
from cmtmae_mm.weights.keys import State
from cmtmae_mm.weights.positions import Grid
from cmtmae_mm.weights.public import explaining_read_errors, public_name, read_public
from cmtmae_mm.weights.public.model import PublicModel, Unsupported
from cmtmae_mm.weights.public.open_clip_form import OPEN_CLIP_CONFIG, SCHEMES, read_open_clip
from cmtmae_mm.weights.public.to_encoder import activation_of, to_encoder
from cmtmae_mm.weights.spec import EncoderWeights

FEATURE_CHOICES = ("projection", "norm", "block", "middle", "middle_if_plain")


class PretrainedTeacher(Teacher):
    """A ViT whose weights have been read.

    Args:
        features: The tokens after the `projection` (CLIP has one), after the final `norm`, or
            straight from the last `block`. `middle` is the mean of a plain ViT's blocks from a
            third to five sixths of its depth, which suits a shallow student. `middle_if_plain` is
            that, or `projection` for another network or with `from_blocks`.
        scale: See the image this many times as large, and average the outputs back to `grid`. With
            a fraction below 1, see it smaller, and interpolate them.
        from_blocks: The mean of these blocks' layer-normed outputs takes the place of the last
            block's output. The first block is 0.
    """

    def __init__(
        self,
        name: str,
        model: PublicModel | EncoderWeights,
        grid: Grid,
        features: str,
        scale: float,
        from_blocks: Sequence[int] | None = None,
    ) -> None:
        check_choice("target_generator.features", features, FEATURE_CHOICES)
        if features == "middle" and from_blocks is not None:
            raise UserError("With from_blocks, set target_generator.features='block'.")
        if not (isinstance(scale, int | float) and 0 < scale < math.inf):
            raise UserError(f"target_generator.scale is {scale}; it must be a number above 0.")
        inputs = model if isinstance(model, PublicModel) else model.spec
        # Before the tower is built, which changes the network.
        fingerprint = fingerprint_of(_identifying_state(model), [*inputs.mean, *inputs.std])

        plain_vit = _as_plain_vit(model)
        if features == "middle_if_plain":
            features = "middle" if plain_vit and from_blocks is None else "projection"
        tower_features = "block" if features == "middle" else features
        tower_grid = max(1, round(scale * grid[0])), max(1, round(scale * grid[1]))
        tower: PlainTower | GeneralTower
        if plain_vit:
            weights, projection = plain_vit
            tower = PlainTower(weights, name, tower_grid, tower_features, projection)
        else:
            assert isinstance(model, PublicModel)
            tower = GeneralTower(model, tower_grid, tower_features)
        if features == "middle":
            from_blocks = _middle_blocks(name, tower)
        tower.from_blocks = block_indices(name, from_blocks, tower)

        super().__init__(name, tower, tower.width, tower.img_size, len(inputs.mean), fingerprint)
        self.features = features
        self.grid = grid
        self.tower_grid = tower_grid
        self.scale = scale
        self.normalise = Normalise(inputs.mean, inputs.std, peak=1)

    @torch.no_grad()
    def forward(self, images: Tensor) -> TeacherOutput:
        output = self.tower(self.normalise(resize(images, self.img_size)))
        if self.tower_grid == tuple(self.grid):
            return output
        tokens = output.all_features()
        patches = self._to_student_grid(tokens[:, 1:].mT).mT
        features = torch.cat([tokens[:, :1], patches], dim=1)
        patches_under_each = math.prod(self.tower_grid) / math.prod(self.grid)
        attention = self._to_student_grid(output.attention) * patches_under_each
        return TeacherOutput.of(attention, features)

    def _to_student_grid(self, values: Tensor) -> Tensor:
        """Resamples (B, any, the tower's patches) to (B, any, N)."""
        maps = values.unflatten(2, self.tower_grid)
        if self.scale < 1:
            return F.interpolate(maps, tuple(self.grid), mode="bilinear").flatten(2)
        return F.adaptive_avg_pool2d(maps, self.grid).flatten(2)

    @property
    def output_options(self) -> tuple:
        size = self.img_size if self.scale == 1 else (self.img_size, self.scale)
        options = (size, self.features, *self.tower.from_blocks)
        if is_ours(self):
            return options
        return (*options, type(self).__name__, self.arguments)

    @property
    def blocks(self) -> Sequence[nn.Module]:
        return self.tower.blocks

    def hold_in_bf16(self) -> None:
        self.tower.hold_in_bf16()


def _identifying_state(model: PublicModel | EncoderWeights) -> State:
    """Returns the tensors that identify a teacher. Checkpoints hold their hash, so it is fixed."""
    if isinstance(model, EncoderWeights):
        return model.state
    state = model.network.state_dict()
    if model.form == "open_clip" and activation_of(model.network) == "quick_gelu":
        return with_slope_in_mlp(state)
    return state


class _PlainViT(NamedTuple):
    weights: EncoderWeights
    projection: nn.Module | None


def _as_plain_vit(model: PublicModel | EncoderWeights) -> _PlainViT | None:
    """Returns None for a network that our backbone cannot hold."""
    if isinstance(model, EncoderWeights):
        return _PlainViT(model, projection=None)
    if pools_by_attention(model.network):
        return None
    try:
        return _PlainViT(to_encoder(model), projection=model.network.head)
    except Unsupported:
        return None


def _middle_blocks(name: str, tower: PlainTower | GeneralTower) -> list[int]:
    if not isinstance(tower, PlainTower):
        raise UserError(f"features='middle' needs a plain ViT, which {name} is not. Leave it out.")
    depth = tower.num_layers
    return list(range(depth // 3, math.ceil(5 * depth / 6)))


@MODELS.register_module()
class ViTTeacher(PretrainedTeacher):
    """Any ViT as a teacher. `PretrainedTeacher` documents the other arguments.

    Args:
        name: A timm model (`vit_small_patch16_224.dino`), a hub repository or a folder
            (`facebook/dinov2-small`), or any other ENCODER.
    """

    def __init__(
        self,
        grid: Grid,
        name: str,
        features: str = "norm",
        scale: float = 1,
        from_blocks: Sequence[int] | None = None,
    ) -> None:
        public = public_name(name)
        model = read_public(public) if public else read_encoder(name)
        super().__init__(name, model, grid, features, scale, from_blocks)


@MODELS.register_module()
class CLIPTeacher(PretrainedTeacher):
    """CLIP's vision tower as a teacher. `PretrainedTeacher` documents the other arguments.

    Args:
        model_name: open_clip's architecture, for a tag or a file.
        pretrained: A tag, a hub repository, a folder or a file.
        quick_gelu: The activation. None follows the tag, the folder's config or a `-quickgelu`
            architecture; a bare file does not say, so it needs one of the two.
        mean, std: The normalisation of RGB in [0, 1], for a bare file.
    """

    def __init__(
        self,
        grid: Grid,
        model_name: str = "ViT-B-16",
        pretrained: str = "openai",
        quick_gelu: bool | None = None,
        features: str = "projection",
        scale: float = 1,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        from_blocks: Sequence[int] | None = None,
    ) -> None:
        if (mean is None) != (std is None):
            raise UserError("Give both target_generator.mean and .std, or neither.")
        pretrained = _with_scheme(pretrained)
        is_repository = pretrained.startswith(SCHEMES)
        name = pretrained if is_repository else f"{model_name}:{pretrained}"
        place = pretrained.partition(":")[2] if is_repository else pretrained
        with explaining_read_errors(f"the CLIP teacher {name}", online=not Path(place).exists()):
            if is_repository and _is_in_transformers_form(place):
                if quick_gelu is not None or mean:
                    raise UserError(f"{name} describes itself. Leave out quick_gelu, mean and std.")
                model = read_public(place)
            else:
                statistics = (mean, std) if mean and std else None
                model = read_open_clip(model_name, pretrained, quick_gelu, statistics)
        super().__init__(name, model, grid, features, scale, from_blocks)


def _with_scheme(pretrained: str) -> str:
    """Marks a folder or a hub repository as open_clip does. A tag or a file stays as it is."""
    path = Path(pretrained)
    if path.is_dir():
        return f"local-dir:{pretrained}"
    if "/" in pretrained and ":" not in pretrained and not path.parent.exists():
        return f"hf-hub:{pretrained}"
    return pretrained


def _is_in_transformers_form(repository: str) -> bool:
    if repository_file(repository, OPEN_CLIP_CONFIG):
        return False
    return bool(repository_file(repository, "config.json"))


def teacher_config(name: str) -> dict[str, str]:
    """Returns a `CLIPTeacher`'s config for CLIP in any form, and a `ViTTeacher`'s for the rest."""
    before_colon, _, after_colon = name.partition(":")
    has_scheme = before_colon in ("hf-hub", "local-dir")
    place = after_colon if has_scheme else name
    path = Path(place).expanduser()
    if path.exists():
        name = place = str(path.resolve())
    elif after_colon and not has_scheme and not is_url(name):  # as in ViT-B-16:openai
        weights = str(Path(after_colon).resolve()) if Path(after_colon).is_file() else after_colon
        return {"type": "CLIPTeacher", "model_name": before_colon, "pretrained": weights}

    is_repository = "/" in place and public_name(name)
    prefer_open_clip = before_colon == "hf-hub" or path.is_dir()
    if is_repository and _is_clip(place, prefer_open_clip):
        return {"type": "CLIPTeacher", "pretrained": name}
    return {"type": "ViTTeacher", "name": name}


def _is_clip(repository: str, prefer_open_clip: bool) -> bool:
    """A repository may have the configs of both open_clip and transformers or timm."""
    with suppress(Exception):  # loading it as a ViT then reports what is wrong
        config_file = repository_file(repository, "config.json")
        if (prefer_open_clip or not config_file) and repository_file(repository, OPEN_CLIP_CONFIG):
            return True
        if config_file:
            config = json.loads(config_file.read_bytes())
            return config.get("model_type") in ("clip", "clip_vision_model")
    return False
