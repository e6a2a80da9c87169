"""Writes an export in any format, and keeps it only if it gives the original's outputs."""

import importlib.util
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from torch import Tensor

from cmtmae_mm.errors import UserError, check_choice, first_line
from cmtmae_mm.image_options import ImageOptions
from cmtmae_mm.runtime.console import warn
from cmtmae_mm.runtime.outputs import check_unused
from cmtmae_mm.weights.exports.card import CARD_FILE, model_card
from cmtmae_mm.weights.exports.common import Forward
from cmtmae_mm.weights.exports.onnx_form import write_onnx
from cmtmae_mm.weights.exports.timm_form import write_timm
from cmtmae_mm.weights.exports.transformers_form import write_transformers

EXPORT_TOLERANCE = 1e-4  # a share of the largest output, or absolute if that is below 1
CHECKED_IMAGES = 3


class ExportFormat(NamedTuple):
    write: Callable[..., Forward]  # writes the folder, and loads it back
    packages: tuple[str, ...] = ()  # that it needs, and the default install lacks


FORMATS = {
    "timm": ExportFormat(write_timm),
    "transformers": ExportFormat(write_transformers, packages=("transformers",)),
    "onnx": ExportFormat(write_onnx, packages=("onnx", "onnxscript", "onnxruntime")),
}


def export_encoder(encoder: Any, to: str, folder: Path) -> float:
    """Exports an `Encoder`, and returns the largest difference from its tokens."""
    check_choice("--to", to, FORMATS)
    spec = encoder.spec.as_standard(channels=None)
    warn_of_reading(spec.reading)
    shape = (spec.channels, *spec.image_size)
    write = partial(FORMATS[to].write, encoder)
    return write_checked(encoder, shape, write, to, folder, model_card(spec, to))


def warn_of_reading(reading: ImageOptions) -> None:
    """Warns of what the original does to a photo, and its export does not."""
    steps = []
    if isinstance(reading.bands, tuple):
        steps.append(f"bands {reading.bands}")
    if isinstance(reading.range, tuple):
        steps.append(f"range {reading.range}")
    if steps:
        warn(f"An export takes 8-bit values. Apply the {' and '.join(steps)} to images first.")
    if reading.tile_size:
        height, width = reading.tile_size
        warn(f"The export takes one tile of {height}x{width} px. Cut photos up first.")


def write_checked(
    original: Forward,
    shape: tuple[int, ...],
    write: Callable[[Path], Forward],
    to: str,
    folder: Path,
    card: str,
) -> float:
    """Fills `folder` if the export gives the original's outputs. Returns the largest difference.

    Args:
        shape: The channels, height and width of the images that both are given.
        write: Writes the export to a draft folder, and loads it back.
    """
    check_choice("--to", to, FORMATS)
    missing = [name for name in FORMATS[to].packages if not importlib.util.find_spec(name)]
    if missing:
        raise UserError(f"Writing and checking this export needs: pip install {' '.join(missing)}")
    check_unused(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)

    images = torch.randn(CHECKED_IMAGES, *shape, generator=torch.Generator().manual_seed(0))
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch, torch.no_grad():
        expected = original(images)
        draft = Path(scratch, "export")
        draft.mkdir()
        try:
            loaded_back = write(draft)
            (draft / CARD_FILE).write_text(card, encoding="utf-8")
        except (OSError, SafetensorError) as error:
            raise UserError(f"Could not write {folder}: {first_line(error)}.") from error
        difference = _checked_difference(loaded_back(images), expected, to)
        folder.mkdir(exist_ok=True)
        for file in draft.iterdir():
            file.replace(folder / file.name)
    return difference


def _checked_difference(outputs: Tensor, expected: Tensor, to: str) -> float:
    difference = float((outputs - expected).abs().max())
    allowed = EXPORT_TOLERANCE * max(1, float(expected.abs().max()))
    if difference <= allowed:  # NaN is not
        return difference
    raise UserError(f"The {to} export differs from the original by {difference:.1e}; not written.")
