"""Reads the files that Pillow misreads or refuses: DICOM, 16-bit PNG, and the less usual TIFFs."""

import logging
from typing import IO, Any

import numpy as np
import tifffile
from PIL import ExifTags, Image
from tifffile import PHOTOMETRIC, PLANARCONFIG, SAMPLEFORMAT

from cmtmae_mm.data.bands import (
    GDAL_NODATA,
    MOST_BANDS_LAST,
    Alpha,
    Raster,
    WrongBands,
    is_data,
    placeholder,
)
from cmtmae_mm.data.dicom import HEADER_BYTES, is_dicom, read_dicom
from cmtmae_mm.data.pictures import MAX_PIXELS
from cmtmae_mm.image_options import ImageOptions

PNG_START = b"\x89PNG"
PNG_DEPTH_OFFSET = 24
TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
GREY_OR_RGB = (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)
# The TIFF compressions that Pillow's wheels decode. WebP, JPEG 2000, JPEG XL and LERC are not.
PILLOW_COMPRESSIONS = (*range(1, 9), 32771, 32773, 32809, 32946, 34925, 50000)
# In tifffile's axes, Y and X are the rows and columns, S a pixel's samples and C the channels.
UNNAMED_STACK = "QYX"  # a three-dimensional array that was saved without naming its axes

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # a damaged file is named once, by us


def read_raster(file: IO[bytes], reading: ImageOptions, decode: bool = True) -> Raster | None:
    """Returns the file's values, or None for an ordinary file, which is left to Pillow.

    Without `decode`, only the header is read, and the values are a `placeholder`.
    """
    header = file.read(HEADER_BYTES)
    file.seek(0)
    if is_dicom(header):
        return read_dicom(file, decode)
    if header.startswith(TIFF_STARTS):
        with tifffile.TiffFile(file, name="image") as tiff:
            return _read_tiff(tiff, reading, decode)
    if header.startswith(PNG_START) and header.startswith(b"\x10", PNG_DEPTH_OFFSET):
        return _read_16_bit_png(file, decode)
    return None


def _read_16_bit_png(file: IO[bytes], decode: bool) -> Raster:
    from imagecodecs import png_decode

    with Image.open(file, formats=["PNG"]) as image:
        metadata = image.info
        shape = image.height, image.width
    exif = Image.Exif()
    exif.load(metadata.get("exif", b""))
    file.seek(0)
    values = np.atleast_3d(png_decode(file.read()) if decode else placeholder(shape, np.uint16))
    return Raster(
        values,
        alpha=Alpha.PLAIN if values.shape[2] in (2, 4) else Alpha.NONE,
        orientation=exif.get(ExifTags.Base.Orientation, 1),
        colour_profile=metadata.get("icc_profile"),
    )


def _read_tiff(tiff: Any, reading: ImageOptions, decode: bool) -> Raster | None:
    by_band = bool(reading.bands)
    page = tiff.pages.first
    if page.photometric not in GREY_OR_RGB:
        return None
    alpha = _alpha_of(page)
    series = _pages_as_bands(tiff) if by_band else tiff.series[0]
    is_stack = page.samplesperpixel == 1 and len(series.shape) > 2
    # Unless bands are asked for or named, a stack's pages are separate images, such as frames.
    spans_pages = is_stack and (by_band or _has_a_page_per_row(series) or "C" in series.axes)
    # Pillow would divide the other bands by one that is tagged as premultiplied alpha.
    needs_stored_values = by_band and alpha == Alpha.PREMULTIPLIED
    if _pillow_reads(page, alpha) and not spans_pages and not needs_stored_values:
        return None

    stored = series if spans_pages else page
    _check_readable(stored, page)
    values = stored.asarray() if decode else placeholder(stored.shape, stored.dtype)
    if not _has_a_page_per_row(series):
        values = _with_bands_last(values, stored.axes, spans_pages)
    may_be_data = decode and not by_band and alpha != Alpha.NONE and values.shape[2] == 4
    return Raster(
        values,
        alpha=alpha,
        alpha_is_data=may_be_data and is_data(values[..., 3], page.tags),
        no_data=_no_data_value(page),
        has_data=_data_mask(tiff, values.shape[:2]) if decode else None,
        is_inverted=page.photometric == PHOTOMETRIC.MINISWHITE,
        orientation=int(page.tags.valueof("Orientation", 1)),
        colour_profile=page.iccprofile,
    )


