"""DICOM files look as pydicom's own functions render them."""

import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

from cmtmae_mm.data.decode import DamagedImage, measure, read_image
from cmtmae_mm.data.ranges import reading_for_training
from cmtmae_mm.data.sources.folders import find_images, without_image_suffix
from cmtmae_mm.data.sources.gather import gather
from cmtmae_mm.data.sources.photos import gather_photos
from cmtmae_mm.image_options import ImageOptions

pydicom = pytest.importorskip("pydicom")
pixels = pytest.importorskip("pydicom.pixels")

LEVELS = np.random.default_rng(0).permutation(256).reshape(16, 16)


def sample(name):
    path = pydicom.data.get_testdata_file(name, download=False)
    if not path:
        pytest.skip("pydicom-data is not installed")
    return Path(path), pydicom.dcmread(path)


def grey(path, **options):
    return np.asarray(read_image(path, ImageOptions(**options)))[..., 0]


@pytest.mark.parametrize(
    "name",
    [
        "CT_small.dcm",
        "MR_small.dcm",
        "MR_small_RLE.dcm",
        "693_UNCR.dcm",
        "RG1_UNCR.dcm",
        "MR2_UNCR.dcm",
        "vlut_04.dcm",
        "mlut_18.dcm",
        "emri_small.dcm",
        "MR_small_jp2klossless.dcm",
    ],
)
def test_grey_files(name):
    path, data = sample(name)
    values = pixels.apply_modality_lut(pixels.pixel_array(data, index=0), data)
    shown = pixels.apply_voi_lut(values, data).astype(float)
    low, high = shown.min(), shown.max()
    if "WindowCenter" in data:
        low, high = pixels.apply_voi_lut(np.array([-1e6, 1e6]), data)
    elif "VOILUTSequence" in data:
        low, high = 0, 65535
    expected = 255 * (shown - low) / (high - low)
    expected = 255 - expected if data.PhotometricInterpretation == "MONOCHROME1" else expected
    assert np.abs(grey(path) - expected).max() <= 0.5 + 1e-6
    assert measure(path, decode=False)[:2] == (data.Columns, data.Rows)


@pytest.mark.parametrize("name", ["SC_rgb.dcm", "SC_ybr_full_uncompressed.dcm", "OBXXXX1A.dcm"])
def test_colour_files(name):
    path, data = sample(name)
    expected = data.pixel_array
    if data.PhotometricInterpretation == "PALETTE COLOR":
        expected = pixels.apply_color_lut(expected, data) / 257
    assert np.array_equal(read_image(path), np.round(expected))


@pytest.mark.parametrize(("recorded", "is_kept"), [((-160, 240), True), ((1000, 9000), False)])
def test_a_starts_range_gives_way_to_the_windows_of_other_scans(recorded, is_kept):
    path, _ = sample("CT_small.dcm")
    reading, _ = reading_for_training([path], ImageOptions(range=recorded), ImageOptions())
    assert reading.range == (recorded if is_kept else None)


def test_a_window_may_be_narrower_than_one(tmp_path):
    _, data = sample("CT_small.dcm")
    data.RescaleSlope, data.RescaleIntercept = "0.0005", "0"
    data.WindowCenter, data.WindowWidth = "0.4", "0.6"
    data.save_as(tmp_path / "a.dcm")
    expected = 255 * ((data.pixel_array * 0.0005 - 0.1) / 0.6).clip(0, 1)
    assert np.abs(grey(tmp_path / "a.dcm") - expected).max() <= 0.51


def test_a_window_follows_the_standard_and_a_range_wins(tmp_path):
    _, data = sample("CT_small.dcm")
    units = data.pixel_array * float(data.RescaleSlope) + float(data.RescaleIntercept)
    data.WindowCenter, data.WindowWidth = [40, 0], [400, 9]
    data.PhotometricInterpretation = "MONOCHROME1"
    path = tmp_path / "a.DCM"
    data.save_as(path)
    by_window = 255 * ((units - 39.5) / 399 + 0.5).clip(0, 1)
    assert np.abs(255 - grey(path) - by_window).max() <= 0.501
    by_range = 255 * ((units + 1000) / 2000).clip(0, 1)
    assert np.abs(255 - grey(path, range=(-1000, 1000)) - by_range).max() <= 0.501
    assert list(find_images(tmp_path)) == ["a.DCM"]
    with pytest.raises(DamagedImage, match="holds no image"):
        read_image(sample("rtplan.dcm")[0])


def scan(path, stored, kind="MONOCHROME2", signed=True, **tags):
    """Writes a scan. A tag's value may be a pair of its representation and its value."""
    data = pydicom.Dataset()
    data.SOPClassUID = pydicom.uid.MRImageStorage
    data.set_pixel_data(stored.astype("i2" if signed else "u2"), kind, 16)
    for name, value in tags.items():
        if isinstance(value, tuple):
            data.add_new(name, *value)
        else:
            setattr(data, name, value)
    data.save_as(path, enforce_file_format=True)
    return path


