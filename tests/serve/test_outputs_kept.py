"""`predict` and `finetune` lose nothing, and say what went wrong."""

import json
import resource
import shutil
import signal

import numpy as np
import pytest
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import cmtmae_mm
from cmtmae_mm import UserError
from cmtmae_mm.data.sources.folders import find_images
from cmtmae_mm.finetuning.hooks import FinetuneHook
from cmtmae_mm.runtime.files import atomic_write
from tests.finetuning import labelled
from tests.finetuning.tuning import TRAIN, VAL, read_csv


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_predict_spares_the_users_masks_in_a_work_folder(tuned, encoder, refused, tmp_path):
    tuned("segment")
    project = labelled.as_masks(tmp_path, VAL)
    cmtmae_mm.finetune("segment", encoder, project, work_dir=project, epochs=1, image_size=28)
    before = contents(project)
    assert "did not write" in refused("predict", project, project / "images", "-o", project)
    assert contents(project) == before


def test_a_second_run_replaces_the_first_but_no_corrected_mask(tuned, cmtmae, refused, tmp_path):
    root = tuned("segment")
    cmtmae("predict", root / "run", root / "val/images", "-o", tmp_path, "--show")
    command = "predict", root / "run", root / "val/images/p01.png", "-o", tmp_path
    cmtmae(*command)
    assert [path.name for path in tmp_path.rglob("[!.]*.*")] == ["p01.png"]
    for name, cause in (("mine.png", "did not write"), ("p01.png", "has changed")):
        Image.new("L", (8, 8)).save(tmp_path / "masks" / name)
        before = contents(tmp_path)
        assert cause in refused(*command)
        assert contents(tmp_path) == before
        (tmp_path / "masks" / name).unlink()


def test_predictions_hide_no_photos_and_are_taken_for_none(tuned, cmtmae, tmp_path, warnings):
    dog = shutil.copytree(tuned("segment") / "val/images", tmp_path / "dog")
    for _ in range(2):
        cmtmae("predict", tuned("segment") / "run", dog, "-o", dog, "--show")
    assert list(find_images(tmp_path)) == [f"dog/{stem}.png" for stem in VAL]
    (dog / ".cmtmae.lock").touch()
    with pytest.raises(UserError):
        find_images(tmp_path)
    assert f"{dog}, with 5 images" in warnings()


def test_a_file_has_one_writer_at_a_time(encoder, photos, refused, tmp_path):
    with atomic_write(output := tmp_path / "both.npz") as partial:
        partial.write_bytes(b"first")
        assert "Another command is writing" in refused("embed", encoder, photos, "-o", output)
    assert contents(tmp_path) == {output: b"first"}


def test_a_size_limit_leaves_no_cut_picture(tuned, refused, cmtmae, tmp_path):
    command = "predict", tuned("classify") / "run", tuned("classify") / "val", "--show", "-o"
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limit[1]))
    try:
        assert "Could not write" in refused(*command, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
        signal.signal(signal.SIGXFSZ, handler)
    assert not list(tmp_path.rglob("*.jpg*"))
    cmtmae(*command, tmp_path)


@pytest.mark.parametrize("task", ["classify", "segment", "detect"])
def test_damaged_photos_are_counted_and_thin_ones_predicted(tuned, cmtmae, tmp_path, task):
    for index, size in enumerate([(2400, 10), (1, 3000)]):
        labelled.save(Image.new("RGB", size, "red"), tmp_path / f"in/{index}.png")
    for index in range(3):
        labelled.write(tmp_path / f"in/cut{index}.jpg", "no photo")
    shown = cmtmae("predict", tuned(task) / "run", tmp_path / "in", "-o", tmp_path, "--show")
    assert "Skipped 3 of the 5 images" in shown
    assert len(list((tmp_path / "shown").iterdir())) == 2
    if task == "segment":
        assert Image.open(tmp_path / "masks/0.png").size == (2400, 10)


def test_excel_is_told_of_names_beyond_ascii(tuned, tmp_path):
    for name, mark in (("cafe", b"path"), ("café", b"\xef\xbb\xbfpath")):
        file = labelled.save(labelled.draw([]), tmp_path / f"{name}.png")
        table = cmtmae_mm.predict(tuned("classify") / "run", file, tmp_path / "out")
        assert table.read_bytes().startswith(mark)
        assert read_csv(table)[0]["path"] == file.name


def test_other_photos_or_weights_under_the_same_names_are_refused(encoder, refused, tmp_path):
    labels, start = tmp_path / "set", shutil.copy(encoder, tmp_path)
    for index, objects in enumerate(list(TRAIN.values())[:6]):
        labelled.save(labelled.draw(objects), labels / "ab"[index % 2] / f"{index // 2}.png")
    cmtmae_mm.finetune("classify", start, labels, work_dir=tmp_path / "run", epochs=1)
    command = "finetune", "classify", start, "--train", labels, "--epochs", 1, "--work-dir"
    with safe_open(encoder, "pt") as file:
        save_file({k: v + 1 for k, v in load_file(encoder).items()}, start, file.metadata())
    assert "the encoder's weights" in refused(*command, tmp_path / "run")
    shutil.copy(encoder, start)
    for old, new in ("ac", "ba", "cb"):
        (labels / old).rename(labels / new)
    assert "digest of the photos" in refused(*command, tmp_path / "run")


def test_one_photo_with_boxes_gives_a_model_and_no_score(tuned, encoder, cmtmae, tmp_path):
    tuned("detect")
    labels = labelled.as_coco(tmp_path, dict.fromkeys(TRAIN, ()) | {"p00": TRAIN["p00"]})
    command = "finetune", "detect", encoder, "--train", labels, "--work-dir", tmp_path / "run"
    assert "There is no score" in cmtmae(*command, "--epochs", 1, "--image-size", 28)
    assert json.loads(cmtmae(*command, "--epochs", 1, "--image-size", 28, "--json"))["ap50"] is None
    cmtmae("predict", tmp_path / "run", tmp_path / "images", "-o", tmp_path / "out")


def test_an_unfinished_run_is_called_so(tuned, encoder, refused, tmp_path, monkeypatch):
    def stop(hook, runner):
        raise UserError("stopped")

    monkeypatch.setattr(FinetuneHook, "before_val_epoch", stop)
    labels = tuned("classify") / "train"
    refused("finetune", "classify", encoder, "--train", labels, "--work-dir", tmp_path / "run")
    assert "is unfinished" in refused(
        "export", tmp_path / "run", "--to", "timm", "-o", tmp_path / "x"
    )


def test_embed_leaves_out_masks_beside_photos(encoder, photos, cmtmae, tmp_path):
    own = shutil.copytree(photos / "cat", tmp_path / "own")
    for file in list(own.iterdir()):
        Image.new("L", (64, 80)).save(file.with_suffix(".png"))
    assert "Left out 8 masks" in cmtmae("embed", encoder, own, "-o", tmp_path / "f.npz")
    assert len(np.load(tmp_path / "f.npz")["paths"]) == len(cmtmae_mm.embed(encoder, own)) == 8


@pytest.mark.parametrize(("name", "cause"), [("a.CR2", "image format"), ("a.xyz", "a format")])
def test_an_unread_format_is_not_called_text(encoder, refused, tmp_path, name, cause):
    (tmp_path / name).write_bytes(b"II*\0\xff\xfe")
    assert cause in refused("embed", encoder, tmp_path / name, "-o", tmp_path / "f.npz")