def _alpha_of(page: Any) -> Alpha:
    if page.extrasamples and page.extrasamples[-1] in (Alpha.PREMULTIPLIED, Alpha.PLAIN):
        return Alpha(page.extrasamples[-1])
    return Alpha.NONE


def _pages_as_bands(tiff: Any) -> Any:
    """Returns the first image's pages, which are a series each if they were written one by one."""
    first = tiff.series[0]
    if first.ndim != 2:
        return first
    pages = [series.keyframe for series in tiff.series if series.shape == first.shape]
    bands = [page for page in pages if not _is_mask(page)]
    if len(bands) < 2:
        return first
    return tifffile.TiffPageSeries(bands, (len(bands), *first.shape), first.dtype, "IYX")


def _has_a_page_per_row(series: Any) -> bool:
    """Whether this is an array of (height, width, bands), which tifffile saves a row to a page."""
    return series.axes == UNNAMED_STACK and series.shape[2] <= MOST_BANDS_LAST < series.shape[0]


def _pillow_reads(page: Any, alpha: Alpha) -> bool:
    """Whether the page is 8 bits of grey or RGB, with or without alpha, in a usual encoding."""
    colours = page.samplesperpixel - 1 if alpha else page.samplesperpixel
    return (
        colours == (3 if page.photometric == PHOTOMETRIC.RGB else 1)
        and page.bitspersample <= 8
        and page.sampleformat == SAMPLEFORMAT.UINT
        and (page.planarconfig == PLANARCONFIG.CONTIG or page.samplesperpixel == 1)
        and page.compression in PILLOW_COMPRESSIONS
    )


def _check_readable(stored: Any, page: Any) -> None:
    """Refuses a page or a series that is too large, complex, or unclear about its bands."""
    if stored.size > 4 * MAX_PIXELS or page.imagewidth * page.imagelength > MAX_PIXELS:
        raise Image.DecompressionBombError
    if np.issubdtype(stored.dtype, np.complexfloating):
        raise ValueError("its values are complex numbers. Save their amplitude")
    if stored.axes == UNNAMED_STACK and not _has_a_page_per_row(stored):
        pages, rows, columns = stored.shape
        may_have_bands_last = pages >= min(rows, columns) and rows != columns
        if may_have_bands_last:
            raise WrongBands(
                f"A TIFF holds an array of shape {stored.shape}, and does not say which axis has "
                "the bands.\n"
                "Save it with planarconfig='separate' if they come first, and 'contig' if last."
            )


def _with_bands_last(values: np.ndarray, axes: str, spans_pages: bool) -> np.ndarray:
    """Returns (height, width, bands), at the start of any further axis, such as time."""
    if "S" in axes:
        band_axis = "S"
    elif "C" in axes:
        band_axis = "C"
    elif spans_pages:
        band_axis = axes[0]
    else:
        band_axis = None
    kept_axes = ("Y", "X", band_axis)
    values = values[tuple(slice(None) if axis in kept_axes else 0 for axis in axes)]
    if band_axis and axes.index(band_axis) < axes.index("Y"):
        return np.moveaxis(values, 0, -1)
    return np.atleast_3d(values)


def _no_data_value(page: Any) -> float:
    text = page.tags.valueof(GDAL_NODATA)
    if not text or "#" in text:  # Windows writes NaN as 1.#QNAN
        return np.nan
    return float(text.replace(",", "."))


def _data_mask(tiff: Any, size: tuple[int, ...]) -> np.ndarray | None:
    """Returns which pixels hold data, if GDAL has marked them in a page of its own."""
    for series in tiff.series[1:]:
        page = series.keyframe
        if _is_mask(page) and page.shape == size:
            return page.asarray()[..., None] > 0
    return None


def _is_mask(page: Any) -> bool:
    return page.is_mask or page.photometric == PHOTOMETRIC.MASK
