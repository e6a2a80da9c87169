"""Each deep or many-banded form gives the picture of its clean equivalent."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tifffile
from imagecodecs import png_encode
from PIL import Image, PngImagePlugin

import cmtmae_mm
from cmtmae_mm import UserError
from cmtmae_mm.data.crops import ImageCrops
from cmtmae_mm.data.decode import DamagedImage, measure, read_image, read_pixels
from cmtmae_mm.data.in_memory import each_image
from cmtmae_mm.data.ranges import reading_for, with_reading
from cmtmae_mm.data.sampler import Draw
from cmtmae_mm.data.sources.gather import gather
from cmtmae_mm.image_options import BY_FILE, ImageOptions
from cmtmae_mm.pretraining.plan import plan
from cmtmae_mm.pretraining.request import PretrainRequest
from cmtmae_mm.weights.encoder_file import read_encoder, write_encoder
from cmtmae_mm.weights.spec import EncoderWeights
from tests.support import ROOT

RGB = np.random.default_rng(0).integers(0, 256, (40, 48, 3), np.uint8)
RGB[0, :2] = [[0] * 3, [255] * 3]
GREY = RGB[..., 0]
TWELVE_BITS = (RGB * (4095 / 255)).round().astype("u2")
HEIGHTS = (GREY / 255 * 89 - 1).astype("f4")
SIX = np.dstack([GREY // 2, RGB[..., ::-1], GREY // 3, GREY // 4])
BANDS = dict(photometric="minisblack", planarconfig="contig")
PLANES = dict(photometric="rgb", planarconfig="separate")
NO_DATA = dict(extratags=[(42113, "s", 0, "-9999")])
WINDOWS_NAN = dict(extratags=[(42113, "s", 0, "1.#QNAN")])
NO_DATA_AT_255 = dict(extratags=[(42113, "s", 0, "255")])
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


def picture(path, **given):
    files = with_reading(gather(path), ImageOptions(), ImageOptions(**given))
    return np.asarray(read_image(files.source(0), files.reading))


def as_rgb(clean):
    return np.asarray(Image.fromarray(clean).convert("RGB"))


@pytest.mark.parametrize("name", FORMS)
def test_a_tiff_gives_its_clean_equivalent(tmp_path, name):
    values, options, bands, clean = FORMS[name]
    tifffile.imwrite(tmp_path / "a.tif", values, **options)
    assert np.array_equal(picture(tmp_path, bands=bands), as_rgb(clean))
    if bands and name != "alpha as a band":
        with pytest.raises(UserError, match=r"a\.tif has [46] bands.*--bands"):
            picture(tmp_path)


@pytest.fixture
def warnings(monkeypatch):
    monkeypatch.setattr("cmtmae_mm.data.ranges.warn", (found := []).append)
    return found


@pytest.mark.parametrize("name", FORMS)
def test_a_tiff_is_measured_from_its_header(tmp_path, monkeypatch, name):
    tifffile.imwrite(tmp_path / "a.tif", FORMS[name][0], **FORMS[name][1])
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
    assert not warnings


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


@pytest.mark.parametrize("name", INFRARED)
@pytest.mark.parametrize(("kind", "tag"), [("u1", 2), ("u1", 1), ("u2", 2)])
def test_data_tagged_as_alpha_is_never_blended(tmp_path, name, kind, tag):
    four = np.dstack([RGB, INFRARED[name]])
    stored = four.astype(kind) * (16 if kind == "u2" else 1)
    tifffile.imwrite(file := tmp_path / "a.tif", stored, photometric="rgb", extrasamples=[tag])
    with pytest.raises(UserError, match=r"a\.tif has 4 bands.*\n.*--bands all"):
        with_reading(gather(file), ImageOptions(), ImageOptions())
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


@pytest.mark.parametrize(
    ("shape", "bands"),
    [
        ((64, 64, 6), tuple(range(1, 7))),
        ((40, 48, 6), (4, 3, 2)),
        ((9, 7, 5), "all"),
        ((40, 48, 4), (1, 2, 3, 4)),
        ((8, 8, 200), (1, 2, 3)),
        ((30, 45, 103), tuple(range(1, 104))),
    ],
)
def test_an_array_has_its_bands_first_or_last(shape, bands):
    last = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    for source in each_image([last, last.transpose(2, 0, 1)], ImageOptions(bands)):
        assert np.array_equal(source.values, last)


@pytest.mark.parametrize(
    ("shape", "bands"),
    [((30, 45, 50), (1, 2, 3)), ((64, 64, 3), (1, 6)), ((5, 64, 64), (6,)), ((6, 64, 64), None)],
)
def test_an_array_without_clear_bands_is_refused_by_its_shape(shape, bands):
    with pytest.raises(UserError, match=re.escape(str(shape))):
        list(each_image(np.zeros(shape, np.uint8), ImageOptions(bands)))


@pytest.mark.parametrize(
    ("fill", "low", "step", "expected"),
    [(0, 7000, 8, (7000, 9040)), (-9999, 300, 1, (300, 555)), (0, 50000, 50, "type")],
)
def test_an_untagged_margin_does_not_count(tmp_path, fill, low, step, expected):
    scene = low + step * GREY.astype("i4")
    scene[-10:] = fill
    tifffile.imwrite(tmp_path / "a.tif", scene.astype("i2" if fill else "u2"))
    assert with_reading(gather(tmp_path), ImageOptions(), ImageOptions()).reading.range == expected


def test_the_range_comes_from_every_band(tmp_path):
    scene = np.random.default_rng(0).integers(0, [256, 256, 4096], (256, 256, 3), np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", scene)
    assert with_reading(gather(tmp_path), ImageOptions(), ImageOptions()).reading.range == (
        0,
        4095,
    )


def test_a_range_without_deep_images_gets_a_warning(tmp_path, warnings):
    Image.fromarray(RGB).save(tmp_path / "a.png")
    assert np.array_equal(picture(tmp_path, range=(0, 99)), RGB)
    assert "--range applies only" in warnings[0]


def test_arrays_of_16_bits_share_one_range_however_dark():
    sources = list(each_image([TWELVE_BITS, GREY.astype("u2")]))
    reading = reading_for(sources, ImageOptions(), ImageOptions())[0]
    bright, dark = (np.asarray(read_image(source, reading)) for source in sources)
    assert np.array_equal(bright, RGB)
    assert np.array_equal(dark, as_rgb((GREY * (255 / 4095)).round().astype("u1")))


def test_pngs_with_twelve_bits_or_much_text(tmp_path):
    (tmp_path / "deep.png").write_bytes(png_encode(TWELVE_BITS))
    (text := PngImagePlugin.PngInfo()).add_text("note", "x" * 2**21, zip=True)
    Image.fromarray(RGB).save(tmp_path / "text.png", pnginfo=text, icc_profile=bytes(2**21))
    for name in ("deep.png", "text.png"):
        assert np.array_equal(picture(tmp_path / name), RGB)


def test_a_heic_photo_is_upright():
    pytest.importorskip("pillow_heif")
    photo = picture(Path(__file__).with_name("files") / "turned.heic")
    assert photo.shape == (64, 96, 3)
    np.testing.assert_allclose(photo[[8, 56], [8, 88]], [[255, 0, 0], [0, 0, 255]], atol=4)


@pytest.fixture
def scans(tmp_path):
    """A bright and a dim 12-bit scan with a hot pixel, an 8-bit file, and their equivalents."""
    for folder in ("deep", "clean"):
        (tmp_path / folder).mkdir()
        Image.fromarray(GREY // 2).save(tmp_path / folder / "c.png")
    for name, levels in (("a", GREY.copy()), ("b", GREY // 4)):
        deep = (levels * (4095 / 255)).round().astype("u2")
        deep[0, 1], levels[0, 1] = 65535, 255
        Image.fromarray(deep).save(tmp_path / f"deep/{name}.png")
        Image.fromarray(levels).save(tmp_path / f"clean/{name}.png")
    return tmp_path / "deep", tmp_path / "clean"


def test_an_encoder_without_a_range_names_the_one_for_a_set(mini_run, scans, cmtmae, tmp_path):
    assert read_encoder(mini_run).spec.reading.range is None
    assert "--range=0:4095" in cmtmae("embed", mini_run, scans[0], "-o", tmp_path / "f.npz")
    cmtmae("embed", mini_run, scans[0], "-o", tmp_path / "f.npz", "--range=0:4095")
    expected = cmtmae_mm.embed(mini_run, scans[1])
    np.testing.assert_allclose(np.load(tmp_path / "f.npz")["features"], expected, atol=1e-5)
    assert "-8:4095" in cmtmae(
        "embed", mini_run, scans[0], "-o", tmp_path / "f.npz", "--range", "-8:4095"
    )


@pytest.mark.parametrize(
    ("values", "clean"),
    [
        (TWELVE_BITS, RGB),
        ((RGB // 3 * (4095 / 255)).round().astype("u2"), RGB // 3),  # dim, and it stays so
        (RGB.astype("u2") // 8 * 257, RGB // 8),
        ((RGB // 2 / 255).astype("f4"), RGB // 2),
        (RGB.astype("u2") * 4 + 29000, RGB),  # a thermal camera's
        (HEIGHTS, GREY),
    ],
)
def test_an_image_by_itself_gets_the_fewest_bits_or_its_spread(tmp_path, values, clean):
    tifffile.imwrite(tmp_path / "a.tif", values, photometric=2 if values.ndim == 3 else 1)
    shown = read_image(tmp_path / "a.tif", ImageOptions(range=BY_FILE))
    assert np.array_equal(shown, as_rgb(clean))


@pytest.mark.parametrize(("recorded", "used"), [((0, 8000), (0, 8000)), ((0, 60000), (0, 4095))])
def test_learning_takes_the_sets_own_range_if_the_starts_does_not_suit(tmp_path, recorded, used):
    for seed in range(4):
        values = np.random.default_rng(seed).integers(0, 4096, (16, 16), np.uint16)
        Image.fromarray(values).save(tmp_path / f"{seed}.png")
    files, known = sorted(tmp_path.iterdir()), ImageOptions(range=recorded)
    assert reading_for(files, known, ImageOptions())[0].range == used
    assert reading_for(files, ImageOptions(), known)[0].range == recorded
    with pytest.raises(UserError, match="--range=100:400 to keep it, or --range=0:4095"):
        reading_for(files, ImageOptions(range=(100, 400)), ImageOptions())

    spec, state = read_encoder(ROOT / "tests/migrations/released/v2/encoder.safetensors")
    start = tmp_path / "start.safetensors"
    write_encoder(start, EncoderWeights(replace(spec, reading=known), state))
    request = PretrainRequest(images=str(tmp_path), init=str(start), batch_size=4)
    assert plan(request, tmp_path).listing.files.reading.range == used


def test_a_version_1_encoder_keeps_its_rule_and_warns(scans, cmtmae, tmp_path):
    released = ROOT / "tests/migrations/released/v1/encoder.safetensors"
    assert "dark" in cmtmae("embed", released, scans[0], "-o", tmp_path / "f.npz")
    dark = (np.asarray(Image.open(scans[0] / "a.png")) / 257).round().astype("u1")
    found = np.load(tmp_path / "f.npz")["features"][:1]
    np.testing.assert_allclose(found, cmtmae_mm.embed(released, dark), atol=1e-5)


def test_an_encoder_and_a_model_record_the_bands_and_the_range(clip, tmp_path):
    for index in range(4):
        (folder := tmp_path / f"scenes/{index % 2}").mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(
            folder / f"{index}.tif", (SIX.astype("i2") * 4 - 100) // (1 + index % 2), **BANDS
        )
    options = dict(teacher=str(clip), epochs=2, batch_size=4, image_size=16, bands=(4, 3, 2))
    encoder = cmtmae_mm.pretrain(tmp_path / "scenes", tmp_path / "run", **options)
    assert read_encoder(encoder).spec.reading == ImageOptions((4, 3, 2), (-100, 920))
    features = cmtmae_mm.embed(encoder, tmp_path / "scenes/0/0.tif")
    np.testing.assert_allclose(features, cmtmae_mm.embed(encoder, RGB, bands=(1, 2, 3)), atol=1e-5)
    cmtmae_mm.finetune(
        "classify", encoder, tmp_path / "scenes", work_dir=tmp_path / "tuned", epochs=1
    )
    assert read_encoder(tmp_path / "tuned").spec.reading == ImageOptions(
        (4, 3, 2), (-100, 920), "whole"
    )
    assert (
        len(
            cmtmae_mm.predict(tmp_path / "tuned", tmp_path / "scenes", tmp_path / "out")
            .read_text()
            .split()
        )
        == 5
    )


def test_a_float_array_follows_the_range_as_its_file_does(mini_run, tmp_path):
    heights = np.random.default_rng(0).uniform(-1, 88, (70, 70)).astype("f4")
    tifffile.imwrite(tmp_path / "map.tif", heights)
    rows = cmtmae_mm.embed(mini_run, [heights, tmp_path / "map.tif"], range=(-1, 88))
    np.testing.assert_allclose(*rows, atol=1e-5)


def test_a_stray_file_with_more_bands_does_not_stop_training(photos, tmp_path):
    folder = shutil.copytree(photos, tmp_path / "photos")
    crops = ImageCrops(str(folder), (16, 16))
    four = np.zeros((4, 20, 20), "u2")
    tifffile.imwrite(crops.files.path(0), four, photometric="minisblack", planarconfig="separate")
    assert "has 4 bands" in crops[[Draw(0, 0)]]["damaged"][0]
