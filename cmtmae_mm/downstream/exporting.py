"""A whole fine-tuned model as a folder that loads without this package."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cmtmae_mm.data.pipelines import type_name
from cmtmae_mm.downstream.predictor import Predictor
from cmtmae_mm.errors import UserError
from cmtmae_mm.models.encoder import load_encoder
from cmtmae_mm.weights.exports import FORMATS, warn_of_reading, write_checked
from cmtmae_mm.weights.exports.common import Classifier
from cmtmae_mm.weights.exports.onnx_form import write_graph
from cmtmae_mm.weights.model_file import TaskModel

POOLINGS = {"cls_token": "token", "featmap": "mean", "avg_featmap": "mean_then_norm"}


class Logits(nn.Module):
    """From normalised RGB to (B, classes), or to (B, classes, height, width)."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.backbone = model, model.backbone

    def forward(self, images: Tensor) -> Tensor:
        logits = self.model(images, mode="tensor")
        return (
            logits if logits.ndim == 2 else F.interpolate(logits, images.shape[2:], mode="bilinear")
        )


def export_model(saved: TaskModel, exports: tuple[str, ...], to: str, folder: Path) -> float:
    """As `export_encoder`, for the logits. `exports` are the formats that its task has."""
    if to not in exports:
        can = f"exports --to {' or '.join(exports)}" if exports else "is not exported"
        raise UserError(
            f"A {saved.model['type']} {can}. Run it with `cmtmae predict`, or add --encoder-only "
            "for its encoder."
        )
    network, encoder = Logits(Predictor(saved).model).eval(), load_encoder(saved.source)
    warn_of_reading(saved.reading)
    share = _crop_share(saved.pipeline)

    def write(draft: Path) -> Any:
        if to == "onnx":
            return write_graph(network, encoder.spec, draft, saved.classes, share)
        pooling = POOLINGS[network.backbone.out_type]
        head = Classifier(saved.classes, pooling, *_linear_map(network.model), share)
        return FORMATS[to].write(encoder, draft, head)

    return write_checked(network, encoder.spec.image_size, write, to, folder)


def _crop_share(pipeline: list[dict]) -> float | None:
    """None where the whole photo is stretched to the input size."""
    steps = {type_name(step): step for step in pipeline}
    if {"ResizeEdge", "CenterCrop"} <= steps.keys():
        return steps["CenterCrop"]["crop_size"] / steps["ResizeEdge"]["scale"]
    return None


@torch.no_grad()
def _linear_map(model: Any) -> tuple[Tensor, Tensor]:
    """The head's weight and bias, with a linear probe's BatchNorm folded in."""
    weight, bias = model.head.fc.weight, model.head.fc.bias
    if norm := getattr(getattr(model, "neck", None), "bn", None):
        weight = weight * (norm.running_var + norm.eps).rsqrt()
        bias = bias - weight @ norm.running_mean
    return weight.detach(), bias.detach()
