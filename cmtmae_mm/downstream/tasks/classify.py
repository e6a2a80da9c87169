"""One class for each photo."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from mmpretrain.evaluation import ConfusionMatrix
from mmpretrain.visualization import UniversalVisualizer

from cmtmae_mm.data.labels.classes import read_classes
from cmtmae_mm.data.labels.samples import LabelSets, LeftOut, Sample, Split, read_sets
from cmtmae_mm.data.tables import as_text, open_table
from cmtmae_mm.downstream.output_folder import OutputFolder
from cmtmae_mm.downstream.tasks.base import Prediction, Scores, Task, font_size, percent
from cmtmae_mm.downstream.tasks.recipe import FLIP, SMOOTH, Budget, Choices, Recipe


class Classify(Task):
    scope, models, is_dense = "mmpretrain", ("ImageClassifier",), False
    types: ClassVar = {
        *("GlobalAveragePooling", "ClsBatchNormNeck", "LinearClsHead", "LabelSmoothLoss"),
        *("TruncNormal", "Mixup", "CutMix", "ResizeEdge", "CenterCrop", "PackInputs"),
    }
    lr = 3e-5  # it trains more of its blocks than the others, in larger batches
    on_cpu, on_gpu = Budget(64, 1 / 4, 16, 1000, 45e12), Budget(256, 0, 32, 3000)
    headings: ClassVar = {"top1": "Top-1", "balanced": "Balanced"}
    counted, exports = "photos", ("timm", "transformers", "onnx")

    @staticmethod
    def read_labels(splits: list[Split], left_out: LeftOut, folder: Path) -> LabelSets:
        return read_sets(read_classes, splits, left_out)

    def recipe(self, choices: Choices, samples: list[Sample]) -> Recipe:
        spec, classes = choices.spec, len(self.classes)
        (height, width), variant = spec.image_size, spec.variant
        # transformers' ViT has a classifier for the class token alone.
        by_token = variant.class_token and not variant.layer_scale
        model = {
            "type": "ImageClassifier",
            "data_preprocessor": {"num_classes": classes, "to_rgb": True, **choices.statistics},
            "backbone": choices.backbone("cls_token" if by_token else "featmap"),
            "neck": None if by_token else {"type": "GlobalAveragePooling"},
            "head": {
                "type": "LinearClsHead",
                "num_classes": classes,
                "in_channels": spec.width,
                "loss": {"type": "LabelSmoothLoss", "label_smooth_val": 0.1, "mode": "original"},
                "init_cfg": {"type": "TruncNormal", "layer": "Linear", "std": 2e-5},
            },
        }
        # The whole photo is seen, since a defect may lie at its edge.
        larger = {"type": "Resize", "scale": (round(1.06 * width), round(1.06 * height)), **SMOOTH}
        crop, pack = {"type": "RandomCrop", "crop_size": (height, width)}, {"type": "PackInputs"}
        return Recipe(
            "a linear head",
            model,
            [larger, crop, FLIP, pack],
            [{"type": "Resize", "scale": (width, height), **SMOOTH}, pack],
            {"type": "Accuracy"},
            {"metric": "accuracy/top1", "name": "top-1"},
            "UniversalVisualizer",
            {"type": "VisualizationHook"},
        )

    def write(
        self, predictions: Iterable[Prediction], names: Sequence[str], to: OutputFolder
    ) -> str:
        with (
            to.write(name := "predictions.csv") as partial,
            open_table(partial, [*names, *self.classes]) as file,
        ):
            table = csv.writer(file)
            table.writerow(["path", "label", "score"])
            for prediction in predictions:
                score, label = prediction.sample.pred_score.max(0)
                cells = names[prediction.number], self.classes[label]
                table.writerow([*map(as_text, cells), f"{score:.4f}"])
        return name

    def score(self, predictions: Iterable[Prediction], samples: Sequence[Sample]) -> Scores:
        pairs, errors = [], {}
        for prediction in predictions:
            scores, truth = prediction.sample.pred_score, samples[prediction.number]["gt_label"]
            pairs.append((int(scores.argmax()), truth))
            errors[prediction.number] = float(scores.max() - scores[truth])
        confusion = ConfusionMatrix.calculate(*torch.tensor(pairs).T, len(self.classes))
        right, counts = confusion.diagonal().double(), confusion.sum(1)
        columns = self.classes, counts.tolist(), right / counts, right / confusion.sum(0)
        figures = {
            "top1": percent(right.sum() / counts.sum()),
            "balanced": percent((right / counts).nanmean()),
            "per_class": {
                name: {"images": count, "recall": percent(recall), "precision": percent(precision)}
                for name, count, recall, precision in zip(*columns, strict=True)
            },
        }
        return Scores(figures, confusion, errors)

    def _visualizer(self) -> Any:
        return UniversalVisualizer()

    def _draw(
        self, visualizer: Any, photo: np.ndarray, prediction: Prediction, truth: Sample | None
    ) -> None:
        sample = (
            prediction.sample.clone().set_gt_label(truth["gt_label"])
            if truth
            else prediction.sample
        )
        text = {"size": font_size(photo)}
        visualizer.visualize_cls(photo, sample, draw_pred=not truth, text_cfg=text)
