"""Files with more than 8 bits or more than three bands, which Pillow misreads or refuses."""

import logging
from collections.abc import Container
from typing import IO, Any, NamedTuple

import numpy as np
import tifffile
from PIL import ExifTags, Image

from cmtmae_mm.data.depths import PEAKS, Range, range_of_one, type_range
from cmtmae_mm.data.dicom import HEAD, is_dicom, read_dicom
from cmtmae_mm.errors import UserError
from cmtmae_mm.image_options import BY_FILE, ImageOptions

# A map's pixel scale, tie points, transformation and keys, and GDAL's metadata.
GEO_TAGS = (33550, 33922, 34264, 34735, 42112)
SMOOTH = 0.6  # a fade's second differences over its first ones, at most; noise has 1.7


def opaque_value(alpha: np.ndarray) -> float:
    """A deep band may be opaque at 255, 4095 or 32767."""
    return int(alpha.max()) if alpha.max() in PEAKS else type_range(alpha.dtype)[1]


def is_data(alpha: np.ndarray, tags: Container[int] = ()) -> bool:
    """Whether a (height, width) band cannot be transparency. `tags` are those of its TIFF.

    Transparency is clear or opaque but at its edges, or else it is a fade that someone drew.
    """
    is_clear, is_opaque = alpha == 0, alpha == opaque_value(alpha)
    is_partial = ~(is_clear | is_opaque)
    if is_partial.sum() <= is_opaque.sum():
        return False
    is_only_at_edges = 2 * _inner(is_partial).sum() <= (~is_clear).sum()
    if is_only_at_edges and is_partial.mean() <= 0.5:  # as in thin strokes
        return False
    is_map = any(tag in tags for tag in GEO_TAGS)
    reaches_an_end = not is_partial.all()
    return is_map or not (reaches_an_end and _is_smooth(alpha))


def _inner(area: np.ndarray) -> np.ndarray:
    """The pixels of an area whose four neighbours lie in it too."""
    return area[1:-1, 1:-1] & area[:-2, 1:-1] & area[2:, 1:-1] & area[1:-1, :-2] & area[1:-1, 2:]


def _is_smooth(band: np.ndarray) -> bool:
    values = np.nan_to_num(band.astype(np.float32))
    slopes, bends = (
        sum(np.abs(np.diff(values, order, axis)).sum() for axis in (0, 1)) for order in (1, 2)
    )
    rounding = 0 if band.dtype.kind == "f" else np.count_nonzero(band)
    return bends <= SMOOTH * slopes + rounding


logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # a damaged file is named once, by us

MAX_PIXELS = 420_000_000  # the largest multi-shot cameras write 400 million
TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
PNG_START, PNG_DEPTH = b"\x89PNG", 24
GDAL_NODATA, HUGE = 42113, 1e30  # the largest floats also stand for no data
GREY_OR_RGB = (0, 1, 2)  # TIFF's photometric interpretations: white is zero, black is zero, RGB
ALPHA_KINDS = (1, 2)  # premultiplied, and plain
MOST_BANDS_LAST = 16
# The TIFF compressions that Pillow's wheels decode. WebP, JPEG 2000, JPEG XL and LERC are not.
PILLOW_COMPRESSIONS = (*range(1, 9), 32771, 32773, 32809, 32946, 34925, 50000)


class WrongBands(UserError):
    """A file has other bands than those chosen."""


def data_tagged_as_alpha(name: object) -> WrongBands:
    return WrongBands(
        f"{name} has 4 bands, and the fourth looks like data, such as near infrared.\n"
        "Choose with --bands R,G,B, or --bands all. If it is transparency, save the image as PNG."
    )


