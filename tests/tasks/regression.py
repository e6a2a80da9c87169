"""A fourth task, whole in one file: a number for each photo, from a CSV of `path,NAME`."""

import csv
from typing import ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from mmpretrain.registry import MODELS
from torch import nn

from cmtmae_mm.labels.samples import LabelSets, photo_sample
from cmtmae_mm.tasks.base import Task
from cmtmae_mm.tasks.config_parts import ConfigParts
from cmtmae_mm.tasks.scores import TaskScores


@MODELS.register_module()
class RegressionHead(nn.Module):
    def __init__(self, in_channels):
        super().__init__()
        self.fc = nn.Linear(in_channels, 1)

    def loss(self, features, data_samples):
        truth = torch.stack([data_sample.gt_score for data_sample in data_samples])
        return {"loss": F.mse_loss(self.fc(features[-1]), truth)}

    def predict(self, features, data_samples):
        for data_sample, value in zip(data_samples, self.fc(features[-1]), strict=True):
            data_sample.set_pred_score(value)
        return data_samples


class Regression(NamedTuple):
    value: float


class Regress(Task):
    name = "regress"
    known_by = ("RegressionHead",)
    headings: ClassVar = {"r2": "R2"}

    @classmethod
    def read_labels(cls, splits, left_out, folder, known=None):
        sets = []
        for split in splits:
            (_, name), *rows = csv.reader(split.path.read_text().splitlines())
            samples = [
                photo_sample(split.path.parent / path) | {"gt_score": [float(value)]}
                for path, value in rows
            ]
            sets.append(samples)
        return LabelSets(classes=[name], sets=sets, notes=[])

    def config_parts(self, choices, train, val):
        model = {
            "type": "ImageClassifier",
            "data_preprocessor": {"to_rgb": True, **choices.statistics},
            **choices.pooled_parts(),
            "head": {"type": "RegressionHead", "in_channels": choices.spec.width},
        }
        return ConfigParts(
            description="a regression head",
            model=model,
            train_steps=choices.photo_steps(is_training=True),
            val_steps=choices.photo_steps(is_training=False),
        )

    def result(self, prediction):
        return Regression(float(prediction.data_sample.pred_score))

    def score(self, predictions, samples):
        values = {prediction.number: self.result(prediction).value for prediction in predictions}
        truth = np.array([samples[number]["gt_score"][0] for number in values])
        squared_errors = (truth - list(values.values())) ** 2
        return TaskScores(
            figures={"r2": 100 * (1 - squared_errors.mean() / truth.var())},
            wrongness=dict(zip(values, squared_errors, strict=True)),
        )
