"""A large photo is decoded once, and then cropped from its reduced copy."""

import os
import shutil
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image

from cmtmae_mm.data.crops import ImageCrops
from cmtmae_mm.data.decode import read_image
from cmtmae_mm.data.sampler import Draw
from cmtmae_mm.data.sources.files import sample_photos

DRAWS = [Draw(image, visit) for visit in range(3) for image in range(4)]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    for index in range(4):
        read_image(sample_photos().path(index)).resize((400, 300)).save(folder / f"{index}.png")
    return folder


@pytest.fixture
def large(originals, tmp_path):
    """Four photos that are large beside crops of 32 pixels, and that a test may change."""
    return shutil.copytree(originals, tmp_path / "photos")


def cropping(folder, gib=1):
    crops = ImageCrops(str(folder), (32, 32), copies_gib=gib)
    crops.keep_copies_in(folder.with_name("copies"))
    return crops


def test_a_large_photo_is_decoded_once_and_gives_the_originals_crops(large, monkeypatch):
    original = cropping(large)
    original.files.has_simple_crops = True  # which takes no copies
    expected = original[DRAWS]["inputs"]
    first = cropping(large)[DRAWS]["inputs"]
    assert (first.float() - expected).abs().mean() < 5  # a crop's edges move by under a pixel
    monkeypatch.setattr(Image, "open", None)
    assert torch.equal(cropping(large)[DRAWS]["inputs"], first)


@pytest.mark.parametrize(("budget", "kept"), [(0, 0), (80_000, 2)])
def test_the_budget_holds_and_changes_no_crop(large, budget, kept):
    pixels = cropping(large, budget / 2**30)[DRAWS]["inputs"]
    sizes = [file.stat().st_size for file in large.parent.glob("copies/*")]
    assert len(sizes) == kept
    assert sum(sizes) <= budget
    assert torch.equal(pixels, cropping(large)[DRAWS]["inputs"])


def test_a_cut_copy_or_an_edited_photo_is_read_again(large):
    before = cropping(large)[DRAWS[:2]]["inputs"]
    os.truncate(large.parent / "copies/0.safetensors", 500)
    Image.fromarray(255 - np.array(Image.open(large / "1.png"))).save(large / "1.png")
    after = cropping(large)[DRAWS[:2]]["inputs"]
    assert torch.equal(after[0], before[0])
    assert (after[1].int() + before[1] - 255).abs().max() <= 2


def test_an_ordinary_photo_is_opened_once_and_no_copy_is_sought(tmp_path, monkeypatch):
    folder = tmp_path / "photos"
    folder.mkdir()
    noise = np.random.default_rng(0).integers(256, size=(480, 640, 3), dtype=np.uint8)
    Image.fromarray(noise).save(folder / "coco.jpg")
    assert (folder / "coco.jpg").stat().st_size > 125_000
    crops = ImageCrops(str(folder), (224, 224))
    crops.keep_copies_in(tmp_path / "copies")
    monkeypatch.setattr("cmtmae_mm.data.reduced.safe_open", None)
    counted_open = Mock(wraps=open)
    monkeypatch.setattr("cmtmae_mm.data.decode.open", counted_open, raising=False)
    pixels = crops.crop(Draw(0, 0))
    counted_open.assert_called_once_with(folder / "coco.jpg", "rb")
    crops.copies.size = 10_000, 10_000  # beside which the file is too light to be looked into
    assert torch.equal(pixels, crops.crop(Draw(0, 0)))


def test_a_light_file_of_a_large_photo_is_decoded_once_too(large, monkeypatch):
    for path in large.iterdir():
        Image.open(path).save(path.with_suffix(".jpg"), quality=30)
        path.unlink()
    assert all(2600 < path.stat().st_size < 20_000 for path in large.iterdir())
    first = cropping(large)[DRAWS]["inputs"]
    monkeypatch.setattr("cmtmae_mm.data.reduced.read_whole", None)
    monkeypatch.setattr("cmtmae_mm.data.reduced.read_crop", None)
    assert torch.equal(cropping(large)[DRAWS]["inputs"], first)
