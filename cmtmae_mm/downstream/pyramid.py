"""ViTDet's simple feature pyramid."""

from collections.abc import Sequence

import torch.nn.functional as F
from mmpretrain.models.utils import LayerNorm2d
from mmpretrain.registry import MODELS
from torch import Tensor, nn


@MODELS.register_module()
class SimplePyramid(nn.Module):
    """Five maps, at 4, 2, 1, 1/2 and 1/4 times the size of the backbone's last one."""

    def __init__(self, in_channels: int, out_channels: int = 256) -> None:
        super().__init__()
        full, half, quarter = in_channels, in_channels // 2, in_channels // 4

        def double(narrow_from: int, to: int) -> nn.Module:
            return nn.ConvTranspose2d(narrow_from, to, kernel_size=2, stride=2)

        def project(channels: int) -> list[nn.Module]:
            return [
                nn.Conv2d(channels, out_channels, 1, bias=False),
                LayerNorm2d(out_channels, eps=1e-6),
                nn.Conv2d(out_channels, out_channels, 3, padding=1, bias=False),
                LayerNorm2d(out_channels, eps=1e-6),
            ]

        finest = [double(full, half), LayerNorm2d(half, eps=1e-6), nn.GELU(), double(half, quarter)]
        self.levels = nn.ModuleList(
            [
                nn.Sequential(*finest, *project(quarter)),
                nn.Sequential(double(full, half), *project(half)),
                nn.Sequential(*project(full)),
                nn.Sequential(nn.MaxPool2d(2), *project(full)),
            ]
        )

    def forward(self, maps: Sequence[Tensor]) -> tuple[Tensor, ...]:
        levels = [level(maps[-1]) for level in self.levels]
        return (*levels, F.max_pool2d(levels[-1], kernel_size=1, stride=2))
