"""Moves uint8 batches to the device and normalises them there."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from mmengine.model import BaseDataPreprocessor
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from cmtmae_mm.weights.encoder_file import IMAGENET_MEAN, IMAGENET_STD


class Normalise(nn.Module):
    """From RGB in [0, `peak`] to a network's input. `mean` and `std` are of RGB in [0, 1]."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float], peak: int = 255) -> None:
        super().__init__()
        self.peak = peak
        self.register_buffer("mean", torch.tensor(mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(3, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return torch.addcmul(-self.mean / self.std, images, 1 / (self.peak * self.std))

    def undo(self, images: Tensor) -> Tensor:
        """Back to RGB in [0, 1]."""
        return torch.addcmul(self.mean, images, self.std)


@MODELS.register_module()
class BatchPreprocessor(BaseDataPreprocessor):
    """Takes `inputs`, uint8 RGB (B, 3, height, width), and any stored `teacher` outputs."""

    def __init__(
        self, mean: Sequence[float] = IMAGENET_MEAN, std: Sequence[float] = IMAGENET_STD
    ) -> None:
        super().__init__()
        self.statistics = tuple(mean), tuple(std)
        self.normalise = Normalise(mean, std)

    def forward(self, data: dict[str, Any], training: bool = False) -> dict[str, Any]:
        teacher = [self._to_device(tensor) for tensor in data.get("teacher", ())]
        return {"inputs": self.normalise(self._to_device(data["inputs"])), "data_samples": teacher}

    def _to_device(self, tensor: Tensor) -> Tensor:
        device = self.normalise.mean.device
        if device.type != "cuda" or tensor.is_cuda:
            return tensor.to(device)
        # On a stream of its own, the copy overlaps the step that the GPU is still working on.
        compute = torch.cuda.current_stream(device)
        with torch.cuda.stream(_copy_stream(device)):
            moved = tensor.to(device, non_blocking=True)
        compute.wait_stream(_copy_stream(device))
        moved.record_stream(compute)
        return moved


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
