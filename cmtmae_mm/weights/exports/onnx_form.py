"""Writes a graph that ONNX Runtime runs at any batch size."""

import copy
import logging
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cmtmae_mm.errors import UserError, first_line
from cmtmae_mm.runtime.files import write_json
from cmtmae_mm.weights.exports.common import Forward
from cmtmae_mm.weights.exports.transformers_form import write_preprocessing
from cmtmae_mm.weights.positions import resize_positions
from cmtmae_mm.weights.spec import EncoderSpec

PIPELINE_FILE = "pipeline.json"


def write_onnx(encoder: Any, folder: Path) -> Forward:
    spec = encoder.spec
    forward = write_graph(encoder, spec, folder, output="tokens")
    write_preprocessing(spec, folder, spec.crop_share)
    pipeline = {"task": "embed", "input": describe_input(spec, spec.crop_share)}
    write_json(folder / PIPELINE_FILE, pipeline)
    return forward


def describe_input(spec: EncoderSpec, crop_share: float | None) -> dict[str, Any]:
    """Returns all that turns a file into the graph's `images`, in the order that it is done."""
    reading = spec.reading
    height, width = spec.image_size
    return {
        "exif_orientation": True,
        "bands": reading.bands,
        "range": reading.range if isinstance(reading.range, tuple) else None,
        "channel_order": "RGB" if spec.channels == 3 else "bands",
        "grey_to_rgb": "repeat",
        "transparent": "white",
        "resize": "crop" if crop_share else "stretch",
        "crop_share": crop_share,
        "height": height,
        "width": width,
        "interpolation": "Pillow's bicubic",
        "scale": 1 / 255,
        "mean": spec.mean,
        "std": spec.std,
        "layout": "NCHW",
        "dtype": "float32",
    }


def write_graph(network: Any, spec: EncoderSpec, folder: Path, output: str) -> Forward:
    """Writes any module that has one of our backbones and one output, and loads it back."""
    if not spec.is_timm:
        network = _with_resized_positions(network)
    example = torch.zeros(2, spec.channels, *spec.image_size)  # a size of 1 would become fixed
    session = exported(
        network,
        example,
        folder,
        outputs=[output],
        dynamic_shapes=({0: torch.export.Dim("batch")},),
        dynamo=True,
        external_data=False,
    )

    def forward(images: Tensor) -> Tensor:
        (values,) = session.run(None, {"images": images.numpy()})
        return torch.from_numpy(values)

    return forward


def _with_resized_positions(network: Any) -> Any:
    """Returns a copy whose position table has the input's grid, so the graph resizes nothing."""
    network = copy.deepcopy(network)
    vit = network.backbone
    table_grid = vit.variant.position_grid or vit.grid
    table = resize_positions(vit.pos_embed.data, table_grid, vit.grid, vit.variant.antialias)
    vit.pos_embed.data = table
    vit.variant = replace(vit.variant, position_grid=None)
    return network


def exported(network: Any, images: Any, folder: Path, outputs: list[str], **options: Any) -> Any:
    """Writes the graph, and returns a session that runs it. `options` go to torch's exporter."""
    import onnxruntime

    file = folder / "model.onnx"
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            torch.onnx.export(
                network,
                (images,),
                file,
                input_names=["images"],
                output_names=outputs,
                verbose=False,
                **options,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = first_line(error.__cause__ or error)
            raise UserError(f"ONNX cannot express this model: {cause}.") from error
    return onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
