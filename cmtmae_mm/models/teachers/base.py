"""What all teachers share."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cmtmae_mm.errors import check_choice
from cmtmae_mm.models.blocks import split_heads
from cmtmae_mm.models.preprocessor import Normalise
from cmtmae_mm.models.teacher_output import TeacherOutput, last_block_output
from cmtmae_mm.models.tokens import resize
from cmtmae_mm.weights.positions import Grid, resize_positions


class Source(NamedTuple):
    """A teacher as its library defines it."""

    tower: Any  # a timm VisionTransformer, whose `head` is the projection if there is one
    mean: Sequence[float]
    std: Sequence[float]
    antialias: bool  # how that library resizes positions


class Teacher(nn.Module):
    """From RGB images in [0, 1] to output on the student's `grid`.

    The tower is kept out of the module tree. It is therefore never initialised, trained,
    broadcast or saved with the model; checkpoints record `name` and `fingerprint`.

    Args:
        features: The tokens after the `projection` (CLIP has one), after the final `norm`, or
            straight from the last `block`.
    """

    tower: Any

    def __init__(self, name: str, source: Source, grid: Grid, features: str) -> None:
        super().__init__()
        check_choice("target_generator.features", features, ("projection", "norm", "block"))
        tower = source.tower.requires_grad_(False).eval()
        self.name, self.fingerprint, self.features = name, _fingerprint(source), features
        if features != "projection":
            tower.head = nn.Identity()
        if features == "block":
            tower.norm = nn.Identity()
        positions = resize_positions(
            tower.pos_embed, tower.patch_embed.grid_size, grid, source.antialias
        )
        tower.pos_embed = nn.Parameter(positions, requires_grad=False)
        tower.dynamic_img_size = False
        self.__dict__["tower"] = tower
        self.normalise = Normalise(source.mean, source.std, peak=1)
        self.width: int = getattr(tower.head, "out_features", tower.embed_dim)
        self.heads: int = tower.blocks[-1].attn.num_heads
        patch = tower.patch_embed.patch_size
        self.img_size = grid[0] * patch[0], grid[1] * patch[1]

    def _apply(self, fn: Callable, recurse: bool = True) -> "Teacher":
        """Lets `.to()` reach the tower."""
        self.tower._apply(fn)
        return super()._apply(fn, recurse)

    @torch.no_grad()
    def forward(self, images: Tensor) -> TeacherOutput:
        tower, images = self.tower, self.normalise(resize(images, self.img_size))
        *blocks, last = tower.blocks
        # Autocast would widen every norm to fp32, even in a tower that is held in bf16.
        own_precision = torch.autocast(images.device.type, enabled=False)
        with own_precision:
            x = tower.patch_embed.proj(images.to(tower.pos_embed.dtype)).flatten(2).transpose(1, 2)
            x = tower.norm_pre(tower._pos_embed(tower.patch_embed.norm(x)))
            for block in blocks:
                x = block(x)
            q, k, v = split_heads(last.attn.qkv(last.norm1(x)), self.heads)
            qkv = last.attn.q_norm(q), last.attn.k_norm(k), v

        def finish(x: Tensor, mixed: Tensor) -> Tensor:
            with own_precision:
                x = x + last.ls1(last.attn.proj(mixed.to(x.dtype)))
                return tower.head(tower.norm(x + last.ls2(last.mlp(last.norm2(x)))))

        return last_block_output(x, qkv, finish, registers=tower.num_prefix_tokens - 1)


def _fingerprint(source: Source) -> str:
    digest = hashlib.sha256(repr([*source.mean, *source.std]).encode())
    for _, tensor in sorted(source.tower.state_dict().items()):
        digest.update(tensor.contiguous().numpy())
    return digest.hexdigest()[:16]
