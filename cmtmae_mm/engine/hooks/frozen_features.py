"""Spares a frozen backbone the images that it has seen."""

import hashlib
from typing import Any

import torch
from mmengine.hooks import Hook
from mmpretrain.registry import HOOKS
from torch import Tensor

from cmtmae_mm.engine.runner import StrictRunner
from cmtmae_mm.runtime.devices import GIB


@HOOKS.register_module()
class FrozenFeaturesHook(Hook):
    """For a CPU, where comparing inputs costs far less than the backbone does."""

    def __init__(self, gib: float = 2) -> None:
        self.room, self._known = gib * GIB, dict[tuple, Tensor]()

    def before_train(self, runner: StrictRunner) -> None:
        backbone = runner.bare_model.backbone
        frozen_part = "token_maps" if hasattr(backbone, "pyramid") else "forward"
        self._forward = getattr(backbone, frozen_part)
        setattr(backbone, frozen_part, self._features)

    def _features(self, images: Tensor) -> tuple[Tensor]:
        return (torch.cat([self._of_one(image) for image in images.split(1)]),)

    def _of_one(self, image: Tensor) -> Tensor:
        pixels: Any = image.cpu().contiguous().numpy()
        digest = hashlib.blake2b(pixels).digest()
        key = digest, pixels.shape, torch.is_autocast_enabled(image.device.type)  # scoring is fp32
        if (features := self._known.get(key)) is None:
            features = self._forward(image)[-1]
            if (room := self.room - features.nbytes) > 0:
                self.room, self._known[key] = room, features
        return features
