"""No score includes a photo that the model, its start or its teacher was trained on."""

import hashlib
import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import cmtmae_mm
from cmtmae_mm import UserError
from cmtmae_mm.finetuning.hooks import FinetuneHook
from cmtmae_mm.finetuning.labelled import read_labelled
from cmtmae_mm.finetuning.request import FinetuneRequest
from cmtmae_mm.labels.trained import TrainedPhotos
from tests.finetuning import labelled
from tests.support import assert_same_bits

QUICK = dict(epochs=1, image_size=28)
FIRST = range(20)  # the numbers of the first model's photos


def write_photos(folder, numbers, prefix=""):
    """Each photo's pixels follow from its number, and its class from that number's parity."""
    for place, number in enumerate(numbers):
        pixels = np.random.default_rng(number).integers(0, 256, (8, 8, 3), np.uint8)
        pixels[0, 0, 0] = number
        labelled.save(Image.fromarray(pixels), folder / "ab"[number % 2] / f"{prefix}{place}.png")
    return folder


def numbers_of(samples):
    return [Image.open(sample["img_path"]).getpixel((0, 0))[0] for sample in samples]


def saved(run, split):
    return set(numbers_of(json.loads((run / f"labels/{split}.json").read_text())["data_list"]))


def count_scored(figures):
    return sum(row["images"] for row in figures["per_class"].values())


def strip_record(model, target):
    """Writes the model as earlier releases did, without its training photos."""
    with safe_open(model, "pt") as file:
        header = json.loads(file.metadata()["cmtmae"])
    del header["task"]["trained_on"]
    tensors = {name: tensor.clone() for name, tensor in load_file(model).items()}
    save_file(tensors, target, {"cmtmae": json.dumps(header)})


@pytest.fixture(scope="module")
def first(encoder, tmp_path_factory):
    """A work folder, whose model is also in `alone.safetensors` beside it."""
    root = tmp_path_factory.mktemp("first")
    photos = write_photos(root / "photos", FIRST)
    cmtmae_mm.finetune("classify", encoder, photos, work_dir=root / "run", **QUICK)
    shutil.copy(root / "run/model.safetensors", root / "alone.safetensors")
    return root / "run"


any_photos = st.lists(st.integers(0, 29), max_size=12)  # in any order, and with copies
any_prefix = st.text("xy .5", max_size=3).map("p{}".format)


@settings(max_examples=8)
@given(any_photos.filter(len), any_prefix)
def test_evaluate_scores_only_new_photos(first, tmp_path_factory, numbers, prefix):
    folder = write_photos(tmp_path_factory.mktemp("any"), numbers, prefix)
    new = [number for number in numbers if number not in saved(first, "train")]
    model = first.with_name("alone.safetensors")
    if not new:
        with pytest.raises(UserError, match=f"trained on all {len(numbers)} of these photos"):
            cmtmae_mm.evaluate(model, folder)
        return
    figures = cmtmae_mm.evaluate(model, folder)
    assert (count_scored(figures), figures.get("left_out", 0)) == (
        len(new),
        len(numbers) - len(new),
    )
    assert figures["per_class"]["b"]["images"] == sum(number % 2 for number in new)


@given(any_photos, any_photos, any_prefix, st.integers(0, 9))
def test_no_split_scores_a_trained_photo(first, tmp_path_factory, train, val, prefix, seed):
    root = tmp_path_factory.mktemp("any")
    request = FinetuneRequest(
        task="classify",
        encoder=str(first.with_name("alone.safetensors")),
        train=str(write_photos(root / "a", [*train, 30, 31, 32, 33], prefix)),
        val=str(write_photos(root / "b", val, prefix)) if val else None,
        seed=seed,
    )
    labels = read_labelled(request, root / "labels", TrainedPhotos.of_sources([request.encoder]))
    scored, trained = set(numbers_of(labels.val)), saved(first, "train")
    assert scored
    assert scored.isdisjoint(trained | set(numbers_of(labels.train)))
    assert scored >= set(val) - trained


def test_later_rounds_inherit_the_photos_of_all_earlier_ones(first, cmtmae, tmp_path):
    start = shutil.copy(first / "model.safetensors", tmp_path / "start.safetensors")
    photos = write_photos(tmp_path / "second", range(10, 30))
    command = "finetune", "classify", start, "--train", photos, "--epochs", 1, "--image-size", 28
    shown = cmtmae(*command, "--work-dir", second := tmp_path / "run2")
    assert f"{len(saved(first, 'train') - set(range(10)))} photos cannot be held out" in shown
    assert len(saved(second, "val") - saved(first, "train")) == 4
    Path(start).unlink()
    assert "already finished" in cmtmae(*command, "--work-dir", second)

    new = set(range(30)) - saved(first, "train") - saved(second, "train")
    sets = write_photos(tmp_path / "c", range(40, 44)), write_photos(tmp_path / "d", range(30))
    command = "finetune", "classify", second, "--train", sets[0], "--val", sets[1], "--epochs", 1
    shown = cmtmae(*command, "--work-dir", tmp_path / "run3")
    assert f"Left out {30 - len(new)} of the 30 photos in --val" in shown
    assert saved(tmp_path / "run3", "val") == new


