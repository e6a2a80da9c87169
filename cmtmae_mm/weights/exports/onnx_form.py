"""A graph that ONNX Runtime runs at any batch size."""

import copy
import logging
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from cmtmae_mm.errors import UserError, first_line
from cmtmae_mm.weights.exports.common import Forward, labels_config, write_json
from cmtmae_mm.weights.exports.transformers_form import write_preprocessing
from cmtmae_mm.weights.positions import resize_positions
from cmtmae_mm.weights.spec import EncoderSpec


def to_onnx(encoder: Any, folder: Path) -> Forward:
    return write_graph(encoder, encoder.spec, folder, (), encoder.spec.crop_share)


def write_graph(
    network: Any,
    spec: EncoderSpec,
    folder: Path,
    classes: Sequence[str],
    crop_share: float | None,
) -> Forward:
    """Of any module with one of our backbones. With `classes`, it gives logits."""
    import onnxruntime

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        try:
            torch.onnx.export(
                _with_table_on_its_grid(network),
                (torch.zeros(2, 3, *spec.image_size),),
                folder / "model.onnx",
                input_names=["images"],
                output_names=["logits" if classes else "tokens"],
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                dynamo=True,
                external_data=False,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = first_line(error.__cause__ or error)
            raise UserError(f"ONNX cannot express this model: {cause}.") from error
    write_preprocessing(spec, folder, crop_share)
    if classes:
        write_json(folder / "config.json", labels_config(classes))
    session = onnxruntime.InferenceSession(
        folder / "model.onnx", providers=["CPUExecutionProvider"]
    )
    return lambda images: torch.from_numpy(session.run(None, {"images": images.numpy()})[0])


def _with_table_on_its_grid(network: Any) -> Any:
    """So that the graph resizes nothing."""
    vit = (network := copy.deepcopy(network)).backbone
    grids = vit.variant.position_grid or vit.grid, vit.grid
    vit.pos_embed.data = resize_positions(vit.pos_embed.data, *grids, vit.variant.antialias)
    vit.variant = replace(vit.variant, position_grid=None)
    return network
