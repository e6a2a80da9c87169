"""Each ordinary file gives the picture that a viewer shows."""

import os
import struct
import zlib
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms

from cmtmae_mm.data.decode import CropBox, DamagedImage, read_crop, read_image
from cmtmae_mm.data.sources.files import sample_photos
from cmtmae_mm.data.sources.folders import find_images
from tests.support import shared

# How a file with each EXIF orientation stores the upright picture.
STORED = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a),
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


@pytest.fixture(scope="module")
def photo():
    return read_image(sample_photos().path(1)).resize((192, 128))


def difference(a, b):
    a, b = np.asarray(a, np.int16), np.asarray(b, np.int16)
    assert a.shape == b.shape
    return np.abs(a - b).mean()


def whole(width, height):
    return CropBox(0, 0, 1, 1)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "avif"])
@pytest.mark.parametrize("orientation", STORED)
def test_every_orientation_gives_the_upright_picture(photo, tmp_path, suffix, orientation):
    path = tmp_path / f"a.{suffix}"
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    options = {} if suffix == "tif" else {"quality": 95}
    Image.fromarray(STORED[orientation](np.asarray(photo))).save(path, exif=exif, **options)
    assert difference(read_image(path), photo) < 4
    right_half = Mock(return_value=CropBox(0.5, 0, 1, 1))
    crop = read_crop(path, (32, 24), right_half)
    right_half.assert_called_once_with(192, 128)
    assert difference(crop, photo.resize((24, 32), box=(96, 0, 192, 128))) < 4


def test_real_exif_samples_agree():
    pictures = [read_image(shared("awkward/exif") / f"Landscape_{n}.jpg") for n in range(1, 9)]
    assert max(difference(picture, pictures[0]) for picture in pictures) < 8  # each shows its digit


def test_every_awkward_file_gives_the_same_picture_whole_and_cropped():
    files = find_images(shared("awkward"))
    assert len(files) == 55
    for index, name in enumerate(files):
        picture = read_image(files.path(index))
        assert picture.mode == "RGB"
        crop = read_crop(files.path(index), (48, 48), whole)
        assert difference(crop, picture.resize((48, 48))) < 6, name


@pytest.mark.parametrize(
    ("suffix", "dtype"), [("png", "<u2"), ("tif", "<u2"), ("tif", ">u2"), ("pgm", "<u2")]
)
def test_a_16_bit_ramp_keeps_its_gradient(tmp_path, suffix, dtype):
    Image.fromarray((np.arange(256)[None] * 257).astype(dtype)).save(tmp_path / f"a.{suffix}")
    assert np.asarray(read_image(tmp_path / f"a.{suffix}"))[0].T.tolist() == [list(range(256))] * 3


@pytest.mark.parametrize(
    ("mode", "form"),
    [
        ("CMYK", "JPEG"),
        ("CMYK", "TIFF"),
        ("L", "JPEG"),
        ("P", "GIF"),
        ("P", "PNG"),
        ("RGB", "BMP"),
        ("RGB", "AVIF"),
    ],
)
def test_modes_are_decoded_by_content(photo, tmp_path, mode, form):
    saved = photo.convert(mode)
    saved.save(tmp_path / "wrong suffix.png", form)
    assert difference(read_image(tmp_path / "wrong suffix.png"), saved.convert("RGB")) < 5


def test_transparency_shows_white(tmp_path):
    red_clear_and_half_black = np.uint8([[[255, 0, 0, 255], [0, 0, 0, 0], [0, 0, 0, 128]]])
    Image.fromarray(red_clear_and_half_black).save(tmp_path / "a.png")
    shown = np.asarray(read_image(tmp_path / "a.png"))
    assert shown.tolist() == [[[255, 0, 0], [255] * 3, [127] * 3]]
    Image.new("P", (1, 1), (9, 9, 9)).save(tmp_path / "b.png", transparency=0)
    assert read_image(tmp_path / "b.png").getpixel((0, 0)) == (255, 255, 255)


def test_a_colour_profile_is_applied_and_a_broken_one_ignored(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "swap".encode("utf-16-be"))
    for profile, shown in ((swapped, (0, 0, 255)), (b"junk", (255, 0, 0))):
        Image.new("RGB", (1, 1), "red").save(tmp_path / "a.png", icc_profile=profile)
        assert difference(read_image(tmp_path / "a.png").getpixel((0, 0)), shown) < 2
        assert difference(read_crop(tmp_path / "a.png", (1, 1), whole)[0, 0], shown) < 2


def test_a_broken_exif_block_is_ignored(photo, tmp_path):
    photo.save(tmp_path / "a.png", exif=b"Exif\0\0junk junk junk")
    assert difference(read_image(tmp_path / "a.png"), photo) == 0


def test_reduced_scale_decoding_gives_the_same_crop(photo, tmp_path):
    large = photo.resize((3000, 2000))
    large.save(tmp_path / "a.jpg", quality=95)
    crop = read_crop(tmp_path / "a.jpg", (64, 64), lambda *size: CropBox(0.2, 0.1, 0.7, 0.9))
    assert difference(crop, large.resize((64, 64), box=(600, 200, 2100, 1800))) < 2


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "AVIF", "BMP", "TIFF", "GIF"])
@pytest.mark.parametrize("kept", [0, 0.001, 0.5])
def test_cut_files_are_named(photo, tmp_path, form, kept):
    path = tmp_path / "cut.jpg"
    photo.save(path, form)
    os.truncate(path, int(kept * path.stat().st_size))
    with pytest.raises(DamagedImage, match=r"cut\.jpg"):
        read_crop(path, (8, 8), whole)


def test_the_pixel_limit_is_read_from_the_header_and_spares_real_cameras(tmp_path):
    Image.new("L", (1, 1)).save(tmp_path / "tiny.png")
    tiny = (tmp_path / "tiny.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 30_000, 30_000) + tiny[24:29]
    checksum = struct.pack(">I", zlib.crc32(header))
    (tmp_path / "huge.png").write_bytes(tiny[:12] + header + checksum + tiny[33:])
    with pytest.raises(DamagedImage, match="more than 420,000,000 pixels"):
        read_image(tmp_path / "huge.png")
    Image.new("L", (16320, 12240), 77).save(tmp_path / "phone.jpg")  # 200 megapixels
    assert read_crop(tmp_path / "phone.jpg", (8, 8), whole).unique().tolist() == [77]
