"""A class for each pixel."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from mmengine.structures import PixelData
from mmpretrain.evaluation import ConfusionMatrix

from cmtmae_mm.data.decode import read_stored
from cmtmae_mm.data.labels.masks import read_masks, with_mask
from cmtmae_mm.data.labels.painting import holds_shapes, paint_masks
from cmtmae_mm.data.labels.samples import IGNORED, LabelSets, LeftOut, Sample, Split
from cmtmae_mm.downstream.output_folder import OutputFolder
from cmtmae_mm.downstream.tasks.base import Prediction, Scores, Task, font_size, percent, resized
from cmtmae_mm.downstream.tasks.recipe import FLIP, SMOOTH, Budget, Choices, Recipe
from cmtmae_mm.errors import UserError
from cmtmae_mm.runtime.progress import Progress
from cmtmae_mm.viz.masks import palette_image


class Segment(Task):
    scope, models = "mmseg", ("EncoderDecoder",)
    types: ClassVar = {
        *("SegDataPreProcessor", "Feature2Pyramid", "UPerHead", "FCNHead", "SegformerHead"),
        "PackSegInputs",
    }
    on_cpu, on_gpu = Budget(350, 5 / 6, 2, 400, 12e12, 64), Budget(1024, 0, 4, 4000)
    headings: ClassVar = {"miou": "mIoU", "iou": "IoU"}
    counted, exports = "pixels", ("onnx",)

    @staticmethod
    def read_labels(splits: list[Split], left_out: LeftOut, folder: Path) -> LabelSets:
        kinds = [holds_shapes(split.path) for split in splits]
        if all(kinds):
            return paint_masks(splits, left_out, folder / "masks")
        if any(kinds):
            raise UserError(f"Of {splits[0].path} and {splits[1].path}, only one has mask files.")
        scheme, sets = read_masks([split.path for split in splits], left_out)

        def converted(sample: Sample) -> Sample:
            return with_mask(sample, scheme.read(Path(sample["seg_map_path"])), folder / "masks")

        sets = [list(map(converted, Progress(own, desc="Preparing masks"))) for own in sets]
        return LabelSets(scheme.classes, sets, [scheme.note])

    def recipe(self, choices: Choices, samples: list[Sample]) -> Recipe:
        (height, width), channels = choices.spec.image_size, choices.head_width
        inputs = {"type": "SegDataPreProcessor", "bgr_to_rgb": True, "size": (height, width)}
        model = {
            "type": "EncoderDecoder",
            "data_preprocessor": inputs | choices.statistics,
            "backbone": choices.backbone("featmap"),
            "neck": choices.pyramid,
            "decode_head": {
                "type": "SegformerHead",
                "in_channels": [channels] * 4,
                "in_index": [0, 1, 2, 3],
                "channels": channels,
                "num_classes": len(self.classes),
                "norm_cfg": {"type": "GN", "num_groups": 8},
                "loss_decode": {"type": "CrossEntropyLoss", "avg_non_ignore": True},
            },
            "test_cfg": {"mode": "whole"},
        }
        resize = {"type": "Resize", "scale": (width, height), "keep_ratio": False, **SMOOTH}
        jitter = resize | {"type": "RandomResize", "ratio_range": (1.0, 1.3)}
        mask, pack = {"type": "LoadAnnotations"}, {"type": "PackSegInputs"}
        return Recipe(
            "a feature pyramid and SegFormer's head",
            model,
            [mask, jitter, {"type": "RandomCrop", "crop_size": (height, width)}, FLIP, pack],
            [resize, mask, pack],  # in this order, the truth keeps its size
            {"type": "IoUMetric"},
            {"metric": "mIoU", "name": "mIoU"},
            "SegLocalVisualizer",
            {"type": "SegVisualizationHook", "interval": 1},
        )

    @property
    def planes(self) -> int:
        return len(self.classes)

    def write(
        self, predictions: Iterable[Prediction], names: Sequence[str], to: OutputFolder
    ) -> str:
        stem, count = Counter(name.rpartition(".")[0] for name in names).most_common(1)[0]
        if count > 1:
            raise UserError(f"{count} photos would share the mask {stem}.png. Rename one of them.")
        for prediction in predictions:
            with to.write(f"masks/{names[prediction.number].rpartition('.')[0]}.png") as partial:
                palette_image(_mask(prediction)).save(partial, "PNG", bits=8)
        return "masks"

    def score(self, predictions: Iterable[Prediction], samples: Sequence[Sample]) -> Scores:
        from mmseg.evaluation import IoUMetric

        classes, errors = len(self.classes), {}
        confusion = torch.zeros(classes, classes, dtype=torch.int64)
        for prediction in predictions:
            truth = _truth(samples[prediction.number])
            pair = (torch.from_numpy(m[truth != IGNORED]).int() for m in (_mask(prediction), truth))
            confusion += (own := ConfusionMatrix.calculate(*pair, classes))
            errors[prediction.number] = 1 - int(own.trace()) / int(own.sum()) if own.any() else 0.0
        areas = confusion.diagonal(), confusion.sum(0), confusion.sum(1)
        right, predicted, true = (area.double() for area in areas)
        union = predicted + true - right
        metrics = IoUMetric.total_area_to_metrics(right, union, predicted, true)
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
