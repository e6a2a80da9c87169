"""Folders, lists and shards are one source, from which images can be excluded."""

import os
import shutil
import tarfile

import pytest

from cmtmae_mm import UserError
from cmtmae_mm.data.sources.folders import find_images
from cmtmae_mm.data.sources.gather import gather
from cmtmae_mm.errors import Interrupted
from tests.data.examples import touch
from tests.support import assert_same_bits, final_state, run_config, stop_at, train


@pytest.fixture
def shards(photos, tmp_path):
    """Two shards of the photos, in another order and with WebDataset's labels."""
    folder = tmp_path / "shards"
    folder.mkdir()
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


def test_a_bad_source_is_named(shards, tmp_path):
    os.truncate(shards / "1.tar", 3000)
    (tmp_path / "list.txt").write_text("shards/0.tar\ngone.jpg\n")
    (tmp_path / "a.tar.gz").touch()
    causes = {"shards": r"1\.tar is cut", "list.txt": r"Line 2 .*gone\.jpg", "a.tar.gz": "Unpack"}
    for name, cause in causes.items():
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
    touch(tmp_path / "set", "a.jpg", "raw/a.jpg", "raw/x/a.jpg")
    monkeypatch.chdir(tmp_path)
    assert list(gather("set", [pattern.format(tmp_path / "set")])) == left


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
        link = tarfile.TarInfo("a.jpg")
        link.type = tarfile.SYMTYPE
        archive.addfile(link)
    monkeypatch.setattr("cmtmae_mm.data.sources.folders.find_spec", lambda name: None)
    sources = [tmp_path / name for name in ("shards", "empty", "links.tar", "a.heic")]
    assert list(gather(sources)) == ["shards/cover.jpg"]
    causes = "tar files", "no images", "links", "heif"
    for cause, warning in zip(causes, warnings().splitlines(), strict=True):
        assert cause in warning
