"""A whole fine-tuned model as a folder that loads without this package."""

import copy
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cmtmae_mm.data.pipelines import type_name
from cmtmae_mm.errors import UserError
from cmtmae_mm.models.encoder import load_encoder
from cmtmae_mm.runtime.console import warn
from cmtmae_mm.serve.predictor import Predictor
from cmtmae_mm.tasks import KINDS, Detect, MultiLabel
from cmtmae_mm.tasks.detect.onnx_graph import DetectorGraph
from cmtmae_mm.weights.exports import FORMATS, warn_of_reading, write_checked
from cmtmae_mm.weights.exports.card import model_card
from cmtmae_mm.weights.exports.common import Classifier, labels_config, write_json
from cmtmae_mm.weights.exports.onnx_form import PIPELINE_FILE, describe_input, exported, write_graph
from cmtmae_mm.weights.exports.timm_form import backbone_to_timm
from cmtmae_mm.weights.exports.transformers_form import write_preprocessing
from cmtmae_mm.weights.model_file import TaskModel
from cmtmae_mm.weights.spec import EncoderSpec

POOLINGS = {
    "cls_token": "token",
    "featmap": "mean",
    "avg_featmap": "mean_then_norm",
    "pooled": "own",
}
DETECTIONS, CHECKED_BOXES = ["boxes", "scores", "labels"], 3
OUTPUTS = {
    "classify": {"logits": "(batch, classes)", "activation": "softmax"},
    "multi-label": {"logits": "(batch, classes)", "activation": "sigmoid"},
    "segment": {
        "logits": "(batch, classes, rows, columns); enlarge bilinearly",
        "activation": "softmax",
    },
    "detect": {
        "boxes": "left, top, right and bottom in the input's pixels, after NMS",
        "activation": None,
    },
}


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


def export_model(saved: TaskModel, to: str, folder: Path) -> float:
    """As `export_encoder`, for the logits or the boxes."""
    task, model = (predictor := Predictor(saved)).task, predictor.model
    spec = saved.spec if saved.spec and saved.spec.is_timm else load_encoder(saved.source).spec
    spec = replace(spec, reading=saved.reading)
    formats = [name for name in task.exports if not (spec.is_timm and name == "transformers")]
    if to not in formats:
        raise UserError(
            f"This {saved.model['type']} exports --to {' or '.join(formats)}."
            + " For its encoder alone, add --encoder-only." * (not spec.is_timm)
        )
    warn_of_reading(saved.reading)
    if saved.tile:
        warn(
            f"The export takes one tile of {saved.tile[0]}x{saved.tile[1]} px. Cut photos up first."
        )
    card = model_card(spec, to, _task_name(predictor), saved.input_size)
    if saved.input_size and saved.input_size != spec.image_size:
        spec = replace(spec, patch_size=1, grid=saved.input_size)  # from here on, only its inputs
    if isinstance(task, Detect):
        return _export_detector(predictor, spec, folder, card)
    network, share = Logits(model).eval(), _crop_share(saved.pipeline)

    def write(draft: Path) -> Any:
        if to == "onnx":
            write_preprocessing(spec, draft, share)
            _describe(predictor, describe_input(spec, share), draft)
            return write_graph(network, spec, draft, "logits")
        head = Classifier(
            saved.classes, POOLINGS[model.backbone.out_type], *_linear_map(model), share
        )
        if spec.is_timm:
            return backbone_to_timm(model.backbone, draft, head)
        head = head._replace(is_multi_label=isinstance(task, MultiLabel))
        return FORMATS[to].write(load_encoder(saved.source), draft, head)

    return write_checked(network, (spec.channels, *spec.image_size), write, to, folder, card)


def _export_detector(predictor: Predictor, spec: EncoderSpec, folder: Path, card: str) -> float:
    """It is traced at its own size, and checked on the best scores at another."""
    from mmdet.structures import DetDataSample

    model, (height, width) = predictor.model, spec.image_size
    if not predictor.saved.spec:
        raise UserError("Only a detector from `cmtmae finetune` is exported. Add --encoder-only.")
    if model.roi_head.with_mask:
        warn("The graph gives the boxes, and not their masks.")

    def best(scores: Any) -> Tensor:
        return F.pad(torch.as_tensor(scores), (0, CHECKED_BOXES))[:CHECKED_BOXES]

    def original(image: Tensor) -> Tensor:
        multiple, shape = model.data_preprocessor.pad_size_divisor, tuple(image.shape[1:])
        padded = F.pad(image, (0, -shape[1] % multiple, 0, -shape[0] % multiple))[None]
        sample = DetDataSample(
            metainfo={"img_shape": shape, "ori_shape": shape, "scale_factor": (1, 1)}
        )
        return best(model.predict(padded, [sample])[0].pred_instances.scores)

    def write(draft: Path) -> Any:
        _describe(predictor, describe_input(spec, None) | {"resize": "fit"}, draft)
        graph = DetectorGraph(copy.deepcopy(model), max(height, width))
        axes = {"images": {2: "height", 3: "width"}} | {name: {0: "boxes"} for name in DETECTIONS}
        images = torch.randn(1, spec.channels, height, width)
        # Only the tracing exporter lets the size vary through the padding and the anchors.
        session = exported(
            graph.eval(),
            images,
            draft,
            DETECTIONS,
            dynamo=False,
            dynamic_axes=axes,
            opset_version=17,
        )
        return lambda batch: torch.stack(
            [best(session.run(["scores"], {"images": one[None].numpy()})[0]) for one in batch]
        )

    shape = spec.channels, width, math.ceil(0.6 * height)
    return write_checked(
        lambda batch: torch.stack(list(map(original, batch))), shape, write, "onnx", folder, card
    )


def _task_name(predictor: Predictor) -> str:
    return next(name for name, kind in KINDS.items() if kind is type(predictor.task))


def _describe(predictor: Predictor, inputs: dict[str, Any], folder: Path) -> None:
    name, saved = _task_name(predictor), predictor.saved
    content = {"task": name, "classes": saved.classes, "input": {"tile": saved.tile, **inputs}}
    write_json(folder / PIPELINE_FILE, content | {"output": OUTPUTS[name]})
    write_json(folder / "config.json", labels_config(saved.classes))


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
