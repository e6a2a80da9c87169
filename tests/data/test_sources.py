"""Folders, lists and shards; and how an image is fitted."""

import io
import os
import shutil
import tarfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import cmtmae_mm
from cmtmae_mm import UserError
from cmtmae_mm.data.fits import fit_image
from cmtmae_mm.data.sources.folders import find_images
from cmtmae_mm.data.sources.gather import as_line, gather
from cmtmae_mm.data.sources.listing import list_images, own_listing
from cmtmae_mm.data.sources.shards import members
from cmtmae_mm.errors import Interrupted
from cmtmae_mm.image_options import ImageOptions
from cmtmae_mm.labels.mask_pairs import find_pairs
from tests.support import ROOT, assert_same_bits, final_state, run_config, stop_at, train

FORMATS = [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT]
NAMES = st.text("aé /\n", min_size=1, max_size=60).map(lambda text: f"{'d' * 90}/x{text[:30]}.jpg")


@given(st.dictionaries(NAMES, st.binary(max_size=1100), max_size=4), st.sampled_from(FORMATS))
def test_shards_are_listed_as_tarfile_wrote_them(tmp_path_factory, content, form):
    shard = tmp_path_factory.getbasetemp() / "any.tar"
    with tarfile.open(shard, "w", format=form) as archive:
        for name, data in content.items():
            (member := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(member, io.BytesIO(data))
    whole = shard.read_bytes()
    assert {name: whole[start : start + size] for name, start, size in members(shard)} == content


@pytest.fixture
def shards(photos, tmp_path):
    """In another order than the folder's, and with WebDataset's labels."""
    (folder := tmp_path / "shards").mkdir()
    names = list(find_images(photos))[::-1]
    for index in range(2):
        with tarfile.open(folder / f"{index}.tar", "w") as archive:
            for name in names[index::2]:
                archive.add(photos / name, name)
                archive.addfile(tarfile.TarInfo(name.replace(".jpg", ".cls")))
    return folder


def test_a_folder_a_list_and_shards_train_to_the_same_weights(
    clip, photos, shards, trained, tmp_path
):
    lines = [f'"{name}"'.replace("/", "\\") for name in reversed(find_images(photos))]
    listed = shutil.copytree(photos, tmp_path / "listed") / "list.txt"
    listed.write_bytes("\r\n".join(["\ufeff# mine", *lines, "", lines[0]]).encode())
    several = [str(photos / "cat"), str(photos / "astronaut"), str(photos / "cat/0.jpg")]
    for index, source in enumerate((str(listed), str(shards), several)):
        config = run_config(clip, photos, tmp_path / str(index))
        config.data_root = config.train_dataloader.dataset.data_root = source
        with pytest.raises(Interrupted):
            train(config, stop_at(3))
        train(config)
        assert_same_bits(final_state(tmp_path / str(index)), final_state(trained / "stage1"))


@given(st.lists(st.text("aé \n\r\t\\\"'#\u2028", max_size=5), min_size=1, max_size=4, unique=True))
def test_a_list_holds_any_name(tmp_path_factory, stems):
    folder, names = tmp_path_factory.mktemp("named"), [f"{stem}x.png" for stem in stems]
    for name in names:
        (folder / name).touch()
    (folder / "list.txt").write_bytes("\n".join(as_line(str(folder / n)) for n in names).encode())
    assert list(gather(folder / "list.txt")) == names


def test_a_label_after_a_path_is_left_aside(tmp_path):
    names = ["a.png", "b c.png", "d 1.png", "e.png"]
    for name in names:
        (tmp_path / name).touch()
    lines = ["a.png 0", '"b c.png"  1 4', "d 1.png\tno defect", "# e.png 1", "e.png"]
    (listing := tmp_path / "train.txt").write_text("\n".join(lines))
    assert list(gather(listing)) == names
    (tmp_path / "meta").mkdir()
    (tmp_path / "val").mkdir()
    (tmp_path / "val/f.png").touch()
    (tmp_path / "meta/val.txt").write_text("f.png 3")
    assert list(gather(tmp_path / "meta/val.txt")) == ["val/f.png"]
    for line in ("gone.png 0", "a.png copy.png"):
        listing.write_text(line)
        with pytest.raises(UserError, match="Line 1"):
            gather(listing)


def test_pretraining_leaves_out_a_folder_of_masks_unless_it_began_with_them(photos, tmp_path):
    for name in ("images", "masks"):
        shutil.copytree(photos / "cat", tmp_path / "set" / name)
    plain = ImageOptions()
    assert {name[:6] for name in list_images(tmp_path / "set", None, plain).files} == {"images"}
    begun = list_images(tmp_path / "set", None, plain, keeps_mask_folders=True)
    begun.save(tmp_path / "images.npz")
    moved = (tmp_path / "set").rename(tmp_path / "moved")
    assert len(own_listing(moved, None, plain, str(tmp_path / "images.npz")).files) == 16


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
    assert find_pairs(tmp_path, lambda path: path.name == "b.jpg") == [
        (tmp_path / photo, [tmp_path / mask])
    ]


def test_a_bad_source_is_named(shards, tmp_path):
    (shard := shards / "1.tar").write_bytes(shard.read_bytes()[:3000])
    (tmp_path / "list.txt").write_text("shards/0.tar\ngone.jpg\n")
    (tmp_path / "a.tar.gz").touch()
    for name, cause in {
        "shards": r"1\.tar is cut",
        "list.txt": r"Line 2 .*gone\.jpg",
        "a.tar.gz": "Unpack",
    }.items():
        with pytest.raises(UserError, match=cause):
            gather(tmp_path / name)


@pytest.mark.parametrize(
    ("pattern", "left"),
    [("cat", 8), ("cat/", 8), ("*/[0-2].jpg", 10), ("7.*", 14), ("{}/cat/1*", 15), ("ca", 16)],
)
def test_exclude(photos, pattern, left):
    assert len(gather(photos, [pattern.format(photos)])) == left


@pytest.mark.parametrize(
    ("pattern", "left"),
    [
        ("{}/a.jpg", ["raw/a.jpg", "raw/x/a.jpg"]),
        ("set/a.jpg", ["raw/a.jpg", "raw/x/a.jpg"]),
        ("./set/raw/x/", ["a.jpg", "raw/a.jpg"]),
        ("raw/**/a.jpg", ["a.jpg"]),
        ("**/raw/**", ["a.jpg"]),
    ],
)
def test_exclude_by_path(tmp_path, monkeypatch, pattern, left):
    (tmp_path / "set/raw/x").mkdir(parents=True)
    for name in ("a.jpg", "raw/a.jpg", "raw/x/a.jpg"):
        (tmp_path / "set" / name).touch()
    monkeypatch.chdir(tmp_path)
    assert list(gather("set", [pattern.format(tmp_path / "set")])) == left


@pytest.fixture
def warnings(monkeypatch):
    found = []
    for module in ("gather", "shards", "folders"):
        monkeypatch.setattr(f"cmtmae_mm.data.sources.{module}.warn", found.append)
    return found


def write_shard(path, content):
    with tarfile.open(path, "w") as archive:
        for name, data in content.items():
            (member := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


def test_a_shard_must_end_where_its_file_does(tmp_path):
    whole = write_shard(shard := tmp_path / "0.tar", {"a.jpg": b"a", "b.jpg": b"b"}).read_bytes()
    for content in (b"", whole[:1024], whole * 2, whole[:1024] + bytes(2**22)):
        shard.write_bytes(content)
        with pytest.raises(UserError, match=r"0\.tar (is cut short|goes on)"):
            gather(shard)


def test_shards_count_once_and_an_excluded_one_is_not_opened(shards):
    assert len(gather([shards, shards / "0.tar"])) == 16
    (shards / "1.tar").write_bytes(b"damaged")
    assert len(gather(shards, ["1.tar"])) == 8


def test_what_a_source_does_not_give_is_named(shards, tmp_path, warnings, monkeypatch):
    (shards / "cover.jpg").touch()
    assert len(gather(shards, ["cover.jpg"])) == 16
    (tmp_path / "empty").mkdir()
    (tmp_path / "a.heic").touch()
    with tarfile.open(tmp_path / "links.tar", "w") as archive:
        (link := tarfile.TarInfo("a.jpg")).type = tarfile.SYMTYPE
        archive.addfile(link)
    monkeypatch.setattr("cmtmae_mm.data.sources.folders.find_spec", lambda name: None)
    given = [tmp_path / name for name in ("shards", "empty", "links.tar", "a.heic")]
    assert list(gather(given)) == ["shards/cover.jpg"]
    for cause, warning in zip(("tar files", "no images", "links", "heif"), warnings, strict=True):
        assert cause in warning


def test_a_list_in_a_linked_folder_and_an_empty_list(tmp_path):
    (tmp_path / "set/lists").mkdir(parents=True)
    (tmp_path / "set/a.jpg").touch()
    (tmp_path / "lists").symlink_to(tmp_path / "set/lists")
    (listed := tmp_path / "lists/all.txt").write_text("../a.jpg")
    assert list(gather(listed).sources()) == [tmp_path / "set/a.jpg"]
    listed.write_text("# none")
    with pytest.raises(UserError, match=r"all\.txt lists no images"):
        gather(listed)


@pytest.mark.parametrize("change", [None, "content", "name"])
def test_a_shard_rewritten_at_its_size_is_refused_and_a_copy_is_not(tmp_path, change):
    content = {"a.jpg": bytes(9000), "b.jpg": b"b", "c.jpg": bytes(2**20)}
    shard = write_shard(tmp_path / "0.tar", content)
    list_images(shard, None, ImageOptions()).save(saved := tmp_path / "images.npz")
    size = shard.stat().st_size
    if change == "name":  # between the pieces that the checksum reads
        content = {name.replace("b", "d"): data for name, data in content.items()}
    elif change:
        content["c.jpg"] = b"c" * 2**20
    os.utime(write_shard(shard, content), (1, 1))
    assert shard.stat().st_size == size
    if change:
        with pytest.raises(UserError, match=r"0\.tar changed"):
            own_listing(shard, None, ImageOptions(), str(saved))
    else:
        assert len(own_listing(shard, None, ImageOptions(), str(saved)).files) == 3


def test_masks_beside_photos_are_left_out_and_other_twins_are_not(photos, tmp_path):
    photo = Image.open(photos / "cat/0.jpg")
    for twin, left in ((photo.convert("L").point(lambda v: 255 * (v > 150)), 1), (photo, 2)):
        photo.save(tmp_path / "a.jpg")
        twin.save(tmp_path / "a.png")
        assert list(list_images(tmp_path, None, ImageOptions()).files) == ["a.jpg", "a.png"][:left]


@given(st.integers(16, 600), st.integers(16, 600), st.sampled_from([(8, 8), (8, 16)]))
def test_tiles_see_both_ends_of_any_shape(width, height, size):
    pixels = np.zeros((height, width), np.uint8)
    pixels[: height // 8, : width // 8] = pixels[-height // 8 :, -width // 8 :] = 255
    tiles, seen = fit_image(Image.fromarray(pixels), size, ImageOptions(fit="tiles"))
    assert (tiles.shape[1:], seen) == ((3, *size), 1)
    assert min(tiles[0, 0, 0, 0], tiles[-1, 0, -1, -1]) > 128


def test_a_strips_features_are_the_mean_of_its_tiles(mini_run, cmtmae, tmp_path):
    squares = np.random.default_rng(0).integers(0, 256, (5, 64, 64, 3), np.uint8)
    Image.fromarray(np.hstack(squares)).save(strip := tmp_path / "strip.png")
    options = strip, "-o", tmp_path / "f.npz"
    assert "100%" in cmtmae("embed", mini_run, *options, "--fit", "tiles")
    expected = cmtmae_mm.embed(mini_run, squares, fit="whole").mean(0)
    np.testing.assert_allclose(np.load(tmp_path / "f.npz")["features"][0], expected, atol=1e-5)
    np.testing.assert_allclose(cmtmae_mm.embed(mini_run / "stage2", strip)[0], expected, atol=1e-5)
    out = cmtmae("embed", ROOT / "tests/migrations/released/v1/encoder.safetensors", *options)
    assert "leaves out most of 1 of" in out
    assert "15%" in out
    assert "5 rows" in cmtmae(
        "show", mini_run, strip, "-o", tmp_path / "a.png", "--fit", "tiles", "--image-size", 32
    )
