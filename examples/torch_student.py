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
        self.img_size = to_2tuple(img_size)
        self.patch_size = patch_size
        self.embed_dims = width
        rows, columns = self.grid
        self.patch_embed = nn.Conv2d(3, width, patch_size, stride=patch_size)
        self.cls_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, rows * columns, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, heads, 4 * width, dropout=0, batch_first=True, norm_first=True
            )
            for _ in range(depth)
        )
        self.ln1 = nn.LayerNorm(width)

    def encode_visible(self, images: Tensor, visible: Tensor) -> Tensor:
        x = self._embed(images, visible)
        for block in self.layers:
            x = block(x)
        return self.ln1(x)

    def forward_with_attention(self, images: Tensor, head: Callable = lambda x: x) -> TeacherOutput:
        *earlier_blocks, last_block = self.layers
        x = self._embed(images)
        for block in earlier_blocks:
            x = block(x)
        normed = last_block.norm1(x)
        class_token = normed[:, :1]
        _, weights = last_block.self_attn(class_token, normed, normed, average_attn_weights=False)
        attention = weights[:, :, 0, 1:].float()  # (B, H, N), the class token's on the patches
        return TeacherOutput.of(attention, head(last_block(x)))

    def _embed(self, images: Tensor, visible: Tensor | None = None) -> Tensor:
        patches = self.patch_embed(images).flatten(2).mT + self.pos_embed
        if visible is not None:
            patches = take(patches, visible)
        return torch.cat([self.cls_token.expand(len(patches), -1, -1), patches], dim=1)
