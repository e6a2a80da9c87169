"""Readings of the paper that only the study tries."""

from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmpretrain.registry import HOOKS, MODELS
from torch import Tensor, nn

from cmtmae_mm.models import CollaborativeMasker
from cmtmae_mm.runtime.devices import unwrapped

OUTLIER = 3  # times a map's mean
HEAD_ALONE = 0.2  # the share of stage 2 in which the momentum term trains only its head


@MODELS.register_module()
class MaskerWithoutOutliers(CollaborativeMasker):
    """CLIP parks much of its attention on a few background patches. They get the median here."""

    def to_map(self, attention: Tensor) -> Tensor:
        shares = super().to_map(attention)
        is_outlier = shares > OUTLIER * shares.mean(1, keepdim=True)
        median = shares.median(1, keepdim=True).values
        shares = torch.where(is_outlier, median, shares)
        return shares / shares.sum(1, keepdim=True)


@MODELS.register_module()
class TemperedMasker(CollaborativeMasker):
    """Draws in proportion to the map to the power of 1 / `temperature`."""

    def __init__(self, temperature: float, **options: Any) -> None:
        super().__init__(**options)
        self.temperature = temperature

    def scores(self, images: Tensor, attention_map: Tensor) -> Tensor:
        return super().scores(images, attention_map ** (1 / self.temperature))


@HOOKS.register_module()
class FitHeadFirstHook(Hook):
    """At first, the momentum term trains its new head and nothing below it."""

    def before_train(self, runner: Runner) -> None:
        model = unwrapped(runner.model)

        def cut_off(head: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            return inputs[0].detach() if model.progress < HEAD_ALONE else inputs[0]

        model.neck.head("student").register_forward_pre_hook(cut_off)
