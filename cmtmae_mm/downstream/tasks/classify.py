"""One class for each photo."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmpretrain.evaluation import ConfusionMatrix
from mmpretrain.visualization import UniversalVisualizer

from cmtmae_mm.data.labels.samples import Sample
from cmtmae_mm.downstream.predictor import Answer
from cmtmae_mm.downstream.tasks.base import Scores, Task, font_size, percent
from cmtmae_mm.weights.atomic import atomic_write


class Classify(Task):
    def write(self, answers: Iterable[Answer], names: Sequence[str], folder: Path) -> Path:
        with (
            atomic_write(path := folder / "predictions.csv") as partial,
            partial.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
        ):
            table = csv.writer(file)
            table.writerow(["path", "label", "score"])
            for answer in answers:
                score, label = answer.sample.pred_score.max(0)
                cells = names[answer.number], self.classes[label]
                table.writerow([*map(_as_text, cells), f"{score:.4f}"])
        return path

    def score(self, answers: Iterable[Answer], samples: Sequence[Sample]) -> Scores:
        pairs, errors = [], {}
        for answer in answers:
            scores, truth = answer.sample.pred_score, samples[answer.number]["gt_label"]
            pairs.append((int(scores.argmax()), truth))
            errors[answer.number] = float(scores.max() - scores[truth])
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
        self, visualizer: Any, photo: np.ndarray, answer: Answer, truth: Sample | None
    ) -> None:
        sample = answer.sample.clone().set_gt_label(truth["gt_label"]) if truth else answer.sample
        text = {"size": font_size(photo)}
        visualizer.visualize_cls(photo, sample, draw_pred=not truth, text_cfg=text)


def _as_text(cell: str) -> str:
    """An apostrophe keeps a spreadsheet from running it as a formula. A number is harmless."""
    return f"'{cell}" if re.match(r"\s*[=+\-@](?![\d.]+$)|\s*[=@]|[\t\r]", cell) else cell