class Samples(NamedTuple):
    values: np.ndarray  # (height, width, bands), as stored
    alpha: int = 0  # the kind of the last band, if it is alpha
    no_data: float = np.nan
    inverted: bool = False
    orientation: int = 1
    profile: bytes | None = None
    shown: np.ndarray | None = None  # in 8 bits, where the file says how; a range wins
    alpha_is_data: bool = False
    mask: np.ndarray | None = None  # (height, width, 1), false where there is no data

    def __str__(self) -> str:
        return f"An array of shape {self.values.shape}"

    @property
    def is_deep(self) -> bool:
        return self.values.itemsize > 1

    def chosen(self, bands: tuple[int, ...] | None, name: object) -> np.ndarray:
        if self.alpha_is_data and not bands:
            raise data_tagged_as_alpha(name)
        count = self.values.shape[2] - (bool(self.alpha) and not bands)
        if not bands and count not in (1, 3):
            raise WrongBands(
                f"{name} has {count} bands. Choose with --bands R,G,B, or --bands all."
            )
        if not bands or (count, bands) == (1, (1, 2, 3)):
            return self.values[..., :count]
        if max(bands) > count:
            raise WrongBands(
                f"Band {max(bands)} is wanted, but {name} has {count}. Give other --bands."
            )
        return self.values[..., [band - 1 for band in bands]]

    def valid(self, values: np.ndarray) -> np.ndarray:
        valid = np.abs(values) < HUGE if values.itemsize > 2 else np.isfinite(values)
        if not self.is_deep:  # its no-data value is an ordinary level too, as in saturated colours
            return valid
        valid &= values != self.no_data
        return valid if self.mask is None else valid & self.mask

    def measured(self, bands: tuple[int, ...] | None, name: object) -> np.ndarray:
        """The values that count towards a range, in one row."""
        values = self.chosen(bands, name)
        counts = self.valid(values)
        if self.alpha and not bands:
            counts &= self.values[..., -1:] > 0
        return values[counts]

    def cover(self) -> np.ndarray:
        """The last band, from 0 to 255."""
        alpha = self.values[..., -1:]
        return _to_8_bits(alpha, 0, opaque_value(alpha))

    def levels(self, reading: ImageOptions, name: object) -> np.ndarray:
        """With 8 bits, and not yet turned. No data is black."""
        if self.shown is not None and not isinstance(reading.range, tuple):
            return Samples(self.shown).levels(reading, name)
        values = self.chosen(reading.bands, name)
        levels = _to_8_bits(values, *self._range(reading, name))
        levels = np.where(self.valid(values), 255 - levels if self.inverted else levels, 0)
        if self.alpha and not reading.bands:
            cover = self.cover() / np.float32(255)
            levels = (levels * (cover if self.alpha == 2 else 1) + 255 * (1 - cover)).round()
        return levels.clip(0, 255).astype(np.uint8)

    def _range(self, reading: ImageOptions, name: object) -> Range:
        if self.is_deep and isinstance(reading.range, tuple):
            return reading.range
        if self.is_deep and reading.range == BY_FILE:
            return range_of_one(self.measured(reading.bands, name))
        return type_range(self.values.dtype)

    def picture(self, reading: ImageOptions, name: object) -> Image.Image:
        """Of the first three bands at most."""
        levels = self.levels(reading, name)[..., :3]
        image = Image.fromarray(levels if levels.shape[2] == 3 else levels[..., 0])
        image.getexif()[ExifTags.Base.Orientation] = self.orientation
        image.info["icc_profile"] = None if reading.bands else self.profile
        return image


def _to_8_bits(values: np.ndarray, low: float, high: float) -> np.ndarray:
    exact: Any = np.float32 if values.itemsize <= 2 else np.float64
    levels = (values.astype(exact) - low) * (255 / (high - low))
    return np.nan_to_num(levels, copy=False).round().clip(0, 255).astype(np.uint8)


def read_samples(file: IO[bytes], by_band: bool, decode: bool = True) -> Samples | None:
    """None for an ordinary file, left to Pillow. Without `decode`, the values have only a shape."""
    start = file.read(HEAD)
    file.seek(0)
    if is_dicom(start):
        values, shown, inverted = read_dicom(file, decode)
        return Samples(values, inverted=inverted, shown=shown)
    if start.startswith(TIFF_STARTS):
        with tifffile.TiffFile(file, name="image") as tiff:
            return _from_tiff(tiff, by_band, decode)
    if start.startswith(PNG_START) and start[PNG_DEPTH:][:1] == b"\x10":
        return _from_deep_png(file, decode)
    return None


def samples_of(image: Image.Image) -> Samples:
    """Of a picture that Pillow has opened and turned."""
    if image.mode[0] not in "IF" and image.mode not in ("L", "LA", "RGB", "RGBA"):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    alpha = 2 * image.mode.endswith("A")
    return Samples(np.atleast_3d(np.asarray(image)), alpha)


