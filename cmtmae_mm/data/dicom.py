"""The first frame of a DICOM file, as a viewer shows it."""

import re
from importlib.util import find_spec
from typing import IO, Any, NamedTuple

import numpy as np

from cmtmae_mm.errors import UserError

PREAMBLE, MAGIC = 128, b"DICM"
HEAD = 256  # bytes, which reach past the storage class in the file's meta information
# The storage classes of directories, waveforms, presentation states, raw data, reports,
# documents, and radiotherapy's structures and plans.
NO_IMAGE = re.compile(
    rb"1\.2\.840\.10008\.(1\.3\.10|5\.1\.4\.1\.1\.(9\.|11\.|66\0|88\.|104\.|481\.[3-9]))"
)
IMAGE_TAGS = 0x0028  # the group of the tags that say how to show the pixels


class Frame(NamedTuple):
    values: np.ndarray  # (height, width, 1 or 3); grey ones are rescaled, and NaN where padded
    shown: np.ndarray | None = None  # in 8 bits
    inverted: bool = False


def is_dicom(head: bytes) -> bool:
    return head.startswith(MAGIC, PREAMBLE)


def is_dicom_image(head: bytes) -> bool:
    """Whether a file that starts with these bytes is a scan, and no report or directory."""
    return is_dicom(head) and not NO_IMAGE.search(head, PREAMBLE, HEAD)


def read_dicom(file: IO[bytes], decode: bool = True) -> Frame:
    """Without `decode`, the values have only a shape."""
    if not find_spec("pydicom"):
        raise UserError("To read DICOM files: pip install pydicom")
    import pydicom
    from pydicom.pixels import pixel_array

    data = pydicom.dcmread(file, stop_before_pixels=not decode)
    _take_first_frames_tags(data)
    _drop_empty_tags(data)
    if "Rows" not in data:
        raise ValueError("it holds no image")
    is_indexed = data.get("PhotometricInterpretation") == "PALETTE COLOR"
    if not decode:
        bands = 3 if is_indexed else data.get("SamplesPerPixel", 1)
        return Frame(np.broadcast_to(np.uint8(0), (data.Rows, data.Columns, bands)))
    try:
        stored = pixel_array(data, index=0)
    except RuntimeError as error:  # its later lines name the plug-ins
        raise ValueError(" ".join(str(error).split())) from error
    if is_indexed:
        colours = _palette_colours(stored, data)
        return Frame(_as_levels(colours, 0, 65535 if colours.max() > 255 else 255))
    if stored.ndim == 3:
        return Frame(_as_levels(stored, 0, 2**data.BitsStored - 1))
    return _grey_frame(stored, data)


def _take_first_frames_tags(data: Any) -> None:
    """An enhanced file keeps its rescaling and its window in functional groups."""
    for groups in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for group in data.get(groups, [])[:1]:
            for name in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
                for tags in group.get(name, [])[:1]:
                    _drop_empty_tags(tags)
                    data.update(tags)


def _drop_empty_tags(data: Any) -> None:
    """Anonymisers leave tags without a value, which pydicom would try to compute with."""
    for tag in [tag for tag in data.keys() if tag.group == IMAGE_TAGS]:  # noqa: SIM118
        element = data[tag]
        if element.is_empty or (element.VM > 1 and element.value[0] in (None, "")):
            del data[tag]


def _grey_frame(stored: np.ndarray, data: Any) -> Frame:
    values, is_padding = _rescaled(stored, data), _padding(stored, data)
    inverted = data.PhotometricInterpretation == "MONOCHROME1"
    shown = _windowed(values, is_padding, data)
    shown = np.where(is_padding, 0, 255 - shown if inverted else shown)
    values = np.where(is_padding, np.nan, values).astype(np.float32)
    return Frame(values[..., None], shown[..., None], inverted)


def _rescaled(stored: np.ndarray, data: Any) -> np.ndarray:
    """The values in the modality's units, such as Hounsfield's."""
    if table := _first_table(data, "ModalityLUTSequence"):
        return _looked_up(stored, table, data)
    slope, intercept = float(data.get("RescaleSlope", 1)), float(data.get("RescaleIntercept", 0))
    return stored.astype(float) * slope + intercept


def _padding(stored: np.ndarray, data: Any) -> np.ndarray:
    """Which pixels lie outside the scan, as the corners of a round CT image do."""
    if "PixelPaddingValue" not in data:
        return np.zeros(stored.shape, bool)
    ends = [data.PixelPaddingValue, data.get("PixelPaddingRangeLimit", data.PixelPaddingValue)]
    # Some scanners write a negative value as an unsigned one.
    low, high = sorted(np.array(ends).astype(np.int16 if stored.dtype.kind == "i" else np.uint16))
    return (low <= stored) & (stored <= high)


def _windowed(values: np.ndarray, is_padding: np.ndarray, data: Any) -> np.ndarray:
    """By the file's first look-up table or window, and else from its darkest to its brightest."""
    from pydicom.pixels import apply_windowing

    if table := _first_table(data, "VOILUTSequence"):
        brightest = 2 ** table.LUTDescriptor[2] - 1
        return _as_levels(_looked_up(values.round(), table, data), 0, brightest)
    if "WindowCenter" in data and data.get("WindowWidth"):
        widths = np.atleast_1d(np.array(data.WindowWidth, float))
        if widths[0] < 1 and data.get("VOILUTFunction", "LINEAR") == "LINEAR":
            data.VOILUTFunction = "LINEAR_EXACT"  # the other is for whole numbers
        # Under a negative slope, pydicom gives black the higher of these two numbers.
        black, white = apply_windowing(np.array([-1e9, 1e9]), data)
        return _as_levels(apply_windowing(values, data), black, white)
    content = values if is_padding.all() else values[~is_padding]
    return _as_levels(values, float(content.min()), float(content.max()))


def _first_table(data: Any, sequence: str) -> Any:
    """The first look-up table of that sequence, or None if it is absent or empty."""
    tables = data.get(sequence, [])
    return next((t for t in tables if t.get("LUTDescriptor") and t.get("LUTData")), None)


def _looked_up(values: np.ndarray, table: Any, data: Any) -> np.ndarray:
    """pydicom's own look-up wraps around after 256 entries of 8 bits."""
    count, first, _ = table.LUTDescriptor
    count, entries = count or 2**16, table.LUTData
    if isinstance(entries, bytes):
        is_packed = len(entries) < 2 * count  # two entries of 8 bits in each word
        word = "<u2" if data.file_meta.TransferSyntaxUID.is_little_endian else ">u2"
        entries = np.frombuffer(entries, np.uint8 if is_packed else word)
    return np.take(entries[:count], values.astype(np.int64) - first, mode="clip")


def _palette_colours(stored: np.ndarray, data: Any) -> np.ndarray:
    """pydicom wraps around here too, so it is given a palette of 8 bits as one of 16."""
    from pydicom.pixels import apply_color_lut

    count = data.RedPaletteColorLookupTableDescriptor[0] or 2**16
    for colour in ("Red", "Green", "Blue", "Alpha"):
        name = f"{colour}PaletteColorLookupTableData"
        if name in data and len(data[name].value) < 2 * count:
            entries = np.frombuffer(data[name].value, np.uint8, count)
            data[name].value = entries.astype(np.uint16).tobytes()
    return apply_color_lut(stored, data)[..., :3]


def _as_levels(values: np.ndarray, black: float, white: float) -> np.ndarray:
    levels = (values.astype(float) - black) * (255 / (white - black or 1))
    return levels.round().clip(0, 255).astype(np.uint8)
