"""The first frame of a DICOM file, as a viewer shows it."""

from importlib.util import find_spec
from typing import IO, Any, NamedTuple

import numpy as np

from cmtmae_mm.errors import UserError


class Frame(NamedTuple):
    values: np.ndarray  # (height, width, 1 or 3); grey ones are rescaled, as to Hounsfield units
    shown: np.ndarray | None = None  # in 8 bits
    inverted: bool = False


def read_dicom(file: IO[bytes], decode: bool = True) -> Frame:
    """Without `decode`, the values have only a shape."""
    if not find_spec("pydicom"):
        raise UserError("To read DICOM files: pip install pydicom")
    import pydicom
    from pydicom.pixels import apply_color_lut, apply_modality_lut, pixel_array

    data = pydicom.dcmread(file, stop_before_pixels=not decode)
    if "Rows" not in data:
        raise ValueError("it holds no image")
    if not decode:
        return Frame(np.broadcast_to(np.uint8(0), (data.Rows, data.Columns, 1)))
    try:
        stored, kind = pixel_array(data, index=0), data.PhotometricInterpretation
    except RuntimeError as error:  # its later lines name the plug-ins
        raise ValueError(" ".join(str(error).split())) from error
    if kind == "PALETTE COLOR":
        colours = apply_color_lut(stored, data)[..., :3]
        return Frame(_as_levels(colours, 0, 65535 if colours.max() > 255 else 255))
    if stored.ndim == 3:
        return Frame(_as_levels(stored, 0, 2**data.BitsStored - 1))
    _take_first_frames_tags(data)
    values = apply_modality_lut(stored, data)
    shown, inverted = _windowed(values, data), kind == "MONOCHROME1"
    return Frame(
        values[..., None].astype(np.float32),
        (255 - shown if inverted else shown)[..., None],
        inverted,
    )


def _take_first_frames_tags(data: Any) -> None:
    """An enhanced file keeps its rescaling and its window in functional groups."""
    for groups in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for group in data.get(groups, [])[:1]:
            for name in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
                for tags in group.get(name, [])[:1]:
                    data.update(tags)


def _windowed(values: np.ndarray, data: Any) -> np.ndarray:
    """By the file's first look-up table or window, and else from its darkest to its brightest."""
    from pydicom.pixels import apply_voi_lut

    if tables := data.get("VOILUTSequence"):
        return _as_levels(
            apply_voi_lut(values.round().astype(int), data), 0, 2 ** tables[0].LUTDescriptor[2] - 1
        )
    if data.get("WindowCenter") is not None and data.get("WindowWidth"):
        return _as_levels(
            apply_voi_lut(values, data), *sorted(apply_voi_lut(np.array([-1e9, 1e9]), data))
        )
    return _as_levels(values, float(values.min()), float(values.max()))


def _as_levels(values: np.ndarray, low: float, high: float) -> np.ndarray:
    return (
        ((values.astype(float) - low) * (255 / (high - low or 1)))
        .round()
        .clip(0, 255)
        .astype(np.uint8)
    )
