"""A graph that ONNX Runtime runs at any batch size."""

import copy
import logging
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from cmtmae_mm.errors import UserError, first_line
from cmtmae_mm.weights.exports.common import Forward, write_json
from cmtmae_mm.weights.exports.transformers_form import write_preprocessing
from cmtmae_mm.weights.positions import resize_positions
from cmtmae_mm.weights.spec import EncoderSpec

PIPELINE_FILE = "pipeline.json"


def to_onnx(encoder: Any, folder: Path) -> Forward:
    write_preprocessing(spec := encoder.spec, folder, spec.crop_share)
    write_json(
        folder / PIPELINE_FILE, {"task": "embed", "input": describe_input(spec, spec.crop_share)}
    )
    return write_graph(encoder, spec, folder, "tokens")


def describe_input(spec: EncoderSpec, crop_share: float | None) -> dict[str, Any]:
    """All that turns a file into `images`, in the order that it is done."""
    reading = spec.reading
    return {
        "exif_orientation": True,
        "bands": reading.bands,
        "range": reading.range if isinstance(reading.range, tuple) else None,
        "channel_order": "RGB" if spec.channels == 3 else "bands",
        "grey_to_rgb": "repeat",
        "transparent": "white",
        "resize": "crop" if crop_share else "stretch",
        "crop_share": crop_share,
        "height": spec.image_size[0],
        "width": spec.image_size[1],
        "interpolation": "Pillow's bicubic",
        "scale": 1 / 255,
        "mean": spec.mean,
        "std": spec.std,
        "layout": "NCHW",
        "dtype": "float32",
    }


def write_graph(network: Any, spec: EncoderSpec, folder: Path, output: str) -> Forward:
    """Of any module with one of our backbones, for any batch size."""
    network = network if spec.is_timm else _with_table_on_its_grid(network)
    images = torch.zeros(2, spec.channels, *spec.image_size)
    shapes = ({0: torch.export.Dim("batch")},)
    session = exported(
        network, images, folder, [output], dynamic_shapes=shapes, dynamo=True, external_data=False
    )
    return lambda images: torch.from_numpy(session.run(None, {"images": images.numpy()})[0])


def exported(network: Any, images: Any, folder: Path, outputs: list[str], **options: Any) -> Any:
    """Writes the graph, and returns a session that runs it."""
    import onnxruntime

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    file, options = (
        folder / "model.onnx",
        {"input_names": ["images"], "output_names": outputs} | options,
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            torch.onnx.export(network, (images,), file, verbose=False, **options)
        except torch.onnx.OnnxExporterError as error:
            cause = first_line(error.__cause__ or error)
            raise UserError(f"ONNX cannot express this model: {cause}.") from error
    return onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])


def _with_table_on_its_grid(network: Any) -> Any:
    """So that the graph resizes nothing."""
    vit = (network := copy.deepcopy(network)).backbone
    grids = vit.variant.position_grid or vit.grid, vit.grid
    vit.pos_embed.data = resize_positions(vit.pos_embed.data, *grids, vit.variant.antialias)
    vit.variant = replace(vit.variant, position_grid=None)
    return network
