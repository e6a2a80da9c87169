"""A run's own list of images."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cmtmae_mm import UserError
from cmtmae_mm.data.sources.listing import Listing, list_images, listing_for_run
from cmtmae_mm.image_options import ImageOptions
from cmtmae_mm.labels.mask_pairs import find_pairs
from tests.data.examples import write_shard
from tests.support import ROOT


def test_a_released_listing_is_saved_again_as_it_was(tmp_path):
    released = ROOT / "tests/migrations/released/v3/half_run/images.npz"
    Listing.load(released).save(tmp_path / "images.npz")
    np.testing.assert_equal(dict(np.load(tmp_path / "images.npz")), dict(np.load(released)))


@pytest.mark.parametrize("change", [None, "content", "name"])
def test_a_shard_rewritten_at_its_size_is_refused_and_a_copy_is_not(tmp_path, change):
    content = {"a.jpg": bytes(9000), "b.jpg": b"b", "c.jpg": bytes(2**20)}
    shard = write_shard(tmp_path / "0.tar", content)
    saved = tmp_path / "images.npz"
    list_images(shard, None, ImageOptions()).save(saved)
    size = shard.stat().st_size
    if change == "name":  # between the pieces that the checksum reads
        content = {name.replace("b", "d"): data for name, data in content.items()}
    elif change:
        content["c.jpg"] = b"c" * 2**20
    os.utime(write_shard(shard, content), (1, 1))
    assert shard.stat().st_size == size
    if change:
        with pytest.raises(UserError, match=r"0\.tar changed"):
            listing_for_run(shard, None, ImageOptions(), str(saved))
    else:
        assert len(listing_for_run(shard, None, ImageOptions(), str(saved)).files) == 3


def test_pretraining_leaves_out_a_folder_of_masks_unless_it_began_with_them(photos, tmp_path):
    for name in ("images", "masks"):
        shutil.copytree(photos / "cat", tmp_path / "set" / name)
    plain = ImageOptions()
    files = list_images(tmp_path / "set", None, plain).files
    assert {Path(name).parent.name for name in files} == {"images"}

    begun = list_images(tmp_path / "set", None, plain, keeps_mask_folders=True)
    begun.save(tmp_path / "images.npz")
    moved = (tmp_path / "set").rename(tmp_path / "moved")
    assert len(listing_for_run(moved, None, plain, str(tmp_path / "images.npz")).files) == 16


@pytest.mark.parametrize(
    ("photo", "mask"),
    [
        ("images/set/images/a.jpg", "images/set/masks/a.png"),
        ("images/images/a.jpg", "masks/images/a.png"),
    ],
)
def test_a_folder_of_masks_is_found_at_any_depth(photos, tmp_path, photo, mask):
    for name in (photo, mask, "face_masks/b.jpg"):
        (tmp_path / name).parent.mkdir(parents=True)
        shutil.copy(photos / "cat/0.jpg", tmp_path / name)
    kept = list_images(tmp_path, None, ImageOptions()).files
    assert sorted(kept) == ["face_masks/b.jpg", photo]
    pairs = find_pairs(tmp_path, lambda path: path.name == "b.jpg")
    assert pairs == [(tmp_path / photo, [tmp_path / mask])]


def test_masks_beside_photos_are_left_out_and_other_twins_are_not(photos, tmp_path):
    photo = Image.open(photos / "cat/0.jpg")
    photo.save(tmp_path / "a.jpg")
    mask = photo.convert("L").point(lambda level: 255 if level > 150 else 0)
    for twin, kept in ((mask, ["a.jpg"]), (photo, ["a.jpg", "a.png"])):
        twin.save(tmp_path / "a.png")
        assert list(list_images(tmp_path, None, ImageOptions()).files) == kept
