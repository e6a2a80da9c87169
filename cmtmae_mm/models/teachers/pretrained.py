"""A teacher from a public model or an encoder file."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cmtmae_mm.errors import UserError, check_choice
from cmtmae_mm.models.backbone import block_indices
from cmtmae_mm.models.parts import is_ours
from cmtmae_mm.models.preprocessor import Normalise
from cmtmae_mm.models.sources import TeacherOutput
from cmtmae_mm.models.teachers.base import Teacher, fingerprint_of
from cmtmae_mm.models.teachers.general import GeneralTower
from cmtmae_mm.models.teachers.plain import PlainTower, with_slope_in_mlp
from cmtmae_mm.models.tokens import resize
from cmtmae_mm.weights.keys import State
from cmtmae_mm.weights.positions import Grid
from cmtmae_mm.weights.public.model import PublicModel, Unsupported
from cmtmae_mm.weights.public.to_encoder import activation_of, to_encoder
from cmtmae_mm.weights.spec import EncoderWeights

FEATURES = ("projection", "norm", "block", "middle", "middle_if_plain")


class _PlainViT(NamedTuple):
    weights: EncoderWeights
    projection: nn.Module | None


class PretrainedTeacher(Teacher):
    """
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
        source: PublicModel | EncoderWeights,
        grid: Grid,
        features: str,
        scale: float,
        from_blocks: Sequence[int] | None = None,
    ) -> None:
        check_choice("target_generator.features", features, FEATURES)
        if features == "middle" and from_blocks is not None:
            raise UserError("With from_blocks, set target_generator.features='block'.")
        if not (isinstance(scale, int | float) and 0 < scale < math.inf):
            raise UserError(f"target_generator.scale is {scale}; it must be a number above 0.")
        self.own_grid = max(1, round(scale * grid[0])), max(1, round(scale * grid[1]))
        inputs = source if isinstance(source, PublicModel) else source.spec
        fingerprint = fingerprint_of(_state_of(source), [*inputs.mean, *inputs.std])
        held = _as_plain_vit(source)
        if features == "middle_if_plain":
            features = "middle" if held and from_blocks is None else "projection"
        kind = "block" if features == "middle" else features
        if held:
            tower: Any = PlainTower(held.weights, name, self.own_grid, kind, held.projection)
        else:
            assert isinstance(source, PublicModel)
            tower = GeneralTower(source, self.own_grid, kind)
        from_blocks = _middle_blocks(name, tower) if features == "middle" else from_blocks
        tower.from_blocks = block_indices(name, from_blocks, tower)
        super().__init__(name, tower, tower.width, tower.img_size, len(inputs.mean), fingerprint)
        self.features, self.grid, self.scale = features, grid, scale
        self.normalise = Normalise(inputs.mean, inputs.std, peak=1)

    @property
    def output_options(self) -> tuple:
        size = self.img_size if self.scale == 1 else (self.img_size, self.scale)
        return (
            size,
            self.features,
            *self.tower.from_blocks,
            *(() if is_ours(self) else (type(self).__name__, self.arguments)),
        )

    @property
    def blocks(self) -> Sequence[nn.Module]:
        return self.tower.blocks

    def hold_in_bf16(self) -> None:
        self.tower.hold_in_bf16()

    @torch.no_grad()
    def forward(self, images: Tensor) -> TeacherOutput:
        output = self.tower(self.normalise(resize(images, self.img_size)))
        if self.own_grid == tuple(self.grid):
            return output
        tokens = output.all_features()
        features = torch.cat([tokens[:, :1], self._on_grid(tokens[:, 1:].mT).mT], dim=1)
        area = math.prod(self.own_grid) / math.prod(self.grid)
        return TeacherOutput.of(self._on_grid(output.attention) * area, features)

    def _on_grid(self, values: Tensor) -> Tensor:
        maps = values.unflatten(2, self.own_grid)
        if self.scale < 1:
            return F.interpolate(maps, tuple(self.grid), mode="bilinear").flatten(2)
        return F.adaptive_avg_pool2d(maps, self.grid).flatten(2)


def _as_plain_vit(source: PublicModel | EncoderWeights) -> _PlainViT | None:
    """None for a network that our backbone cannot hold."""
    if isinstance(source, EncoderWeights):
        return _PlainViT(source, None)
    network = source.network
    pools = getattr(network, "attn_pool", None) is not None and network.cls_token is None
    if not pools:
        with suppress(Unsupported):
            return _PlainViT(to_encoder(source), network.head)
    return None


def _middle_blocks(name: str, tower: Any) -> list[int]:
    if not isinstance(tower, PlainTower):
        raise UserError(f"features='middle' needs a plain ViT, which {name} is not. Leave it out.")
    return list(range(tower.num_layers // 3, math.ceil(5 * tower.num_layers / 6)))


def _state_of(source: PublicModel | EncoderWeights) -> State:
    """The tensors that identify a teacher. Checkpoints hold their hash, so this must not change."""
    if isinstance(source, EncoderWeights):
        return source.state
    state = source.network.state_dict()
    quick = source.form == "open_clip" and activation_of(source.network) == "quick_gelu"
    return with_slope_in_mlp(state) if quick else state
