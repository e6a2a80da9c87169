"""The random crops of pre-training."""

import math
import shutil
from random import Random

import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import ks_2samp
from torchvision.transforms import RandomResizedCrop

from cmtmae_mm.data.crops import ImageCrops, random_box
from cmtmae_mm.data.sampler import Draw
from cmtmae_mm.data.sources.listing import SIMPLE_LISTING


@given(st.integers(1, 5000), st.integers(1, 5000), st.floats(0.25, 4), st.integers())
def test_boxes_lie_inside_the_picture(width, height, aspect, seed):
    left, top, right, bottom = random_box(width, height, aspect, (0.2, 1), Random(seed))
    assert 0 <= left < right <= 1 + 1e-9
    assert 0 <= top < bottom <= 1 + 1e-9


def test_boxes_are_distributed_as_torchvisions():
    random = Random(0)
    image = torch.empty(3, 375, 500)
    ours = np.array([random_box(500, 375, 1, (0.2, 1), random) for _ in range(2000)])
    params = [RandomResizedCrop.get_params(image, (0.2, 1), (3 / 4, 4 / 3)) for _ in range(2000)]
    theirs = np.array([(x / 500, y / 375, (x + w) / 500, (y + h) / 375) for y, x, h, w in params])
    assert ks_2samp(ours, theirs).pvalue.min() > 0.001


@given(st.integers(1, 3000), st.integers(1, 3000), st.floats(0.5, 2))
def test_crops_reach_every_part_of_any_shape(width, height, aspect):
    random = Random(0)
    covered = np.zeros((20, 20), bool)
    for _ in range(400):
        box = random_box(width, height, aspect, (0.2, 1), random)
        rows = slice(int(20 * box.top), math.ceil(20 * box.bottom))
        columns = slice(int(20 * box.left), math.ceil(20 * box.right))
        covered[rows, columns] = True
    assert covered.all()


def test_crops_vary_by_visit_and_seed_unless_they_are_fixed(photos):
    def crop(visit, **options):
        return ImageCrops(photos, (16, 24), **options)[[Draw(3, visit)]]["inputs"]

    assert (crop(0).shape, crop(0).dtype) == ((1, 3, 16, 24), torch.uint8)
    assert torch.equal(crop(0), crop(0))
    assert not torch.equal(crop(0), crop(2))
    assert not torch.equal(crop(0), crop(0, seed=1))
    assert torch.equal(crop(0, crops_per_image=2), crop(2, crops_per_image=2, seed=1))
    assert not torch.equal(crop(0, crops_per_image=2), crop(1, crops_per_image=2))


def test_the_whole_area_without_flips_is_the_picture(tmp_path):
    pixels = torch.randint(256, (16, 16, 3), dtype=torch.uint8)
    Image.fromarray(pixels.numpy()).save(tmp_path / "noise.png")
    draws = [Draw(0, visit) for visit in range(40)]

    def share_unchanged(**options):
        crops = ImageCrops(tmp_path, (16, 16), **options)[draws]["inputs"]
        return (crops == pixels.permute(2, 0, 1)).flatten(1).all(1).float().mean()

    assert share_unchanged(area=(1, 1), flip=False) == 1
    assert 0.25 < share_unchanged(area=(1, 1)) < 0.75
    assert share_unchanged(area=(0.2, 0.5), flip=False) == 0


def test_a_released_run_keeps_its_crops_of_a_strip(tmp_path):
    Image.linear_gradient("L").resize((20, 500)).save(tmp_path / "strip.png")
    draws = [Draw(0, visit) for visit in range(40)]
    for listing, lowest, highest in ((SIMPLE_LISTING, 127, 128), (None, 15, 240)):
        crops = ImageCrops(tmp_path, (8, 8), listing=listing)[draws]["inputs"]
        levels = crops.float().mean((1, 2, 3))
        assert [levels.min(), levels.max()] == pytest.approx([lowest, highest], abs=15)


def test_a_stray_file_with_more_bands_does_not_stop_training(photos, tmp_path):
    folder = shutil.copytree(photos, tmp_path / "photos")
    crops = ImageCrops(str(folder), (16, 16))
    four = np.zeros((4, 20, 20), "u2")
    tifffile.imwrite(crops.files.path(0), four, photometric="minisblack", planarconfig="separate")
    assert "has 4 bands" in crops[[Draw(0, 0)]]["damaged"][0]
