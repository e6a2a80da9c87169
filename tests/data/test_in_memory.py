"""The images that a Python program hands over."""

import re

import numpy as np
import pytest
import tifffile

import cmtmae_mm
from cmtmae_mm import UserError
from cmtmae_mm.data.in_memory import each_image
from cmtmae_mm.image_options import ImageOptions
from tests.data.examples import write_shard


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


def test_a_float_array_follows_the_range_as_its_file_does(trained, tmp_path):
    heights = np.random.default_rng(0).uniform(-1, 88, (70, 70)).astype("f4")
    tifffile.imwrite(tmp_path / "map.tif", heights)
    from_array, from_file = cmtmae_mm.embed(
        trained / "stage2", [heights, tmp_path / "map.tif"], range=(-1, 88)
    )
    np.testing.assert_allclose(from_array, from_file, atol=1e-5)


def test_images_can_be_excluded_from_a_shard(trained, photos, tmp_path):
    content = {f"{index}.jpg": (photos / f"cat/{index}.jpg").read_bytes() for index in range(3)}
    shard = write_shard(tmp_path / "0.tar", content)
    every_image = cmtmae_mm.embed(trained / "stage2", shard)
    all_but_first = cmtmae_mm.embed(trained / "stage2", shard, exclude=["0.jpg"])
    np.testing.assert_allclose(all_but_first, every_image[1:], atol=1e-5)
