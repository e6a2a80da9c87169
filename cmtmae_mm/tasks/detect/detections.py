"""The objects in a detector's prediction, and the labels that a teacher's become."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cmtmae_mm.errors import UserError
from cmtmae_mm.labels.boxes import has_masks
from cmtmae_mm.labels.samples import Labels, Sample
from cmtmae_mm.labels.shapes import decode_rle
from cmtmae_mm.tasks.predictions import Prediction, resized_mask, width_and_height
from cmtmae_mm.tasks.pseudo_labels import PseudoLabeller
from cmtmae_mm.weights.model_file import TaskModel

# A teacher's box never becomes a label below the first score, and always does from the second.
NEVER_TAUGHT, ALWAYS_TAUGHT = 0.25, 0.7


class Detected(NamedTuple):
    """One object, in the pixels of the photo's file."""

    label: int
    score: float
    box: list[float]  # left, top, right and bottom
    mask: dict[str, Any] | None  # in COCO's run lengths


def detected_in(prediction: Prediction) -> list[Detected]:
    instances = prediction.data_sample.pred_instances
    boxes = instances.bboxes * box_scale(width_and_height(prediction.photo), prediction.size)
    return [
        Detected(
            label=int(instances.labels[index]),
            score=round(float(instances.scores[index]), 6),
            box=[round(value, 2) for value in box],
            mask=_run_lengths(instances, index, prediction.size)
            if gives_masks(instances)
            else None,
        )
        for index, box in enumerate(boxes.tolist())
    ]


def gives_masks(instances: Any) -> bool:
    """The model gives masks as arrays, and stitching gives them as `runs`."""
    return "masks" in instances or "runs" in instances


def box_scale(size: Sequence[int], to: Sequence[int]) -> Tensor:
    """Returns the factors that take a box from one width and height of its photo to another."""
    return (torch.tensor(to) / torch.tensor(size)).repeat(2)


def _run_lengths(instances: Any, index: int, size: tuple[int, int]) -> dict[str, Any]:
    from pycocotools.mask import encode

    def encoded_at_size(mask: np.ndarray) -> dict[str, Any]:
        return encode(np.asfortranarray(resized_mask(mask, size)))

    if "runs" in instances:
        runs = instances.runs[index]
        if tuple(runs["size"]) != size[::-1]:
            runs = encoded_at_size(decode_rle(runs))
    else:
        runs = encoded_at_size(instances.masks[index].numpy())
    return {"size": runs["size"], "counts": runs["counts"].decode()}


class BoxLabeller(PseudoLabeller):
    """Each class keeps about as many boxes for a photo as the real labels have."""

    def samples_from(
        self,
        predictions: Iterable[Prediction],
        photos: list[Sample],
        teacher_classes: list[str],
        real: Labels,
        folder: Path,
    ) -> list[Sample]:
        numbers = [real.classes.index(name) for name in teacher_classes]
        by_photo = {
            prediction.number: [
                detected._replace(label=numbers[detected.label])
                for detected in detected_in(prediction)
            ]
            for prediction in predictions
        }
        least_scores = _least_scores(list(by_photo.values()), real.samples)
        with_masks = has_masks(real.samples)
        samples = []
        for number, objects in by_photo.items():
            instances = [
                _instance(detected, with_masks)
                for detected in objects
                if detected.score >= least_scores[detected.label] and _has_area(detected.box)
            ]
            samples.append(photos[number] | {"instances": instances})
        return samples

    def renumbered(self, sample: Sample, numbers: list[int], folder: Path) -> Sample:
        instances = [
            instance | {"bbox_label": numbers[instance["bbox_label"]]}
            for instance in sample["instances"]
        ]
        return sample | {"instances": instances}

    def check_teacher(self, teacher: TaskModel, source: str, real: list[Sample]) -> None:
        if has_masks(real) and "mask_head" not in teacher.model["roi_head"]:
            raise UserError(
                f"The boxes of --train have masks, and the teacher {source} gives none."
            )


def _least_scores(photos: list[list[Detected]], real: list[Sample]) -> dict[int, float]:
    scores = defaultdict(list)
    for detected in chain.from_iterable(photos):
        scores[detected.label].append(detected.score)
    counts = Counter(instance["bbox_label"] for sample in real for instance in sample["instances"])
    least_scores = {}
    for label in scores:
        wanted = round(counts[label] * len(photos) / len(real))
        surest = sorted(scores[label], reverse=True)[:wanted]
        least_scores[label] = np.clip(min(surest, default=1), NEVER_TAUGHT, ALWAYS_TAUGHT)
    return least_scores


def _has_area(box: list[float]) -> bool:
    left, top, right, bottom = box
    return min(right - left, bottom - top) >= 1


def _instance(detected: Detected, with_mask: bool) -> dict[str, Any]:
    instance: dict[str, Any] = {
        "bbox": detected.box,
        "bbox_label": detected.label,
        "ignore_flag": 0,
    }
    if with_mask:
        instance["mask"] = detected.mask
    return instance
