"""k-NN as a `val_evaluator` for pre-training."""

from collections.abc import Sequence
from typing import Any

import torch
from mmengine.evaluator import BaseMetric
from mmpretrain.registry import METRICS

from cmtmae_mm.errors import UserError
from cmtmae_mm.evaluation.probes import Labelled, knn_accuracy


@METRICS.register_module()
class KNNAccuracy(BaseMetric):
    """Top-1 in percent, with each validation image classified by the others."""

    default_prefix = "knn"

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        for sample in data_samples:
            if "gt_label" not in sample:
                raise UserError("KNNAccuracy needs a validation set with labels.")
            self.results.append((sample["features"].float().cpu(), int(sample["gt_label"])))

    def compute_metrics(self, results: list) -> dict[str, float]:
        features, labels = zip(*results, strict=True)
        return {"top1": knn_accuracy(Labelled(torch.stack(features), torch.tensor(labels)))}
