"""Finding the images in a folder tree."""

import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cmtmae_mm import UserError
from cmtmae_mm.data.sources.files import ImageFiles
from cmtmae_mm.data.sources.folders import find_images
from cmtmae_mm.labels.class_folders import shared_classes
from cmtmae_mm.runtime.locks import WORK_FOLDER_MARK
from tests.data.examples import touch


def test_an_untidy_folder(tmp_path):
    odd = os.fsdecode(b"latin\xe9.png")
    images = ["A.JPG", odd, "x.jpg/inner.Tiff", "été [2020] (1)/猫 1.WebP"]
    others = [".a.jpg", ".git/b.jpg", "__MACOSX/c.jpg", "notes.txt", "d.CR2", "README"]
    root = touch(tmp_path / "root", *images, *others, f"run/{WORK_FOLDER_MARK}", "run/panel.png")
    touch(tmp_path, "outside/e.gif", "sibling/f.gif")
    links = {"loop": root, "up": tmp_path, "twice": root / "x.jpg", "z": tmp_path / "outside"}
    for name, target in (links | {"gone.jpg": "nowhere", "self": "self"}).items():
        (root / name).symlink_to(target)
    os.mkfifo(root / "pipe.jpg")
    files = find_images(root)
    assert list(files) == [*images, "z/e.gif"]
    assert files.passed_over == {
        "hidden": 3,
        ".txt": 1,
        ".cr2": 1,
        ".jpg": 1,
        "without a suffix": 1,
        "broken links": 2,
        "work folders": 1,
    }


@given(st.lists(st.text(st.characters(codec="utf-8"))))
def test_packed_names_come_back_unchanged(names):
    assert list(ImageFiles(Path(), names)) == names


def test_no_folder_and_no_images_are_named(tmp_path):
    with pytest.raises(UserError, match=r"no folder .*absent"):
        find_images(tmp_path / "absent")
    with pytest.raises(UserError, match=r"0 images .*\(1 \.cr2\)"):
        find_images(touch(tmp_path, "a.cr2"))


@pytest.mark.parametrize(
    ("val", "cause"),
    [
        (["a/1.jpg", "c/1.jpg"], "val has the class c"),
        (["a/1.jpg", "b/1.jpg", "2.jpg"], r"2\.jpg is in no class"),
    ],
)
def test_class_folders_must_match(tmp_path, val, cause):
    train = find_images(touch(tmp_path / "train", "a/1.jpg", "b/1.jpg"))
    with pytest.raises(UserError, match=cause):
        shared_classes(train, find_images(touch(tmp_path / "val", *val)))
