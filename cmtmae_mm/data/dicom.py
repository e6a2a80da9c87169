"""Reads the first frame of a DICOM file, as a viewer shows it."""

import re
from importlib.util import find_spec
from typing import IO, Any

import numpy as np

from cmtmae_mm.data.bands import Raster, placeholder
from cmtmae_mm.errors import UserError

PREAMBLE_BYTES = 128
HEADER_BYTES = 256  # they reach past the storage class in the file's meta information
# The storage classes of directories, waveforms, presentation states, raw data, reports,
# documents, and radiotherapy's structures and plans.
CLASSES_WITHOUT_IMAGE = re.compile(
    rb"1\.2\.840\.10008\.(1\.3\.10|5\.1\.4\.1\.1\.(9\.|11\.|66\0|88\.|104\.|481\.[3-9]))"
)
DISPLAY_TAG_GROUP = 0x0028  # its tags say how to show the pixels
# An enhanced file keeps its rescaling and its window in these sequences of these groups.
FUNCTIONAL_GROUPS = ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence")
DISPLAY_SEQUENCES = ("PixelValueTransformationSequence", "FrameVOILUTSequence")
LONGEST_TABLE = 2**16  # entries, which a look-up table's descriptor writes as 0


def is_dicom(header: bytes) -> bool:
    return header.startswith(b"DICM", PREAMBLE_BYTES)


def is_dicom_image(header: bytes) -> bool:
    """Whether a file that starts with these bytes is a scan, and no report or directory."""
    if not is_dicom(header):
        return False
    return not CLASSES_WITHOUT_IMAGE.search(header, PREAMBLE_BYTES, HEADER_BYTES)


def read_dicom(file: IO[bytes], decode: bool = True) -> Raster:
    """Returns a colour scan in 8 bits, and a grey one in its own units, with its rendering.

    Without `decode`, the values are a `placeholder`.
    """
    if not find_spec("pydicom"):
        raise UserError("To read DICOM files: pip install pydicom")
    import pydicom
    from pydicom.pixels import pixel_array

    scan = pydicom.dcmread(file, stop_before_pixels=not decode)
    _lift_first_frames_tags(scan)
    _drop_empty_tags(scan)
    if "Rows" not in scan:
        raise ValueError("it holds no image")
    has_palette = scan.get("PhotometricInterpretation") == "PALETTE COLOR"
    if not decode:
        bands = 3 if has_palette else scan.get("SamplesPerPixel", 1)
        return Raster(placeholder((scan.Rows, scan.Columns, bands), np.uint8))
    try:
        stored = pixel_array(scan, index=0)
    except RuntimeError as error:  # its later lines name the plug-ins, so they are joined
        raise ValueError(" ".join(str(error).split())) from error
    if has_palette:
        colours = _palette_colours(stored, scan)
        white = 65535 if colours.max() > 255 else 255
        return Raster(_as_levels(colours, 0, white))
    if stored.ndim == 3:
        return Raster(_as_levels(stored, 0, 2**scan.BitsStored - 1))
    return _grey_raster(stored, scan)


def _lift_first_frames_tags(scan: Any) -> None:
    """Copies an enhanced file's rescaling and window to the top, where other files have them."""
    for group_name in FUNCTIONAL_GROUPS:
        groups = scan.get(group_name)
        if not groups:
            continue
        for sequence_name in DISPLAY_SEQUENCES:
            sequence = groups[0].get(sequence_name)
            if sequence:
                _drop_empty_tags(sequence[0])
                scan.update(sequence[0])


def _drop_empty_tags(tags: Any) -> None:
    """Deletes the tags that an anonymiser has emptied, which pydicom would try to compute with."""
    for tag in list(tags.keys()):
        if tag.group != DISPLAY_TAG_GROUP:
            continue
        element = tags[tag]
        is_list_of_blanks = element.VM > 1 and element.value[0] in (None, "")
        if element.is_empty or is_list_of_blanks:
            del tags[tag]


def _palette_colours(stored: np.ndarray, scan: Any) -> np.ndarray:
    """Applies the palette, in 16 bits, since pydicom wraps around after 256 entries of 8."""
    from pydicom.pixels import apply_color_lut

    count = scan.RedPaletteColorLookupTableDescriptor[0] or LONGEST_TABLE
    for colour in ("Red", "Green", "Blue", "Alpha"):
        name = f"{colour}PaletteColorLookupTableData"
        if name in scan and len(scan[name].value) < 2 * count:
            entries = np.frombuffer(scan[name].value, np.uint8, count)
            scan[name].value = entries.astype(np.uint16).tobytes()
    return apply_color_lut(stored, scan)[..., :3]


