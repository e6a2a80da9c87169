"""`finetune --unlabelled`, and timm's backbones."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import cmtmae_mm
from cmtmae_mm import UserError
from cmtmae_mm.engine.config import load_config
from cmtmae_mm.engine.launch import train
from cmtmae_mm.finetuning.hooks import FinetuneHook
from cmtmae_mm.finetuning.labelled import read_labelled
from cmtmae_mm.finetuning.request import FinetuneRequest
from cmtmae_mm.finetuning.run import RunScores
from cmtmae_mm.finetuning.unlabelled import read_unlabelled
from cmtmae_mm.finetuning.verdict import describe_verdict, judge_teaching
from cmtmae_mm.serve.tables import describe_scores
from tests.finetuning import labelled
from tests.finetuning.tuning import SCOPES, TRAIN, VAL, WRITERS, scores
from tests.labels import exports
from tests.support import assert_same_bits

FEW, MANY = dict(list(TRAIN.items())[:4]), labelled.scenes(10, seed=2)
HEADINGS = {"top1": "Top-1"}
FIGURES = {"classify": "top1", "segment": "miou", "detect": "ap50"}


def save_timm(folder, architecture):
    """As on the hub, with seeded weights."""
    torch.manual_seed(0)
    model = timm.create_model(architecture)
    folder.mkdir(parents=True)
    save_file(model.state_dict(), folder / "model.safetensors")
    config = {"architecture": architecture, "pretrained_cfg": model.pretrained_cfg}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def pool(tmp_path):
    """Ten new photos, a copy of each scored one, and one of a labelled one."""
    scenes = {f"u{stem}": own for stem, own in MANY.items() if own}
    for stem, objects in (scenes | dict(list(VAL.items())[:4]) | {"own": FEW["p00"]}).items():
        labelled.save(labelled.draw(objects), tmp_path / f"pool/{stem}.png")
    return tmp_path / "pool"


def command(task, student, tmp_path, pool, teacher):
    pytest.importorskip(SCOPES[task])
    sets = WRITERS[task](tmp_path / "train", FEW), WRITERS[task](tmp_path / "val", VAL)
    options = "--unlabelled", pool, "--teacher", teacher, "--epochs", 2, "--image-size", "56x70"
    return "finetune", task, student, "--train", sets[0], "--val", sets[1], *options, "--work-dir"


def samples_in(file):
    return json.loads(file.read_text())["data_list"]


@pytest.mark.parametrize("task", WRITERS)
def test_a_finished_model_teaches_as_it_is(tuned, encoder, cmtmae, tmp_path, pool, task):
    teacher, run = tuned(task) / "run", tmp_path / "run"
    shown = cmtmae(*command(task, encoder, tmp_path, pool, teacher), run)
    assert "10 of 15 photos; left out 4 that are scored, 1 that have labels" in shown
    figures, key = json.loads((run / "scores.json").read_text()), FIGURES[task]
    assert figures["teacher"] == scores(tuned(task))[key]
    assert figures[key] == figures["verdict"][figures["verdict"]["kept"]]["score"]
    kept = run / figures["verdict"]["kept"].replace("_", "-")
    assert (run / "model.safetensors").read_bytes() == (kept / "model.safetensors").read_bytes()
    assert "ms an image" in shown
    assert ("Too few photos are held out" in shown) == (task == "classify")  # four
    assert "ms an image" in (run / "report.html").read_text()

    taught = [s for s in samples_in(run / "taught/labels/train.json") if "pool" in s["img_path"]]
    assert sorted({Path(s["img_path"]).stem for s in taught}) == [f"up{n:02}" for n in range(10)]
    model = cmtmae_mm.load_model(teacher)
    for sample in taught:
        answer = model(sample["img_path"])
        if task == "classify":
            assert model.classes[sample["gt_label"]] == answer.label
        elif task == "segment":
            assert np.array_equal(Image.open(sample["seg_map_path"]), answer.mask)
        else:
            boxes = [each["bbox"] for each in sample["instances"]]
            assert all(box in answer.boxes[answer.scores >= 0.25].tolist() for box in boxes)
            assert all(box in boxes for box in answer.boxes[answer.scores >= 0.7].tolist())


@pytest.mark.parametrize("task", WRITERS)
def test_an_encoder_is_fitted_frozen_and_the_run_resumes(
    encoder, cmtmae, refused, tmp_path, pool, monkeypatch, task
):
    start = (*command(task, encoder, tmp_path, pool, encoder)[:-1], "--json", "--work-dir")
    whole, stops = json.loads(cmtmae(*start, tmp_path / "whole")), []

    def stop(hook, runner):
        if runner.epoch == 1 and runner.work_dir not in stops:
            stops.append(runner.work_dir)
            raise UserError("stopped")

    with monkeypatch.context() as patch:
        patch.setattr(FinetuneHook, "before_train_epoch", stop_first(stop))
        for _ in range(2 + (task != "classify")):
            assert refused(*start, tmp_path / "broken") == "stopped\n"
    moved = shutil.move(tmp_path / "broken", tmp_path / "moved")
    assert json.loads(cmtmae(*start, moved))["teacher"] == whole["teacher"]
    for name in ("labels-only", "teacher", "taught"):
        files = (tmp_path / run / name / "model.safetensors" for run in ("whole", "moved"))
        assert_same_bits(*map(load_file, files))
    teacher = load_file(tmp_path / "whole/teacher/model.safetensors")
    for name, tensor in load_file(encoder).items():
        assert torch.equal(teacher[f"backbone.{name}"], tensor)
    assert task != "classify" or whole["teacher"] == 100
    (pool / "up00.png").unlink()
    assert "unlabelled photos" in refused(*start, moved)


def stop_first(stop, begin=FinetuneHook.before_train_epoch):
    return lambda hook, runner: stop(hook, runner) or begin(hook, runner)


def test_the_student_of_a_run_that_a_release_began_has_the_controls_network(
    tuned, encoder, cmtmae, tmp_path, pool, monkeypatch
):
    arguments = (
        *command("segment", encoder, tmp_path, pool, tuned("segment") / "run"),
        tmp_path / "run",
    )
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(FinetuneHook, "before_train", lambda *_: 1 / 0)
        cmtmae(*arguments)
    control = load_config(tmp_path / "run/labels-only/config.py")
    del control.model.neck.norm_cfg  # as in a release
    control.dump(tmp_path / "run/labels-only/config.py")
    cmtmae(*arguments)
    assert load_config(tmp_path / "run/taught/config.py").model == control.model


def test_a_teacher_that_does_not_fit_is_refused_at_once(tuned, encoder, refused, tmp_path, pool):
    start = command("classify", encoder, tmp_path, pool, tuned("classify") / "run")
    (tmp_path / "train/=red").rename(tmp_path / "train/pink")
    (tmp_path / "val/=red").rename(tmp_path / "val/pink")
    assert "only one has =red, pink" in refused(*start, tmp_path / "run")
    assert "another task" in refused(
        *start, tmp_path / "run", "--teacher", tuned("segment") / "run"
    )
    assert "no photo to teach with" in refused(
        *start, tmp_path / "run", "--unlabelled", tmp_path / "val"
    )
    assert "as --unlabelled" in refused(
        *start[:7], "--teacher", encoder, "--work-dir", tmp_path / "run"
    )
    assert not list(tmp_path.glob("run/*"))


def test_a_teacher_that_does_not_lead_is_adapted(encoder, cmtmae, tmp_path, pool, monkeypatch):
    monkeypatch.setattr("cmtmae_mm.finetuning.teaching.FEWEST_TO_ADAPT", 10)
    monkeypatch.setattr("cmtmae_mm.pretraining.recipes.MOST_EPOCHS", 2)
    start = command("classify", encoder, tmp_path, pool, encoder)
    (tmp_path / "val/=red").rename(tmp_path / "val/other")  # so that a right teacher scores 0
    (tmp_path / "val/blue $").rename(tmp_path / "val/=red")
    (tmp_path / "val/other").rename(tmp_path / "val/blue $")
    run = tmp_path / "run"
    assert "so it is adapted" in cmtmae(*start, run)
    names = sorted(
        Path(line).stem for line in (run / "teacher/photos.txt").read_text().splitlines()
    )
    assert names == [*FEW, *(f"up{n:02}" for n in range(10))]
    adapted, teacher = (
        load_file(run / "adapted/encoder.safetensors"),
        load_file(run / "adapted-teacher/model.safetensors"),
    )
    assert torch.equal(teacher["backbone.ln1.weight"], adapted["ln1.weight"])


def test_a_run_that_was_moved_while_it_adapted_resumes(
    encoder, cmtmae, refused, tmp_path, tmp_path_factory, pool, monkeypatch
):
    monkeypatch.setattr("cmtmae_mm.finetuning.teaching.FEWEST_TO_ADAPT", 10)
    monkeypatch.setattr("cmtmae_mm.pretraining.recipes.MOST_EPOCHS", 2)
    (pool / "up00.png").rename(pool / "two\nlines.png")
    start = command("classify", encoder, tmp_path, pool, encoder)
    shutil.rmtree(tmp_path / "val/blue $")
    (tmp_path / "val/=red").rename(tmp_path / "val/blue $")  # so that no teacher leads

    def train_and_stop(config, *options):
        train(config, *options)
        raise UserError("stopped")

    with monkeypatch.context() as patch:
        patch.setattr("cmtmae_mm.pretraining.pipeline.train", train_and_stop)
        assert refused(*start, tmp_path / "run") == "stopped\n"
    moved = Path(shutil.move(tmp_path / "run", tmp_path_factory.mktemp("elsewhere")))
    assert "first adapted to the photos" in cmtmae(*start, moved)
    assert not (tmp_path / "run").exists()


def test_a_finished_teacher_reads_deep_photos_with_the_range(encoder, tmp_path):
    def shades(name, first, scale):
        for level in (*range(first, first + 3), *range(first + 150, first + 153)):
            pixels = np.full((8, 8), level, np.uint8) * scale
            labelled.save(
                Image.fromarray(pixels), tmp_path / name / str(level > 128) / f"{level}.png"
            )
        return tmp_path / name

    teacher, options = tmp_path / "teacher", dict(image_size=28, batch_size=2)
    shallow = shades("shallow", 50, np.uint8(1))
    cmtmae_mm.finetune("classify", encoder, shallow, work_dir=teacher, epochs=4, **options)
    train, val, pool = (shades(str(first), first, np.uint16(16)) for first in (53, 56, 59))
    options |= dict(unlabelled=pool, teacher=teacher, epochs=1, work_dir=tmp_path / "run")
    with pytest.raises(UserError, match="--range"):
        cmtmae_mm.finetune("classify", encoder, train, val, **options)
    assert not list(tmp_path.glob("run/*"))
    figures = cmtmae_mm.finetune("classify", encoder, train, val, range=(0, 4095), **options)
    assert figures["teacher"] == cmtmae_mm.evaluate(teacher, val, range=(0, 4095))["top1"] == 100
    answers = json.loads((tmp_path / "run/labels/answers.json").read_text())["samples"]
    assert all(("True" in each["img_path"]) == each["gt_label"] for each in answers)


def test_neither_masks_nor_a_test_split_are_taken_for_unlabelled_photos(tmp_path):
    splits = {"train": FEW, "valid": {"v": VAL["p00"]}, "test": {"t": VAL["p01"]}}
    root = exports.mask_folders(tmp_path / "root", splits)
    exports.photo(root / "more/new.png")
    request = FinetuneRequest(task="segment", encoder="", train=str(root), unlabelled=str(root))
    photos, _ = read_unlabelled(request, read_labelled(request, tmp_path / "labels"), 99)
    assert [Path(photo["img_path"]).name for photo in photos] == ["new.png"]


def test_one_label_a_class_teaches_without_a_score(encoder, cmtmae, tmp_path, pool):
    labels = labelled.as_classes(tmp_path / "train", dict(list(FEW.items())[:2]))
    options = (
        "--unlabelled",
        pool,
        "--teacher",
        encoder,
        "--epochs",
        1,
        "--work-dir",
        tmp_path / "run",
    )
    shown = cmtmae("finetune", "classify", encoder, "--train", labels, *options)
    assert "There is no score" in shown
    assert "helped is unknown" in shown


@pytest.mark.parametrize(
    ("taught", "reported", "said"),
    [
        (70, 70, "photos helped: +10.0"),
        (61, 61, "not clearly help"),
        (59, 59, "did not help"),  # luck does not choose the model
        (55, 60, "labels only, which is clearly better"),
    ],
)
def test_the_verdict_weighs_the_gain_against_its_paired_error(taught, reported, said):
    def scored(score, noise):
        return RunScores({"top1": score, "error": 9.0}, [score - noise, score + noise], 1.0)

    figures = judge_teaching(scored(60, 9), scored(90, 9), scored(taught, 10), "top1")
    assert (figures["top1"], figures["verdict"]["gain_error"]) == (reported, 1)
    assert said in "".join(describe_verdict(figures, HEADINGS))


def test_a_model_that_loses_to_the_commonest_class_is_called_so(encoder, cmtmae, tmp_path):
    figures = {"top1": 34.6, "majority": 39.3, "error": 2.0, "per_class": {"a": {"images": 1}}}
    assert "no better than always naming the commonest class" in describe_scores(figures, HEADINGS)
    assert "commonest" not in describe_scores(figures | {"top1": 50}, HEADINGS)
    train = labelled.as_classes(tmp_path / "train", dict(list(TRAIN.items())[:3]))
    val = labelled.as_classes(tmp_path / "val", dict(list(TRAIN.items())[3:6]))
    assert cmtmae_mm.probe(encoder, train, val)["majority"] == pytest.approx(200 / 3)


@pytest.mark.parametrize(
    ("architecture", "task"),
    [
        *(("test_resnet", task) for task in WRITERS),
        *((name, "classify") for name in ("mobilenetv3_small_050", "test_convnext")),
        *(("test_efficientnet", "segment"), ("swin_tiny_patch4_window7_224", "detect")),
    ],
)
def test_a_timm_backbone_starts_as_timm_has_it_and_is_exported(tmp_path, architecture, task):
    pytest.importorskip(SCOPES[task])
    start, labels = (
        save_timm(tmp_path / "start", architecture),
        WRITERS[task](tmp_path / "set", FEW),
    )
    cmtmae_mm.finetune(task, start, labels, work_dir=tmp_path / "run", epochs=1, image_size=64)
    before, after = (
        load_file(folder / "model.safetensors") for folder in (start, tmp_path / "run")
    )
    shared = {k: after[key] for k in before if (key := f"backbone.timm_model.{k}") in after}
    assert len(before) - len(shared) == 2  # ImageNet's classifier
    assert 0 < max(float((own - before[k]).abs().max()) for k, own in shared.items()) < 1e-3
    shutil.rmtree(start)
    answer = cmtmae_mm.load_model(tmp_path / "run")(photo := labelled.draw(VAL["p00"]))
    if task == "classify":
        cmtmae_mm.export(tmp_path / "run", "timm", tmp_path / "out")
        model = timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True).eval()
        prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        found = model(prepare(photo)[None]).softmax(1)[0].tolist()
        assert found == pytest.approx(list(answer.probabilities.values()), abs=1e-5)
        assert model.pretrained_cfg["label_names"] == list(answer.probabilities)


def test_pretraining_stays_with_vits(photos, refused, tmp_path):
    start = save_timm(tmp_path / "start", "test_resnet")
    message = refused("pretrain", photos, "--init", start, "--work-dir", tmp_path / "run")
    assert "stay with ViTs" in message
