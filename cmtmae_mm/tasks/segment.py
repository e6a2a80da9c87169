"""A class for each pixel."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from mmengine.structures import PixelData
from mmpretrain.evaluation import ConfusionMatrix
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from cmtmae_mm.data.decode import read_stored
from cmtmae_mm.data.sources.folders import without_image_suffix
from cmtmae_mm.errors import UserError
from cmtmae_mm.labels.masks import read_masks, with_mask
from cmtmae_mm.labels.painting import holds_shapes, paint_masks
from cmtmae_mm.labels.samples import IGNORED, Known, Labels, LabelSets, LeftOut, Sample, Split
from cmtmae_mm.runtime.console import Progress
from cmtmae_mm.runtime.outputs import OutputFolder
from cmtmae_mm.tasks.base import DenseTask, Prediction, Scores, Segmentation, font_size, resized
from cmtmae_mm.tasks.recipe import FLIP, GROUP_NORM, SMOOTH, Budget, Choices, Recipe
from cmtmae_mm.tasks.scores import (
    Threshold,
    ThresholdCounts,
    decide,
    least_scores,
    mean_ratio,
    percent,
    resamples,
)
from cmtmae_mm.tasks.tiles import Window, tile_sample, worth_learning
from cmtmae_mm.viz.masks import palette_image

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


MOST_KEPT = 2**27  # of a photo's probabilities, where they are wanted


def stitch_masks(
    rows: list[list[Window]],
    run: Callable[[Window], Any],
    classes: int,
    least: dict[int, float],
    keeps_scores: bool,
) -> Any:
    """Each tile's probabilities fade out to its edges. One row of tiles is held at a time."""
    *_, width, height = rows[-1][-1]
    mask = torch.zeros(1, height, width, dtype=torch.uint8)
    keeps = keeps_scores and classes * mask.numel() <= MOST_KEPT
    carried, kept = torch.zeros(classes, 0, width), []
    for row, end in zip(rows, [*(row[0].top for row in rows[1:]), height], strict=True):
        top = row[0].top
        strip = F.pad(carried, (0, 0, 0, row[0].bottom - top - carried.shape[1]))
        for tile in row:
            own = (sample := run(tile)).seg_logits.data.softmax(0)
            down, across = (torch.bartlett_window(n + 2, False)[1:-1] ** 2 for n in own.shape[1:])
            strip[..., tile.left : tile.right] += own * down[:, None] * across
        done, carried = strip.tensor_split([end - top], dim=1)
        mask[0, top:end] = decide(done := done / done.sum(0), least)[0]
        kept += [done.log().half()] if keeps else []
    logits = {"seg_logits": PixelData(data=torch.cat(kept, 1))} if keeps else {}
    return type(sample)(pred_sem_seg=PixelData(data=mask), **logits)


MASKS_MEASURED = 100


