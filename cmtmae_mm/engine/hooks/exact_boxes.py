"""Keeps a detector's heads out of mixed precision."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from mmengine.hooks import Hook
from mmpretrain.registry import HOOKS
from torch import Tensor

from cmtmae_mm.engine.runner import StrictRunner


@HOOKS.register_module()
class ExactBoxesHook(Hook):
    """Trains an R-CNN's heads in fp32, while its backbone and neck follow the run's precision.

    mmdet gives anchors and regions the type of the features. bf16 cannot hold a box's pixel
    coordinates: from 512 on, it has only every fourth.
    """

    def before_train(self, runner: StrictRunner) -> None:
        model = runner.bare_model
        model.rpn_head.loss_and_predict = _in_fp32(model.rpn_head.loss_and_predict)
        model.roi_head.loss = _in_fp32(model.roi_head.loss)


def _in_fp32(loss: Callable[..., Any]) -> Callable[..., Any]:
    def exact_loss(maps: Sequence[Tensor], *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(maps[0].device.type, enabled=False):
            return loss(tuple(level.float() for level in maps), *args, **kwargs)

    return exact_loss
