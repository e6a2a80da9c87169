"""A student made of torch's own transformer layers, with learnt positions."""

from collections.abc import Callable

import torch
from mmengine.utils import to_2tuple
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from cmtmae_mm.models import Student, TeacherOutput, take


@MODELS.register_module()
class TorchStudent(Student):
    def __init__(
        self,
        img_size: int | tuple[int, int],
        patch_size: int,
        width: int = 192,
        depth: int = 4,
        heads: int = 3,
        init_cfg: dict | None = None,
    ) -> None:
        super().__init__(init_cfg)
        self.img_size, self.patch_size, self.embed_dims = to_2tuple(img_size), patch_size, width
        self.patch_embed = nn.Conv2d(3, width, patch_size, stride=patch_size)
        self.cls_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, self.grid[0] * self.grid[1], width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, heads, 4 * width, 0, batch_first=True, norm_first=True
            )
            for _ in range(depth)
        )
        self.ln1 = nn.LayerNorm(width)

    def encode_visible(self, images: Tensor, visible: Tensor) -> Tensor:
        return self.ln1(self.layers[-1](self._up_to_last_block(images, visible)))

    def forward_with_attention(self, images: Tensor, head: Callable = lambda x: x) -> TeacherOutput:
        x, last = self._up_to_last_block(images), self.layers[-1]
        normed = last.norm1(x)
        _, weights = last.self_attn(normed[:, :1], normed, normed, average_attn_weights=False)
        return TeacherOutput.of(weights[:, :, 0, 1:].float(), head(last(x)))

    def _up_to_last_block(self, images: Tensor, visible: Tensor | None = None) -> Tensor:
        x = self.patch_embed(images).flatten(2).mT + self.pos_embed
        x = x if visible is None else take(x, visible)
        x = torch.cat([self.cls_token.expand(len(x), -1, -1), x], dim=1)
        for block in self.layers[:-1]:
            x = block(x)
        return x
