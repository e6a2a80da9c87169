"""Exports of a whole model that gives logits."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cmtmae_mm.data.pipelines import type_name
from cmtmae_mm.models.encoder import load_encoder
from cmtmae_mm.weights.exports import FORMATS, write_checked
from cmtmae_mm.weights.exports.common import Classifier, labels_config, write_json
from cmtmae_mm.weights.exports.onnx_form import PIPELINE_FILE, describe_input, write_graph
from cmtmae_mm.weights.exports.timm_form import backbone_to_timm
from cmtmae_mm.weights.exports.transformers_form import write_preprocessing
from cmtmae_mm.weights.model_file import TaskModel
from cmtmae_mm.weights.spec import EncoderSpec

POOLING_OF_OUT_TYPE = {
    "cls_token": "token",
    "featmap": "mean",
    "avg_featmap": "mean_then_norm",
    "pooled": "own",
}


class ExportJob(NamedTuple):
    saved: TaskModel
    network: Any  # on the CPU
    spec: EncoderSpec  # which describes the model's inputs
    task_name: str
    outputs: dict[str, Any]  # as pipeline.json describes them
    to: str
    folder: Path
    card: str

    def describe(self, inputs: dict[str, Any], draft: Path) -> None:
        """Writes the files that say how to use an ONNX graph."""
        pipeline = {
            "task": self.task_name,
            "classes": self.saved.classes,
            "input": {"tile": self.saved.reading.tile, **inputs},
            "output": self.outputs,
        }
        write_json(draft / PIPELINE_FILE, pipeline)
        write_json(draft / "config.json", labels_config(self.saved.classes))


class Logits(nn.Module):
    """Maps normalised images to (B, classes), or to (B, classes, height, width)."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.backbone = model.backbone

    def forward(self, images: Tensor) -> Tensor:
        logits = self.model(images, mode="tensor")
        if logits.ndim == 2:
            return logits
        return F.interpolate(logits, images.shape[2:], mode="bilinear")


def export_logits(job: ExportJob) -> float:
    """Writes the model as an ONNX graph, and returns its largest difference from the model."""
    logits = Logits(job.network).eval()
    crop_share = _crop_share(job.saved.pipeline)

    def write(draft: Path) -> Any:
        write_preprocessing(job.spec, draft, crop_share)
        job.describe(describe_input(job.spec, crop_share), draft)
        return write_graph(logits, job.spec, draft, "logits")

    return write_checked(logits, _input_shape(job), write, job.to, job.folder, job.card)


def export_classifier(job: ExportJob, is_multi_label: bool) -> float:
    """As `export_logits`, for timm or transformers and a model with a linear head."""
    backbone = job.network.backbone
    weight, bias = _linear_map(job.network)
    head = Classifier(
        classes=job.saved.classes,
        pooling=POOLING_OF_OUT_TYPE[backbone.out_type],
        weight=weight,
        bias=bias,
        crop_share=_crop_share(job.saved.pipeline),
        is_multi_label=is_multi_label,
    )

    def write(draft: Path) -> Any:
        if job.spec.is_timm:
            return backbone_to_timm(backbone, draft, head)
        return FORMATS[job.to].write(load_encoder(job.saved.source), draft, head)

    logits = Logits(job.network).eval()
    return write_checked(logits, _input_shape(job), write, job.to, job.folder, job.card)


def _input_shape(job: ExportJob) -> tuple[int, ...]:
    return job.spec.channels, *job.spec.image_size


def _crop_share(pipeline: list[dict]) -> float | None:
    """Returns the share of the photo that a centre crop keeps, or None if it is stretched."""
    steps = {type_name(step): step for step in pipeline}
    if {"ResizeEdge", "CenterCrop"} <= steps.keys():
        return steps["CenterCrop"]["crop_size"] / steps["ResizeEdge"]["scale"]
    return None


@torch.no_grad()
def _linear_map(model: Any) -> tuple[Tensor, Tensor]:
    """Returns the head's weight and bias, with a linear probe's BatchNorm folded in."""
    weight, bias = model.head.fc.weight, model.head.fc.bias
    if model.with_neck and hasattr(model.neck, "bn"):
        norm = model.neck.bn
        weight = weight * (norm.running_var + norm.eps).rsqrt()
        bias = bias - weight @ norm.running_mean
    return weight.detach(), bias.detach()
