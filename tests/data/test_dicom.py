"""DICOM files look as pydicom's own functions render them."""

from pathlib import Path

import numpy as np
import pytest

from cmtmae_mm.data.decode import DamagedImage, measure, read_image
from cmtmae_mm.data.sources.folders import find_images
from cmtmae_mm.weights.spec import ImageLoadOptions

pydicom = pytest.importorskip("pydicom")
pixels = pytest.importorskip("pydicom.pixels")


def sample(name):
    if not (path := pydicom.data.get_testdata_file(name, download=False)):
        pytest.skip("pydicom-data is not installed")
    return Path(path), pydicom.dcmread(path)


def grey(path, **options):
    return np.asarray(read_image(path, ImageLoadOptions(**options)))[..., 0]


@pytest.mark.parametrize(
    "name",
    [
        *("CT_small.dcm", "MR_small.dcm", "MR_small_RLE.dcm", "693_UNCR.dcm", "RG1_UNCR.dcm"),
        *(
            "MR2_UNCR.dcm",
            "vlut_04.dcm",
            "mlut_18.dcm",
            "emri_small.dcm",
            "MR_small_jp2klossless.dcm",
        ),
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
    is_indexed = data.PhotometricInterpretation == "PALETTE COLOR"
    expected = (
        pixels.apply_color_lut(data.pixel_array, data) / 257 if is_indexed else data.pixel_array
    )
    assert np.array_equal(read_image(path), np.round(expected))


def test_a_window_follows_the_standard_and_a_range_wins(tmp_path):
    _, data = sample("CT_small.dcm")
    units = data.pixel_array * float(data.RescaleSlope) + float(data.RescaleIntercept)
    data.WindowCenter, data.WindowWidth, data.PhotometricInterpretation = (
        [40, 0],
        [400, 9],
        "MONOCHROME1",
    )
    data.save_as(path := tmp_path / "a.DCM")
    assert np.abs(255 - grey(path) - 255 * ((units - 39.5) / 399 + 0.5).clip(0, 1)).max() <= 0.501
    assert (
        np.abs(
            255 - grey(path, range=(-1000, 1000)) - 255 * ((units + 1000) / 2000).clip(0, 1)
        ).max()
        <= 0.501
    )
    assert list(find_images(tmp_path)) == ["a.DCM"]
    with pytest.raises(DamagedImage, match="holds no image"):
        read_image(sample("rtplan.dcm")[0])