def _from_tiff(tiff: Any, by_band: bool, decode: bool) -> Samples | None:
    page, series = tiff.pages.first, _first_series(tiff, by_band)
    last = page.extrasamples[-1] if page.extrasamples else 0
    alpha = int(last) if last in ALPHA_KINDS else 0
    # tifffile saves an array of (height, width, bands) as one page for each row.
    rows_as_pages = series.axes == "QYX" and series.shape[2] <= MOST_BANDS_LAST < series.shape[0]
    paged = page.samplesperpixel == 1 and len(series.shape) > 2
    paged = paged and (by_band or rows_as_pages or "C" in series.axes)
    # Pillow would divide the other bands by one that is tagged as premultiplied alpha.
    needs_stored_values = paged or (by_band and alpha == 1)
    if page.photometric not in GREY_OR_RGB or (
        _is_ordinary(page, alpha) and not needs_stored_values
    ):
        return None
    stored = series if paged else page
    if stored.size > 4 * MAX_PIXELS or page.imagewidth * page.imagelength > MAX_PIXELS:
        raise Image.DecompressionBombError
    if np.issubdtype(stored.dtype, np.complexfloating):
        raise ValueError("its values are complex numbers. Save their amplitude")
    if stored.axes == "QYX" and not rows_as_pages:
        _check_bands_come_first(stored.shape)
    axes = stored.axes
    values = stored.asarray() if decode else _blank(stored.shape, stored.dtype)
    if not rows_as_pages:
        band = next((axis for axis in "SC" if axis in axes), axes[0] if paged else "")
        values = values[tuple(slice(None) if axis in f"YX{band}" else 0 for axis in axes)]
        first = band and axes.index(band) < axes.index("Y")
        values = np.moveaxis(values, 0, -1) if first else np.atleast_3d(values)
    no_data = page.tags.valueof(GDAL_NODATA) or "nan"
    may_be_data = decode and not by_band and bool(alpha) and values.shape[2] == 4
    return Samples(
        values,
        alpha,
        np.nan if "#" in no_data else float(no_data.replace(",", ".")),  # Windows writes 1.#QNAN
        page.photometric == 0,
        int(page.tags.valueof("Orientation", 1)),
        page.iccprofile,
        alpha_is_data=may_be_data and is_data(values[..., 3], page.tags),
        mask=_mask_page(tiff, values.shape[:2]) if decode else None,
    )


def _first_series(tiff: Any, by_band: bool) -> Any:
    """The pages of the first image. Bands that were written one by one are a series each."""
    series = tiff.series[0]
    if not by_band or series.ndim != 2:
        return series
    alike = [each.keyframe for each in tiff.series if each.shape == series.shape]
    bands = [page for page in alike if not _is_mask(page)]
    if len(bands) < 2:
        return series
    return tifffile.TiffPageSeries(bands, (len(bands), *series.shape), series.dtype, "IYX")


def _is_mask(page: Any) -> bool:
    return page.is_mask or page.photometric == tifffile.PHOTOMETRIC.MASK


def _mask_page(tiff: Any, size: tuple[int, ...]) -> np.ndarray | None:
    """GDAL marks the pixels that hold data in a page of its own."""
    for page in (series.keyframe for series in tiff.series[1:]):
        if _is_mask(page) and page.shape == size:
            return page.asarray()[..., None] > 0
    return None


def _is_ordinary(page: Any, alpha: int) -> bool:
    """Whether Pillow reads the page: 8 bits of grey or RGB, with or without alpha."""
    return (
        page.samplesperpixel - bool(alpha) == (3 if page.photometric == 2 else 1)
        and page.bitspersample <= 8
        and page.sampleformat == 1
        and 1 in (page.planarconfig, page.samplesperpixel)
        and page.compression in PILLOW_COMPRESSIONS
    )


def _check_bands_come_first(shape: tuple[int, ...]) -> None:
    """An array that tifffile saved without naming its axes may as well have the bands last."""
    pages, rows, columns = shape
    if pages >= min(rows, columns) and rows != columns:
        raise WrongBands(
            f"A TIFF holds an array of shape {shape}, and does not say which axis has the bands.\n"
            "Save it with planarconfig='separate' if they come first, and 'contig' if last."
        )


def _blank(shape: tuple[int, ...], kind: Any) -> np.ndarray:
    """An array that takes no memory."""
    return np.broadcast_to(np.zeros((), kind), shape)


def _from_deep_png(file: IO[bytes], decode: bool) -> Samples:
    from imagecodecs import png_decode

    with Image.open(file, formats=["PNG"]) as image:
        info, exif, shape = image.info, Image.Exif(), image.size[::-1]
    exif.load(info.get("exif", b""))
    file.seek(0)
    values = np.atleast_3d(png_decode(file.read()) if decode else _blank(shape, np.uint16))
    alpha, orientation = 2 * (values.shape[2] % 2 == 0), exif.get(ExifTags.Base.Orientation, 1)
    return Samples(values, alpha, orientation=orientation, profile=info.get("icc_profile"))
