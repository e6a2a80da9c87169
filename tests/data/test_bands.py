"""Each deep or many-banded form gives the picture of its clean equivalent."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from imagecodecs import png_encode
from PIL import Image, PngImagePlugin

from cmtmae_mm import UserError
from cmtmae_mm.data.decode import DamagedImage, measure, read_pixels
from cmtmae_mm.data.in_memory import each_image
from cmtmae_mm.image_options import ImageOptions
from tests.data.examples import (
    BANDS,
    GREY,
    HEIGHTS,
    RGB,
    SIX,
    TWELVE_BITS,
    as_rgb,
    chosen_reading,
    picture,
)

PLANES = dict(photometric="rgb", planarconfig="separate")
NO_DATA = dict(extratags=[(42113, "s", 0, "-9999")])
WINDOWS_NAN = dict(extratags=[(42113, "s", 0, "1.#QNAN")])
NO_DATA_AT_255 = dict(extratags=[(42113, "s", 0, "255")])
# The stored values, tifffile's options, the bands to choose, and the picture that they give.
FORMS = {
    "12 bits": (TWELVE_BITS[..., 0], {}, None, GREY),
    "12-bit RGB": (TWELVE_BITS, dict(compression="lzw"), None, RGB),
    "16-bit RGB": (RGB.astype("u2") * 257, {}, None, RGB),
    "heights": (HEIGHTS, {}, None, GREY),
    "NaN": (np.where(GREY == 7, np.nan, HEIGHTS), {}, None, GREY * (GREY != 7)),
    "no data": (np.where(GREY == 7, -9999, HEIGHTS), NO_DATA, None, GREY * (GREY != 7)),
    "signed": (GREY.astype("i2") * 4 - 1000, {}, None, GREY),
    "signed bytes": ((GREY.astype("i2") - 128).astype("i1"), {}, None, GREY),
    "NaN on Windows": (HEIGHTS, WINDOWS_NAN, None, GREY),
    "saturated": (RGB.transpose(2, 0, 1), PLANES | NO_DATA_AT_255, None, RGB),
    "WebP": (RGB, dict(compression="webp", compressionargs=dict(lossless=True)), None, RGB),
    "LERC": (GREY, dict(compression="lerc"), None, GREY),
    "white is zero": (4095 - TWELVE_BITS[..., 0], dict(photometric="miniswhite"), None, GREY),
    "float RGB": ((RGB / 255).astype("f4"), dict(photometric="rgb"), None, RGB),
    "planar": (RGB.transpose(2, 0, 1), PLANES, None, RGB),
    "turned": (np.rot90(TWELVE_BITS), dict(extratags=[(274, "H", 1, 6)]), None, RGB),
    "six bands": (SIX, BANDS, (4, 3, 2), RGB),
    "six planes": (SIX.transpose(2, 0, 1), BANDS | dict(planarconfig="separate"), (4, 3, 2), RGB),
    "six pages": (SIX.transpose(2, 0, 1), dict(imagej=True), (4, 3, 2), RGB),
    "bands last": (SIX, {}, (4, 3, 2), RGB),
    "infrared": (SIX[..., :4], dict(photometric="rgb", extrasamples=[0]), (4, 3, 2), RGB),
    "alpha as a band": (SIX[..., :4], dict(photometric="rgb", extrasamples=[2]), (4,), GREY),
}
ROWS, COLUMNS = np.indices(GREY.shape)
RADIUS = np.hypot(ROWS - 20, COLUMNS - 24)
INFRARED = {
    "noise": GREY // 4 + 100,
    "saturated in places": np.where(GREY > 230, 255, GREY | 1),
    "a wide margin": np.where(COLUMNS < 12, GREY // 4 + 100, 0).astype("u1"),
    "fields": GREY[:5, :6].clip(1, 254).repeat(8, 0).repeat(8, 1),
}
TRANSPARENCY = {
    "opaque": np.full_like(GREY, 255),
    "a cut-out": np.uint8(255) * (RADIUS < 9),
    "a feathered edge": (255 * np.exp(-((RADIUS / 7) ** 2))).round().astype("u1"),
    "a fade": (COLUMNS * (255 / 47)).round().astype("u1"),
    "thin strokes": np.where(ROWS % 8 < 2, GREY, 0).astype("u1"),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_tiff_gives_its_clean_equivalent(tmp_path, name):
    values, options, bands, clean = FORMS[name]
    tifffile.imwrite(tmp_path / "a.tif", values, **options)
    assert np.array_equal(picture(tmp_path, bands=bands), as_rgb(clean))
    if bands and name != "alpha as a band":
        with pytest.raises(UserError, match=r"a\.tif has [46] bands.*--bands"):
            picture(tmp_path)


@pytest.mark.parametrize("name", FORMS)
def test_a_tiff_is_measured_from_its_header(tmp_path, monkeypatch, name):
    values, options, _, _ = FORMS[name]
    tifffile.imwrite(tmp_path / "a.tif", values, **options)
    monkeypatch.delattr(tifffile.TiffPage, "asarray")
    monkeypatch.delattr(tifffile.TiffPageSeries, "asarray")
    assert measure(tmp_path / "a.tif", decode=False) == (48, 40, name == "turned")


def test_measuring_finds_a_cut_deep_file_only_by_decoding(tmp_path):
    (tmp_path / "a.png").write_bytes(png_encode(TWELVE_BITS)[:-999])
    assert measure(tmp_path / "a.png", decode=False) == (48, 40, False)
    with pytest.raises(DamagedImage):
        measure(tmp_path / "a.png")


def test_pages_written_one_by_one_are_bands(tmp_path):
    for band in RGB.transpose(2, 0, 1):
        tifffile.imwrite(tmp_path / "a.tif", band, append=True)
    assert np.array_equal(picture(tmp_path, bands=(1, 2, 3)), RGB)


def test_complex_values_are_refused(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", GREY * 1j)
    with pytest.raises(DamagedImage, match="complex"):
        picture(tmp_path)


@pytest.mark.parametrize(("kind", "opaque"), [("u2", 65535), ("u2", 255), ("i2", 32767)])
def test_deep_alpha_stays_alpha_and_hides_values_from_the_range(tmp_path, warnings, kind, opaque):
    shown = GREY[..., None] > 99
    values = np.dstack([np.where(shown, TWELVE_BITS, 30000), shown * opaque]).astype(kind)
    tifffile.imwrite(tmp_path / "a.tif", values, photometric="rgb", extrasamples=[2])
    assert np.array_equal(picture(tmp_path), np.where(shown, RGB, 255))
    assert not warnings()


@pytest.mark.parametrize("name", INFRARED)
@pytest.mark.parametrize(("kind", "tag"), [("u1", 2), ("u1", 1), ("u2", 2)])
def test_data_tagged_as_alpha_is_never_blended(tmp_path, name, kind, tag):
    four = np.dstack([RGB, INFRARED[name]])
    stored = four.astype(kind) * (16 if kind == "u2" else 1)
    file = tmp_path / "a.tif"
    tifffile.imwrite(file, stored, photometric="rgb", extrasamples=[tag])
    with pytest.raises(UserError, match=r"a\.tif has 4 bands.*\n.*--bands all"):
        chosen_reading(file)
    assert np.array_equal(read_pixels(file, ImageOptions((1, 2, 3, 4), (0, 4080))), four)
    assert measure(file) == (48, 40, False)


def test_data_as_alpha_is_refused_in_memory_and_in_a_smooth_map(tmp_path):
    four = np.dstack([RGB, INFRARED["noise"]])
    tifffile.imwrite(tmp_path / "a.tif", four)
    for image in (four, four.transpose(2, 0, 1), Image.open(tmp_path / "a.tif")):
        with pytest.raises(UserError, match="looks like data"):
            list(each_image([image]))
    pixel_scale = [(33550, "d", 3, (10, 10, 0))]
    smooth = np.dstack([RGB, TRANSPARENCY["a fade"]])
    tifffile.imwrite(tmp_path / "a.tif", smooth, extratags=pixel_scale)
    with pytest.raises(UserError, match="looks like data"):
        picture(tmp_path)


@pytest.mark.parametrize(
    ("name", "alpha"),
    [*(("a.tif", alpha) for alpha in TRANSPARENCY.values()), ("a.png", INFRARED["noise"])],
)
def test_true_transparency_lies_over_white(tmp_path, name, alpha):
    Image.fromarray(np.dstack([RGB, alpha])).save(tmp_path / name)
    cover = alpha[..., None] / 255
    assert np.abs(picture(tmp_path) - (RGB * cover + 255 * (1 - cover))).max() <= 1


@pytest.mark.parametrize("kind", ["unassalpha", "assocalpha"], ids=["plain", "premultiplied"])
def test_a_deep_fade_lies_over_white(tmp_path, kind):
    opacity = TRANSPARENCY["a fade"][..., None] / 255
    colours = RGB * opacity if kind == "assocalpha" else RGB
    values = (np.dstack([colours, 255 * opacity]) * 257).round().astype("u2")
    tifffile.imwrite(tmp_path / "a.tif", values, photometric="rgb", extrasamples=[kind])
    assert np.abs(picture(tmp_path) - (RGB * opacity + 255 * (1 - opacity))).max() <= 1


@pytest.mark.parametrize("bands", [None, "all"])
def test_a_mask_page_is_no_band_and_marks_no_data(tmp_path, bands):
    valid = RADIUS > 9
    tifffile.imwrite(tmp_path / "a.tif", np.where(valid, TWELVE_BITS[..., 0], 60000), metadata=None)
    tifffile.imwrite(tmp_path / "a.tif", valid, append=True, photometric="mask", subfiletype=4)
    assert np.array_equal(picture(tmp_path, bands=bands), as_rgb(GREY * valid))


def test_a_tiff_that_hides_its_band_axis_is_refused(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.zeros((40, 48, 20), "u2"))
    with pytest.raises(UserError, match=r"\(40, 48, 20\).*\n.*planarconfig"):
        picture(tmp_path, bands="all")


def test_pngs_with_twelve_bits_or_much_text(tmp_path):
    (tmp_path / "deep.png").write_bytes(png_encode(TWELVE_BITS))
    text = PngImagePlugin.PngInfo()
    text.add_text("note", "x" * 2**21, zip=True)
    Image.fromarray(RGB).save(tmp_path / "text.png", pnginfo=text, icc_profile=bytes(2**21))
    for name in ("deep.png", "text.png"):
        assert np.array_equal(picture(tmp_path / name), RGB)


def test_a_heic_photo_is_upright():
    pytest.importorskip("pillow_heif")
    photo = picture(Path(__file__).with_name("files") / "turned.heic")
    assert photo.shape == (64, 96, 3)
    np.testing.assert_allclose(photo[[8, 56], [8, 88]], [[255, 0, 0], [0, 0, 255]], atol=4)