def test_a_scan_is_found_under_any_name(tmp_path):
    folder = tmp_path / "study"
    folder.mkdir()
    names = ["1.2.840.55", "IM0001", "a.IMA"]
    for name in names:
        scan(folder / name, LEVELS)
    (folder / "README").write_text("Three slices. " * 30)
    for other in ("rtplan.dcm", "DICOMDIR", "test-SR.dcm"):
        shutil.copy(sample(other)[0], folder / other.removesuffix(".dcm"))
    (tmp_path / "list.txt").write_text("\n".join(f"study/{name}" for name in names))
    with tarfile.open(tmp_path / "study.tar", "w") as shard:
        shard.add(folder, "study")
    assert list(find_images(folder)) == names
    for images in (tmp_path / "list.txt", tmp_path / "study.tar", [folder / n for n in names]):
        files = gather_photos(images)
        assert [Path(name).name for name in files] == names
        assert all(np.array_equal(grey(source), LEVELS) for source in files.sources())
    assert [*map(without_image_suffix, [*names, "b.DCM"])] == [*names, "b"]


def test_without_pydicom_a_nameless_scan_is_counted(tmp_path, monkeypatch, warnings):
    scan(tmp_path / "IM0001", LEVELS)
    (tmp_path / "a.png").touch()
    monkeypatch.setattr("cmtmae_mm.data.sources.folders.find_spec", lambda module: None)
    assert list(gather(tmp_path)) == ["a.png"]
    assert "1 DICOM files. To read them: pip install pydicom" in warnings()


@pytest.mark.parametrize(
    ("fill", "tags"),
    [
        (-2000, dict(PixelPaddingValue=("SS", -2000))),
        (-2000, dict(PixelPaddingValue=("US", 2**16 - 2000))),
        (-1500, dict(PixelPaddingValue=("SS", -1000), PixelPaddingRangeLimit=("SS", -2000))),
        (4095, dict(PixelPaddingValue=("SS", 4095), WindowCenter=128, WindowWidth=256)),
    ],
)
def test_padding_is_black_and_leaves_the_contrast(tmp_path, fill, tags):
    path = scan(tmp_path / "a.dcm", np.pad(LEVELS, 2, constant_values=fill), **tags)
    assert np.array_equal(grey(path), np.pad(LEVELS, 2))
    assert np.array_equal(grey(path, range=(0, 255)), np.pad(LEVELS, 2))


@pytest.mark.parametrize("function", ["LINEAR", "LINEAR_EXACT", "SIGMOID"])
def test_a_negative_slope_is_no_negative(tmp_path, function):
    window = dict(WindowCenter=100, WindowWidth=151, VOILUTFunction=function)
    path = scan(tmp_path / "a.dcm", 50 - LEVELS, RescaleSlope=-1, RescaleIntercept=50, **window)
    expected = {  # DICOM PS3.3, C.11.2.1.2 and C.11.2.1.3
        "LINEAR": ((LEVELS - 99.5) / 150 + 0.5).clip(0, 1),
        "LINEAR_EXACT": ((LEVELS - 100) / 151 + 0.5).clip(0, 1),
        "SIGMOID": 1 / (1 + np.exp(-4 * (LEVELS - 100) / 151)),
    }
    assert np.abs(grey(path) - 255 * expected[function]).max() <= 0.501


@pytest.mark.parametrize(
    "tags",
    [
        dict(RescaleSlope="", RescaleIntercept=""),
        dict(RescaleSlope="", RescaleIntercept=-100, WindowCenter=28, WindowWidth=256),
        dict(VOILUTFunction="", WindowCenter=128, WindowWidth=256),
        dict(WindowCenter=["", ""], WindowWidth=["", ""], PixelPaddingValue=("SS", None)),
        dict(NumberOfFrames="", VOILUTSequence=[pydicom.Dataset()], ModalityLUTSequence=[]),
    ],
)
def test_an_empty_tag_counts_as_absent(tmp_path, tags):
    assert np.array_equal(grey(scan(tmp_path / "a.dcm", LEVELS, **tags)), LEVELS)


@pytest.mark.parametrize("form", ["numbers", "words", "bytes"])
@pytest.mark.parametrize("sequence", ["VOILUTSequence", "ModalityLUTSequence"])
def test_a_long_table_of_8_bits_does_not_wrap_around(tmp_path, form, sequence):
    entries = np.arange(1024) // 4
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [1024, 100, 8])
    if form == "numbers":
        table.add_new("LUTData", "US", entries.tolist())
    else:
        table.add_new("LUTData", "OW", entries.astype("<u2" if form == "words" else "u1").tobytes())
    stored = np.select([LEVELS == 0, LEVELS == 255], [7, 4000], 100 + 4 * LEVELS)
    path = scan(tmp_path / "a.dcm", stored, signed=False, **{sequence: [table]})
    assert np.array_equal(grey(path), LEVELS)


def test_a_long_palette_of_8_bits_does_not_wrap_around(tmp_path):
    palette = np.random.default_rng(0).integers(0, 256, (3, 1024), np.uint8)
    tags = {}
    for colour, entries in zip(("Red", "Green", "Blue"), palette, strict=True):
        tags[f"{colour}PaletteColorLookupTableDescriptor"] = "US", [1024, 0, 8]
        tags[f"{colour}PaletteColorLookupTableData"] = "OW", entries.tobytes()
    path = scan(tmp_path / "a.dcm", 4 * LEVELS, "PALETTE COLOR", signed=False, **tags)
    assert np.array_equal(read_image(path), palette.T[4 * LEVELS])
