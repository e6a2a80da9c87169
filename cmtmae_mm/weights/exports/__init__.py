"""An encoder as a folder that timm, transformers or ONNX Runtime loads without this package."""

import importlib.util
import logging
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cmtmae_mm.errors import UserError, check_choice
from cmtmae_mm.weights import keys
from cmtmae_mm.weights.exports.common import timm_state
from cmtmae_mm.weights.exports.timm_form import to_timm
from cmtmae_mm.weights.exports.transformers_form import to_transformers, write_preprocessing
from cmtmae_mm.weights.spec import EncoderWeights

TOLERANCE = 1e-4
Forward = Callable[[Tensor], Tensor]


def export_encoder(encoder: Any, to: str, folder: Path) -> float:
    """Writes `folder` only if the export, loaded back, gives the `Encoder`'s features.

    Returns their largest difference.
    """
    check_choice("--to", to, FORMATS)
    if missing := [name for name in FORMATS[to].needs if not importlib.util.find_spec(name)]:
        raise UserError(f"Writing and checking this export needs: pip install {' '.join(missing)}")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} exists and is not an empty folder. Choose another -o.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    images = torch.randn(3, 3, *encoder.spec.image_size, generator=torch.Generator().manual_seed(0))
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch, torch.no_grad():
        draft = Path(scratch, "export")
        draft.mkdir()
        expected = encoder(images)
        difference = float((FORMATS[to].write(encoder, draft)(images) - expected).abs().max())
        if not difference <= TOLERANCE * max(1, float(expected.abs().max())):
            raise UserError(
                f"The {to} export differs from the encoder by {difference:.1e}; not written."
            )
        folder.mkdir(exist_ok=True)
        for file in draft.iterdir():
            file.replace(folder / file.name)
    return difference


def _to_onnx(encoder: Any, folder: Path) -> Forward:
    import onnxruntime

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        torch.onnx.export(
            _with_table_on_its_grid(encoder),
            (torch.zeros(2, 3, *encoder.spec.image_size),),
            folder / "model.onnx",
            input_names=["images"],
            output_names=["tokens"],
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            dynamo=True,
            external_data=False,
            verbose=False,
        )
    write_preprocessing(encoder.spec, folder)
    session = onnxruntime.InferenceSession(
        folder / "model.onnx", providers=["CPUExecutionProvider"]
    )
    return lambda images: torch.from_numpy(session.run(None, {"images": images.numpy()})[0])


def _with_table_on_its_grid(encoder: Any) -> Any:
    """So that the graph resizes nothing."""
    spec = replace(encoder.spec, variant=replace(encoder.spec.variant, position_grid=None))
    state = keys.from_timm(timm_state(encoder, spec.grid), keys.MMPRETRAIN)
    return type(encoder)(EncoderWeights(spec, state))


class Format(NamedTuple):
    write: Callable[[Any, Path], Forward]  # writes the folder, and loads it back
    needs: tuple[str, ...] = ()


FORMATS = {
    "timm": Format(to_timm),
    "transformers": Format(to_transformers, ("transformers",)),
    "onnx": Format(_to_onnx, ("onnx", "onnxscript", "onnxruntime")),
}
