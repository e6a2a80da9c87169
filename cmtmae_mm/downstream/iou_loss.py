"""The Lovász-Softmax loss (Berman et al., 2018), so that thin and rare classes are learnt."""

import math
from typing import Any

import torch
from mmpretrain.registry import MODELS
from torch import Tensor, nn

MOST_SORTED = 2**23  # pixels times classes; beyond that, only some of the pixels are used


@MODELS.register_module()
class MeanIoULoss(nn.Module):
    """A smooth bound on one minus the mean IoU of the batch's classes, for mmseg's heads.

    mmseg's own gives no number for a batch whose pixels are all ignored.
    """

    loss_name = "loss_iou"

    def forward(self, logits: Tensor, labels: Tensor, ignore_index: int, **unused: Any) -> Tensor:
        """From (B, classes, H, W) and (B, H, W)."""
        is_known = labels != ignore_index
        step = math.ceil(labels.numel() * len(labels.unique()) / MOST_SORTED)
        probabilities = logits.movedim(1, -1)[is_known][::step].float().softmax(1)
        labels = labels[is_known][::step]
        if not len(labels):
            return probabilities.sum()
        present = labels.unique()
        is_true = labels == present[:, None]
        errors = (is_true.float() - probabilities.T[present]).abs()
        errors, order = errors.sort(descending=True)
        is_true = is_true.gather(1, order)
        # The IoU that is lost if the pixels up to each place in that order are wrong.
        area = is_true.sum(1, keepdim=True)
        lost = 1 - (area - is_true.cumsum(1)) / (area + (~is_true).cumsum(1))
        increments = lost.diff(prepend=torch.zeros_like(lost[:, :1]))
        return (errors * increments).sum(1).mean()