def _grey_raster(stored: np.ndarray, scan: Any) -> Raster:
    """Returns the rescaled values, which are NaN where padded, and their rendering."""
    values = _rescaled(stored, scan)
    is_padding = _padding(stored, scan)
    is_inverted = scan.PhotometricInterpretation == "MONOCHROME1"
    rendering = _rendered(values, is_padding, scan)
    if is_inverted:
        rendering = 255 - rendering
    rendering = np.where(is_padding, 0, rendering)
    values = np.where(is_padding, np.nan, values).astype(np.float32)
    return Raster(values[..., None], is_inverted=is_inverted, rendering=rendering[..., None])


def _rescaled(stored: np.ndarray, scan: Any) -> np.ndarray:
    """Returns the values in the modality's units, such as Hounsfield's."""
    table = _first_table(scan, "ModalityLUTSequence")
    if table:
        return _looked_up(stored, table, scan)
    slope = float(scan.get("RescaleSlope", 1))
    intercept = float(scan.get("RescaleIntercept", 0))
    return stored.astype(float) * slope + intercept


def _padding(stored: np.ndarray, scan: Any) -> np.ndarray:
    """Returns which pixels lie outside the scan, as the corners of a round CT image do."""
    if "PixelPaddingValue" not in scan:
        return np.zeros(stored.shape, bool)
    ends = [scan.PixelPaddingValue, scan.get("PixelPaddingRangeLimit", scan.PixelPaddingValue)]
    # Some scanners write a negative value as an unsigned one.
    dtype = np.int16 if stored.dtype.kind == "i" else np.uint16
    low, high = sorted(np.array(ends).astype(dtype))
    return (low <= stored) & (stored <= high)


def _rendered(values: np.ndarray, is_padding: np.ndarray, scan: Any) -> np.ndarray:
    """Returns 8 bits, by the file's look-up table or window, or else from darkest to brightest."""
    table = _first_table(scan, "VOILUTSequence")
    if table:
        _, _, bits = table.LUTDescriptor
        return _as_levels(_looked_up(values.round(), table, scan), 0, 2**bits - 1)
    if "WindowCenter" in scan and scan.get("WindowWidth"):
        return _windowed(values, scan)
    content = values if is_padding.all() else values[~is_padding]
    return _as_levels(values, float(content.min()), float(content.max()))


def _windowed(values: np.ndarray, scan: Any) -> np.ndarray:
    from pydicom.pixels import apply_windowing

    widths = np.atleast_1d(np.array(scan.WindowWidth, float))
    if widths[0] < 1 and scan.get("VOILUTFunction", "LINEAR") == "LINEAR":
        scan.VOILUTFunction = "LINEAR_EXACT"  # LINEAR is for whole numbers
    # Under a negative slope, pydicom gives black the higher of these two numbers.
    black, white = apply_windowing(np.array([-1e9, 1e9]), scan)
    return _as_levels(apply_windowing(values, scan), black, white)


def _first_table(scan: Any, sequence_name: str) -> Any:
    """Returns the sequence's first look-up table that is not empty, or None."""
    for table in scan.get(sequence_name, []):
        if table.get("LUTDescriptor") and table.get("LUTData"):
            return table
    return None


def _looked_up(values: np.ndarray, table: Any, scan: Any) -> np.ndarray:
    """Applies a look-up table. pydicom's own function wraps around after 256 entries of 8 bits."""
    count, first_value, _ = table.LUTDescriptor
    count = count or LONGEST_TABLE
    entries = table.LUTData
    if isinstance(entries, bytes):
        is_packed = len(entries) < 2 * count  # two entries of 8 bits in each word
        word = "<u2" if scan.file_meta.TransferSyntaxUID.is_little_endian else ">u2"
        entries = np.frombuffer(entries, np.uint8 if is_packed else word)
    return np.take(entries[:count], values.astype(np.int64) - first_value, mode="clip")


def _as_levels(values: np.ndarray, black: float, white: float) -> np.ndarray:
    span = (white - black) or 1
    levels = (values.astype(float) - black) * (255 / span)
    return levels.round().clip(0, 255).astype(np.uint8)