class Segment(DenseTask):
    scope, models = "mmseg", ("EncoderDecoder",)
    types: ClassVar = {
        *("SegDataPreProcessor", "Feature2Pyramid", "UPerHead", "FCNHead", "SegformerHead"),
        *("FPN", "PackSegInputs", "MeanIoULoss"),
    }
    on_cpu, on_gpu = Budget(350, 5 / 6, 2, 400, 12e12, 64), Budget(1024, 0, 4, 4000)
    headings: ClassVar = {"miou": "mIoU", "iou": "IoU"}
    counted, exports, class_layers = "pixels", ("onnx",), ("decode_head.conv_seg",)
    output_layers = class_layers

    def __init__(self, classes: list[str], threshold: Threshold = None) -> None:
        super().__init__(classes)
        self.least = least_scores(threshold, classes, first=1)  # the background takes the rest

    @staticmethod
    def read_labels(
        splits: list[Split], left_out: LeftOut, folder: Path, known: Known | None = None
    ) -> LabelSets:
        kinds = [holds_shapes(split.path) for split in splits]
        if all(kinds):
            return paint_masks(splits, left_out, folder / "masks", known and known.classes)
        if any(kinds):
            raise UserError(f"Of {splits[0].path} and {splits[1].path}, only one has mask files.")
        scheme, sets = read_masks([split.path for split in splits], left_out, known)

        def converted(sample: Sample) -> Sample:
            return with_mask(sample, scheme.read(Path(sample["seg_map_path"])), folder / "masks")

        sets = [list(map(converted, Progress(own, desc="Preparing masks"))) for own in sets]
        return LabelSets(scheme.classes, sets, [scheme.note], scheme.as_recorded())

    def recipe(self, choices: Choices, samples: list[Sample]) -> Recipe:
        (height, width), channels = choices.size, choices.head_width
        inputs = {"type": "SegDataPreProcessor", "bgr_to_rgb": True, "size": (height, width)}
        model = {
            "type": "EncoderDecoder",
            "data_preprocessor": inputs | choices.statistics,
            **choices.dense_parts,
            "decode_head": {
                "type": "SegformerHead",
                "in_channels": [channels] * 4,
                "in_index": [0, 1, 2, 3],
                "channels": channels,
                "num_classes": len(self.classes),
                "norm_cfg": GROUP_NORM,
                "loss_decode": [
                    {"type": "CrossEntropyLoss", "avg_non_ignore": True},
                    {"type": "mmpretrain.MeanIoULoss"},
                ],
            },
            "test_cfg": {"mode": "whole"},
        }
        resize = {"type": "Resize", "scale": (width, height), "keep_ratio": False, **SMOOTH}
        jitter = resize | {"type": "RandomResize", "ratio_range": (1.0, 1.3)}
        mask, pack = {"type": "LoadAnnotations"}, {"type": "PackSegInputs"}
        crop = {"type": "RandomCrop", "crop_size": (height, width)}
        return Recipe(
            "a feature pyramid and SegFormer's head",
            model,
            [mask, *([resize] if choices.is_teacher else [jitter, crop]), FLIP, pack],
            [resize, mask, pack],  # in this order, the truth keeps its size
            {"type": "IoUMetric"},
            {"metric": "mIoU", "name": "mIoU"},
            "SegLocalVisualizer",
            {"type": "SegVisualizationHook", "interval": 1},
        )

    @property
    def planes(self) -> int:
        return len(self.classes)

    def object_sizes(self, samples: list[Sample]) -> tuple[float, float]:
        """Four times the area over the outline: a square's side, or twice a crack's width."""
        areas, outlines = np.zeros((2, IGNORED + 1))
        for sample in samples[:: math.ceil(len(samples) / MASKS_MEASURED)]:
            areas += np.bincount((mask := _truth(sample)).ravel(), minlength=len(areas))
            for first, second in ((mask[1:], mask[:-1]), (mask[:, 1:], mask[:, :-1])):
                edge = first != second
                outlines += np.bincount(np.append(first[edge], second[edge]), minlength=len(areas))
        sizes = [4 * areas[n] / outlines[n] for n in range(len(self.classes)) if outlines[n]]
        return float(np.quantile(sizes or [math.inf], 0.25, method="lower")), 0

    def cut(self, sample: Sample, tiles: list[Window], folder: Path) -> list[Sample]:
        mask = _truth(sample)
        filled = [bool((tile.of(mask) % IGNORED).any()) for tile in tiles]
        kept = worth_learning(sample, tiles, filled)
        return [with_mask(tile_sample(sample, tile), tile.of(mask), folder) for tile in kept]

    def stitch(self, rows: list[list[Window]], run: Callable[[Window], Any]) -> Any:
        return stitch_masks(rows, run, len(self.classes), self.least, self.keeps_scores)

    def decide(self, sample: Any) -> Any:
        if self.least and "seg_logits" in sample:
            labels, _ = decide(sample.seg_logits.data.float().softmax(0), self.least)
            sample.pred_sem_seg = PixelData(data=labels[None])
        return sample

    def result(self, prediction: Prediction) -> Segmentation:
        return Segmentation(_mask(prediction))

    def as_labels(
        self, predictions: Iterable[Prediction], photos: list[Sample], real: Labels, folder: Path
    ) -> list[Sample]:
        numbers = np.array(list(map(real.classes.index, self.classes)), np.uint8)
        return [
            with_mask(photos[each.number], numbers[_mask(each)], folder) for each in predictions
        ]

    def write(
        self, predictions: Iterable[Prediction], names: Sequence[str], to: OutputFolder
    ) -> str:
        stem, count = Counter(map(without_image_suffix, names)).most_common(1)[0]
        if count > 1:
            raise UserError(f"{count} photos would share the mask {stem}.png. Rename one of them.")
        for prediction in predictions:
            mask = _mask(prediction)
            if self.codes:
                mask = np.array(self.codes, np.uint8)[mask]
            stem = without_image_suffix(names[prediction.number])
            with to.write(f"masks/{stem}.png") as partial:
                palette_image(mask).save(partial, "PNG", bits=8)
        return "masks"

    def score(self, predictions: Iterable[Prediction], samples: Sequence[Sample]) -> Scores:
        from mmseg.evaluation import IoUMetric

        classes, errors = len(self.classes), {}
        confusion = torch.zeros(classes, classes, dtype=torch.int64)
        thresholds, by_photo = ThresholdCounts(self.classes), []
        for prediction in predictions:
            truth = _truth(samples[prediction.number])
            pair = (torch.from_numpy(m[truth != IGNORED]).int() for m in (_mask(prediction), truth))
            confusion += (own := ConfusionMatrix.calculate(*pair, classes))
            errors[prediction.number] = 1 - int(own.trace()) / int(own.sum()) if own.any() else 0.0
            by_photo.append(
                [own.diagonal().tolist(), (own.sum(0) + own.sum(1) - own.diagonal()).tolist()]
            )
            if "seg_logits" in prediction.sample:
                scores = prediction.sample.seg_logits.data.float().softmax(0).numpy()
                known = (small := resized(truth, scores.shape[:0:-1])) != IGNORED
                thresholds.add_all(scores[:, known], np.equal.outer(range(classes), small[known]))
        areas = confusion.diagonal(), confusion.sum(0), confusion.sum(1)
        right, predicted, true = (area.double() for area in areas)
        union = predicted + true - right
        metrics = IoUMetric.total_area_to_metrics(right, union, predicted, true)
        columns = self.classes, true.tolist(), metrics["IoU"], metrics["Acc"]
        per_class = {
            name: {"pixels": int(pixels), "iou": percent(iou), "recall": percent(recall)}
            for name, pixels, iou, recall in zip(*columns, strict=True)
        }
        figures = {
            "miou": percent(np.nanmean(metrics["IoU"])),
            "majority": percent(true.max() / true.sum() / true.count_nonzero()),
            "per_class": per_class,
            "thresholds": thresholds.figures(),
        }
        shared, joint = resamples(len(by_photo)) @ np.array(by_photo, float).transpose(1, 0, 2)
        return Scores(figures, confusion, errors, {"miou": mean_ratio(shared, joint)})

    def _visualizer(self) -> Any:
        from mmseg.visualization import SegLocalVisualizer

        return SegLocalVisualizer(alpha=0.5)

    def _draw(
        self, visualizer: Any, photo: np.ndarray, prediction: Prediction, truth: Sample | None
    ) -> None:
        mask = _truth(truth) if truth else prediction.sample.pred_sem_seg.data[0].numpy()
        mask = resized(mask, (photo.shape[1], photo.shape[0]))
        sample = type(prediction.sample)(pred_sem_seg=PixelData(data=torch.from_numpy(mask)[None]))
        # mmseg's own names lie on the objects, in boxes that look like more of the mask.
        visualizer.add_datasample("", photo, sample, draw_gt=False, with_labels=False)
        size, palette = font_size(photo), visualizer.dataset_meta["palette"]
        for row, label in enumerate(n for n in np.unique(mask) if n < len(self.classes)):
            box = {"facecolor": np.divide(palette[label], 255), "edgecolor": "white", "pad": 2}
            place = np.array([0.7, 0.7 + 2.1 * row]) * size
            visualizer.draw_texts(self.classes[label], place, round(size), "white", bboxes=box)


def _mask(prediction: Prediction) -> np.ndarray:
    return resized(prediction.sample.pred_sem_seg.data[0].numpy(), prediction.size)


def _truth(sample: Sample) -> np.ndarray:
    return np.array(read_stored(Path(sample["seg_map_path"])))
