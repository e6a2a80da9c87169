"""A class for each pixel."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.structures import PixelData
from mmpretrain.evaluation import ConfusionMatrix

from cmtmae_mm.data.decode import read_stored
from cmtmae_mm.data.labels.samples import IGNORED, Sample
from cmtmae_mm.downstream.predictor import Answer
from cmtmae_mm.downstream.tasks.base import Scores, Task, font_size, percent, resized
from cmtmae_mm.errors import UserError
from cmtmae_mm.viz.masks import palette_image
from cmtmae_mm.weights.atomic import atomic_write


class Segment(Task):
    def write(self, answers: Iterable[Answer], names: Sequence[str], folder: Path) -> Path:
        stem, count = Counter(name.rpartition(".")[0] for name in names).most_common(1)[0]
        if count > 1:
            raise UserError(f"{count} photos would share the mask {stem}.png. Rename one of them.")
        for answer in answers:
            path = (folder / "masks" / names[answer.number]).with_suffix(".png")
            with atomic_write(path) as partial:
                palette_image(_mask(answer)).save(partial, "PNG", bits=8)
        return folder / "masks"

    def score(self, answers: Iterable[Answer], samples: Sequence[Sample]) -> Scores:
        from mmseg.evaluation import IoUMetric

        classes, errors = len(self.classes), {}
        confusion = torch.zeros(classes, classes, dtype=torch.int64)
        for answer in answers:
            truth = _truth(samples[answer.number])
            pair = (torch.from_numpy(m[truth != IGNORED]).int() for m in (_mask(answer), truth))
            confusion += (own := ConfusionMatrix.calculate(*pair, classes))
            errors[answer.number] = 1 - int(own.trace()) / int(own.sum()) if own.any() else 0.0
        areas = confusion.diagonal(), confusion.sum(0), confusion.sum(1)
        right, answered, true = (area.double() for area in areas)
        union = answered + true - right
        metrics = IoUMetric.total_area_to_metrics(right, union, answered, true)
        columns = self.classes, true.tolist(), metrics["IoU"], metrics["Acc"]
        per_class = {
            name: {"pixels": int(pixels), "iou": percent(iou), "recall": percent(recall)}
            for name, pixels, iou, recall in zip(*columns, strict=True)
        }
        figures = {"miou": percent(np.nanmean(metrics["IoU"])), "per_class": per_class}
        return Scores(figures, confusion, errors)

    def _visualizer(self) -> Any:
        from mmseg.visualization import SegLocalVisualizer

        return SegLocalVisualizer(alpha=0.5)

    def _draw(
        self, visualizer: Any, photo: np.ndarray, answer: Answer, truth: Sample | None
    ) -> None:
        mask = _truth(truth) if truth else answer.sample.pred_sem_seg.data[0].numpy()
        mask = resized(mask, (photo.shape[1], photo.shape[0]))
        sample = type(answer.sample)(pred_sem_seg=PixelData(data=torch.from_numpy(mask)[None]))
        # mmseg's own names lie on the objects, in boxes that look like more of the mask.
        visualizer.add_datasample("", photo, sample, draw_gt=False, with_labels=False)
        size, palette = font_size(photo), visualizer.dataset_meta["palette"]
        for row, label in enumerate(n for n in np.unique(mask) if n < len(self.classes)):
            box = {"facecolor": np.divide(palette[label], 255), "edgecolor": "white", "pad": 2}
            place = np.array([0.7, 0.7 + 2.1 * row]) * size
            visualizer.draw_texts(self.classes[label], place, round(size), "white", bboxes=box)


def _mask(answer: Answer) -> np.ndarray:
    return resized(answer.sample.pred_sem_seg.data[0].numpy(), answer.size)


def _truth(sample: Sample) -> np.ndarray:
    return np.array(read_stored(Path(sample["seg_map_path"])))