def test_pretraining_from_a_model_keeps_its_photos(first, tmp_path):
    photos = write_photos(tmp_path / "photos", range(30))
    adapted = cmtmae_mm.pretrain(
        photos, tmp_path / "adapted", init=first, recipe="adapt", batch_size=8, **QUICK
    )
    cmtmae_mm.finetune("classify", adapted, photos, work_dir=tmp_path / "run", **QUICK)
    assert saved(tmp_path / "run", "val")
    assert saved(tmp_path / "run", "val").isdisjoint(saved(first, "train"))
    with pytest.raises(UserError, match="trained on all"):
        cmtmae_mm.evaluate(tmp_path / "run", write_photos(tmp_path / "old", saved(first, "train")))


def test_a_student_inherits_its_teachers_photos(first, encoder, tmp_path):
    photos, run = write_photos(tmp_path / "few", range(14, 26)), tmp_path / "run"
    pool = write_photos(tmp_path / "pool", range(26, 28))
    options = dict(unlabelled=pool, teacher=first, work_dir=run, **QUICK)
    cmtmae_mm.finetune("classify", encoder, photos, **options)
    assert len(saved(run / "taught", "val") - saved(first, "train")) == 2
    everything = write_photos(tmp_path / "all", range(30))
    by_labels = saved(run / "labels-only", "train")
    by_all = by_labels | saved(first, "train") | {26, 27}
    for name, trained in (("labels-only", by_labels), ("taught", by_all)):
        assert cmtmae_mm.evaluate(run / name, everything)["left_out"] == len(trained)


def test_a_val_of_the_training_photos_gives_way_to_held_out_ones(tmp_path):
    photos = str(write_photos(tmp_path / "photos", FIRST))
    request = FinetuneRequest(task="classify", encoder="", train=photos, val=photos)
    labels = read_labelled(request, tmp_path / "labels")
    assert len(labels.val) == 4
    assert sorted(numbers_of(labels.train + labels.val)) == list(FIRST)


def test_twins_count_within_their_class_whatever_its_number():
    def twin(source, label):
        digest = hashlib.sha256(f"{source}{label}".encode()).hexdigest()
        return {"img_path": f"{source}_jpg.rf.{digest}.jpg", "digest": digest, "gt_label": label}

    packed = TrainedPhotos.of_samples([twin("x", 0)], ["cat", "dog"]).packed()
    trained, classes = TrainedPhotos.unpacked(packed), ["ant", "cat", "dog"]
    asked = twin("x", 1), twin("x", 2), twin("y", 1)
    assert [trained.holds(sample, classes) for sample in asked] == [True, False, False]


def test_an_older_model_takes_its_photos_from_its_work_folder(first, tmp_path, warnings):
    run, photos = shutil.copytree(first, tmp_path / "run"), first.with_name("photos")
    for target in (run / "model.safetensors", tmp_path / "alone.safetensors"):
        strip_record(first / "model.safetensors", target)
    assert count_scored(cmtmae_mm.evaluate(run, photos)) == 4
    assert count_scored(cmtmae_mm.evaluate(tmp_path / "alone.safetensors", photos)) == 20
    assert "alone.safetensors does not record its training photos" in warnings()


def test_an_older_run_resumes_and_scores_only_new_photos(first, tmp_path, monkeypatch):
    def stop(hook, runner):
        raise UserError("stopped")

    photos, run = write_photos(tmp_path / "photos", range(40)), tmp_path / "run"
    finetune = partial(cmtmae_mm.finetune, "classify", first, photos, work_dir=run, **QUICK)
    with monkeypatch.context() as patch, pytest.raises(UserError, match="stopped"):
        patch.setattr(TrainedPhotos, "of_model", lambda model: TrainedPhotos())
        patch.setattr(FinetuneHook, "before_val_epoch", stop)
        finetune()
    record = json.loads((run / "finetune.json").read_text())
    del record["trained_before"]
    (run / "finetune.json").write_text(json.dumps(record))
    new = saved(run, "val") - saved(first, "train")
    assert count_scored(finetune()) == len(new) < len(saved(run, "val"))
    (photos / "a/0.png").rename(photos / "b/0.png")
    with pytest.raises(UserError, match=r"0\.png is gone or has changed"):
        finetune()


def test_the_last_epoch_is_kept_though_another_scored_higher(encoder, tmp_path, monkeypatch):
    show, states = FinetuneHook.after_val_epoch, []

    def falling(hook, runner, metrics):
        states.append({name: value.clone() for name, value in runner.model.state_dict().items()})
        show(hook, runner, {hook.metric: 100 - runner.epoch})

    monkeypatch.setattr(FinetuneHook, "after_val_epoch", falling)
    photos = write_photos(tmp_path / "photos", range(6))
    cmtmae_mm.finetune("classify", encoder, photos, work_dir=tmp_path / "run", epochs=2)
    assert_same_bits(load_file(tmp_path / "run/model.safetensors"), states[1])
