"""An encoder as a folder that timm, transformers or ONNX Runtime loads without this package."""

import importlib.util
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError

from cmtmae_mm.errors import UserError, check_choice, first_line
from cmtmae_mm.image_options import ImageOptions
from cmtmae_mm.runtime.console import warn
from cmtmae_mm.runtime.outputs import check_unused
from cmtmae_mm.weights.exports.card import CARD_FILE, model_card
from cmtmae_mm.weights.exports.common import Forward
from cmtmae_mm.weights.exports.onnx_form import to_onnx
from cmtmae_mm.weights.exports.timm_form import to_timm
from cmtmae_mm.weights.exports.transformers_form import to_transformers

TOLERANCE = 1e-4


class Format(NamedTuple):
    write: Callable[..., Forward]  # writes the folder, and loads it back
    needs: tuple[str, ...] = ()


FORMATS = {
    "timm": Format(to_timm),
    "transformers": Format(to_transformers, ("transformers",)),
    "onnx": Format(to_onnx, ("onnx", "onnxscript", "onnxruntime")),
}


def export_encoder(encoder: Any, to: str, folder: Path) -> float:
    """Returns the largest difference from the `Encoder`'s tokens."""
    check_choice("--to", to, FORMATS)
    warn_of_reading(encoder.spec.as_standard(channels=None).reading)
    write = partial(FORMATS[to].write, encoder)
    shape = encoder.spec.channels, *encoder.spec.image_size
    return write_checked(encoder, shape, write, to, folder, model_card(encoder.spec, to))


def warn_of_reading(reading: ImageOptions) -> None:
    own = {"bands": reading.bands, "range": reading.range}
    if told := [f"{name} {value}" for name, value in own.items() if isinstance(value, tuple)]:
        warn(f"An export takes 8-bit values. Apply the {' and '.join(told)} to images first.")


def write_checked(
    original: Forward,
    shape: tuple[int, ...],
    write: Callable[[Path], Forward],
    to: str,
    folder: Path,
    card: str,
) -> float:
    """Fills `folder` only if the export, loaded back, gives the original's outputs."""
    check_choice("--to", to, FORMATS)
    if missing := [name for name in FORMATS[to].needs if not importlib.util.find_spec(name)]:
        raise UserError(f"Writing and checking this export needs: pip install {' '.join(missing)}")
    check_unused(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    images = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch, torch.no_grad():
        draft = Path(scratch, "export")
        draft.mkdir()
        expected = original(images)
        try:
            forward = write(draft)
            (draft / CARD_FILE).write_text(card, encoding="utf-8")
        except (OSError, SafetensorError) as error:
            raise UserError(f"Could not write {folder}: {first_line(error)}.") from error
        difference = float((forward(images) - expected).abs().max())
        if not difference <= TOLERANCE * max(1, float(expected.abs().max())):
            raise UserError(
                f"The {to} export differs from the original by {difference:.1e}; not written."
            )
        folder.mkdir(exist_ok=True)
        for file in draft.iterdir():
            file.replace(folder / file.name)
    return difference
