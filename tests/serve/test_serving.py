"""`evaluate`, thresholds, several labels, `load_model` and ONNX."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine.structures import InstanceData
from mmpretrain.structures import DataSample
from PIL import Image
from safetensors.torch import load_file
from sklearn import metrics

import cmtmae_mm
from cmtmae_mm import UserError
from cmtmae_mm.finetuning.hooks import FinetuneHook
from cmtmae_mm.tasks import TASKS
from cmtmae_mm.tasks.classify import LogitAdjustedLoss
from cmtmae_mm.tasks.detect import scores as box_scores
from cmtmae_mm.tasks.multi_label import average_precision
from cmtmae_mm.tasks.predictions import Prediction
from tests.finetuning import labelled
from tests.finetuning.test_teaching import save_timm
from tests.finetuning.tuning import TRAIN, VAL, WRITERS, read_csv, scores
from tests.support import run

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("task", WRITERS)
def test_evaluate_repeats_finetunes_figures(tuned, cmtmae, refused, tmp_path, task):
    root = tuned(task)
    for _ in range(2):
        shown = cmtmae("evaluate", root / "run", root / "val", "-o", tmp_path, "--json")
    assert json.loads(shown) == json.loads((tmp_path / "scores.json").read_text()) == scores(root)
    assert "Thresholds" in (tmp_path / "report.html").read_text()
    assert "did not write" in refused("evaluate", root / "run", root / "val", "-o", root / "run")


def test_evaluate_matches_classes_by_name(tuned, refused, tmp_path):
    shutil.copytree(tuned("classify") / "val/blue $", tmp_path / "a/blue $")
    figures = cmtmae_mm.evaluate(tuned("classify") / "run", tmp_path / "a")
    assert (figures["top1"], figures["per_class"]["=red"]["images"]) == (100, 0)
    (tmp_path / "a/blue $").rename(tmp_path / "a/green")
    assert "green, which the training labels lack" in refused(
        "evaluate", tuned("classify") / "run", tmp_path / "a"
    )
    swapped = shutil.copytree(tuned("segment") / "val", tmp_path / "b")
    for file in swapped.glob("masks/*"):
        Image.fromarray((np.array(Image.open(file)) == 0).astype(np.uint8)).save(file)
    labelled.write(swapped / "classes.txt", "foreground\nbackground")
    assert cmtmae_mm.evaluate(tuned("segment") / "run", swapped) == scores(tuned("segment"))


def classified(probabilities):
    return [
        Prediction(index, (1, 1), None, DataSample().set_pred_score(row))
        for index, row in enumerate(probabilities)
    ]


def test_a_classifiers_figures_are_scikit_learns():
    random = np.random.default_rng(0)
    truth = random.choice(3, 400, p=[0.6, 0.3, 0.1])
    found = torch.tensor(random.normal(size=(400, 3)) + np.eye(3)[truth]).softmax(1).float()
    samples = [{"gt_label": int(label)} for label in truth]
    scored = TASKS["classify"](list("abc")).score(classified(found), samples)
    figures, resampled = scored.figures, scored.resampled
    top1 = metrics.accuracy_score(truth, found.argmax(1))
    assert figures["top1"] == pytest.approx(100 * top1)
    assert figures["balanced"] == pytest.approx(
        100 * metrics.balanced_accuracy_score(truth, found.argmax(1))
    )
    assert resampled["top1"].std() == pytest.approx(100 * (top1 * (1 - top1) / 400) ** 0.5, rel=0.1)
    for index, value in enumerate(figures["thresholds"]["values"][:14]):
        task = TASKS["classify"](list("abc"), {"c": value})
        named = [int(task.decide(each.data_sample).pred_label) == 2 for each in classified(found)]
        own = figures["thresholds"]["per_class"]["c"]
        assert own["precision"][index] == pytest.approx(
            100 * metrics.precision_score(truth == 2, named)
        )
        assert own["recall"][index] == pytest.approx(100 * metrics.recall_score(truth == 2, named))


@given(st.lists(st.tuples(st.integers(0, 5), st.booleans(), st.integers(0, 3)), min_size=1))
def test_average_precision_is_scikit_learns(rows):
    found, truth, weights = map(np.array, zip(*[*rows, (3, True, 1)], strict=True))
    expected = metrics.average_precision_score(truth, found, sample_weight=weights + 1e-12)
    assert average_precision(found / 5, truth, weights[None])[0] == pytest.approx(expected)


def test_a_resample_of_boxes_scores_as_pycocotools_scores_those_photos(monkeypatch):
    structures, random = pytest.importorskip("mmdet.structures"), np.random.default_rng(0)
    samples, found = [], []
    for _ in range(6):
        corners, labels = random.uniform(0, 50, (5, 2)), random.integers(0, 2, 5)
        boxes = np.hstack([corners, corners + 12])
        pairs = zip(boxes.tolist(), labels.tolist(), strict=True)
        samples.append({"instances": [dict(bbox=b, bbox_label=n, ignore_flag=0) for b, n in pairs]})
        moved = torch.tensor(boxes + random.normal(0, 2, (5, 4))).float()
        own = InstanceData(bboxes=moved, labels=torch.tensor(labels), scores=torch.rand(5))
        found.append(structures.DetDataSample(pred_instances=own))

    def score(chosen):
        photo = np.zeros((64, 80, 3))
        predictions = [Prediction(i, (80, 64), photo, found[n]) for i, n in enumerate(chosen)]
        return TASKS["detect"](["a", "b"]).score(predictions, [samples[n] for n in chosen])

    expected = score([0, 0, 2, 3, 3, 3]).figures
    monkeypatch.setattr(box_scores, "resamples", lambda _: np.float32([[2, 0, 1, 3, 0, 0]]))
    for key, (value,) in score(range(6)).resampled.items():
        assert 5 < value == pytest.approx(expected[key])


def test_thresholds_and_probabilities(tuned, cmtmae, refused, tmp_path):
    command = "predict", tuned("classify") / "run", tuned("classify") / "val", "-o", tmp_path
    for threshold, labels in (("1", {""}), ("=red=0", {"'=red"}), ("=red=1", {"blue $"})):
        cmtmae(*command, f"--threshold={threshold}", "--probabilities", "--show")
        rows = read_csv(tmp_path / "predictions.csv")
        assert {row["label"] for row in rows} == labels
    assert all(float(r["'=red"]) + float(r["blue $"]) == pytest.approx(1, abs=1e-3) for r in rows)
    assert "names green" in refused(*command, "--threshold", "green=0.5")
    assert "between 0 and 1" in refused(*command, "--threshold", "50")
    photo = labelled.draw(VAL["p00"])
    boxes = cmtmae_mm.load_model(tuned("detect") / "run")(photo).scores
    sure = cmtmae_mm.load_model(tuned("detect") / "run", threshold=np.median(boxes) + 1e-4)(photo)
    assert sure.scores.tolist() == boxes[: len(boxes) // 2].tolist()


def test_a_segmenters_threshold_gives_the_recall_that_was_shown(tuned):
    root = tuned("segment")
    masks = cmtmae_mm.load_model(root / "run", threshold=0.2)(sorted(root.glob("val/images/*")))
    truth = np.stack([Image.open(file) for file in sorted(root.glob("val/masks/*"))]).ravel() > 0
    found, shown = np.stack([each.mask for each in masks]).ravel(), scores(root)["thresholds"]
    for key, score in (("recall", metrics.recall_score), ("precision", metrics.precision_score)):
        assert shown["per_class"]["foreground"][key][3] == pytest.approx(
            100 * score(truth, found), abs=0.02
        )


def test_a_rare_class_gains_the_root_of_its_rarity_in_odds_and_five_times_at_most():
    """Logits that have seen no photo settle at the classes' shares, times that gain."""
    labels = torch.tensor([0] * 400 + [1] * 100 + [2] * 4)
    loss = LogitAdjustedLoss([400, 100, 4], label_smooth_val=0.0)
    logits = torch.tensor([400.0, 100 * 2, 4 * 5]).log().requires_grad_()
    loss(logits.expand(len(labels), -1), labels).backward()
    assert logits.grad.abs().max() < 1e-6


@pytest.mark.parametrize(("loss", "warns"), [(0.2, False), (0.31, True)])
def test_a_rare_class_does_not_make_a_good_model_look_like_chance(loss, warns):
    """At 95:5, the smoothed loss is 0.199 for a perfect model and 0.314 for a blind one."""
    samples = [{"gt_label": 0}] * 95 + [{"gt_label": 1}] * 5
    assert TASKS["classify"](["good", "bad"]).ended_at_chance(samples, loss) == warns


def test_several_labels_in_a_cell_or_in_columns(encoder, cmtmae, refused, tmp_path):
    cells, columns, truth = ["path,labels"], ["path;blue;red"], []
    for index, (_, box) in enumerate(own[0] for own in labelled.scenes(16).values() if own):
        truth.append(shown := [index % 4 // 2, index % 2])
        parts = [("blue $", [64, 0, 80, 64]), ("=red", box)]
        image = labelled.draw([part for part, has in zip(parts, shown, strict=True) if has])
        labelled.save(image, tmp_path / f"in/{index:02}.png", dpi=(1, 1 + index))
        labelled.save(image, tmp_path / f"learn/{index:02}.png", dpi=(2, 1 + index))
        names = ", ".join(name for name, has in zip(("blue", "red"), shown, strict=True) if has)
        cells.append(f'in/{index:02}.png,"{names}"')
        columns.append(f"in/{index:02}.png;{shown[0]};{shown[1]}")
    tables = [
        labelled.write(tmp_path / f"{n}.csv", "\n".join(t)) for n, t in enumerate((cells, columns))
    ]
    command = (
        "finetune",
        "classify",
        encoder,
        "--train",
        labelled.write(tmp_path / "learn.csv", "\n".join(cells).replace("in/", "learn/")),
        "--val",
        tables[1],
        "--work-dir",
    )
    options = "--epochs", 12, "--batch-size", 2, "--image-size", 56, "--json"
    assert "more have a fault" not in refused(*command, tmp_path / "run", *options)
    figures = json.loads(cmtmae(*command, tmp_path / "run", *options, "--multi-label"))
    results = cmtmae_mm.load_model(tmp_path / "run")(sorted(tmp_path.glob("in/*")))
    found = [list(each.probabilities.values()) for each in results]
    assert 90 < figures["map"] == pytest.approx(100 * metrics.average_precision_score(truth, found))
    assert cmtmae_mm.evaluate(tmp_path / "run", tables[0]) == figures
    cmtmae(
        "predict",
        tmp_path / "run",
        tmp_path / "in",
        "-o",
        tmp_path / "out",
        "--threshold",
        0,
        "--show",
    )
    assert {row["label"] for row in read_csv(tmp_path / "out/predictions.csv")} == {
        "red;blue",
        "blue;red",
    }


@pytest.mark.parametrize(
    ("task", "layer", "rows"),
    [
        ("classify", "head.fc", [1, 2]),
        ("detect", "roi_head.bbox_head.fc_cls", [1, 2, 3]),
    ],
)
def test_a_new_class_keeps_the_old_ones_head(tuned, tmp_path, monkeypatch, task, layer, rows):
    labels = WRITERS[task](tmp_path / "set", TRAIN)
    if task == "classify":
        labelled.save(labelled.draw([]), labels / "0 new/a.png")
    else:
        content = json.loads(labels.read_text())
        content["categories"].append({"id": 3, "name": "0 new"})
        labels.write_text(json.dumps(content))
    first = {}

    def stop(hook, runner):
        first.update(runner.bare_model.state_dict())
        raise UserError("stopped")

    old = load_file(tuned(task) / "run/model.safetensors")
    monkeypatch.setattr(FinetuneHook, "before_train_epoch", stop)
    with pytest.raises(UserError, match="stopped"):
        cmtmae_mm.finetune(
            task, tuned(task) / "run", labels, work_dir=tmp_path / "run", image_size=(56, 70)
        )
    assert torch.equal(first[f"{layer}.weight"][list(rows)], old[f"{layer}.weight"])
    assert all(torch.equal(first[k], v) for k, v in old.items() if first[k].shape == v.shape)


@pytest.mark.parametrize("task", WRITERS)
def test_a_loaded_model_takes_any_form_and_agrees_with_predict(tuned, tmp_path, task):
    model = cmtmae_mm.load_model(tuned(task) / "run")
    file = labelled.save(photo := labelled.draw(VAL["p00"]), tmp_path / "a.png")
    written, array = cmtmae_mm.predict(tuned(task) / "run", file, tmp_path / "out"), np.array(photo)
    forms = [file, str(file), photo, array, array / 255, torch.tensor(array).permute(2, 0, 1)]
    for result in (*model(forms), *map(model, forms), *model(array[None])):
        if task == "classify":
            assert (result.label, result.probabilities["=red"]) == ("=red", result.score)
            assert f"{result.score:.4f}" == read_csv(written)[0]["score"]
        elif task == "segment":
            assert np.array_equal(result.mask, Image.open(written / "a.png"))
        else:
            found = [(each["box"], each["label"]) for each in json.loads(written.read_text())]
            assert list(zip(result.boxes.tolist(), result.labels, strict=True)) == found
    with pytest.raises(UserError, match="load_model"):
        cmtmae_mm.predict(tuned(task) / "run", array, tmp_path / "out")
    with pytest.raises(UserError, match="cannot be read"):
        model(tmp_path / "absent.png")


def check_onnx_script(folder, task, tmp_path, monkeypatch):
    pytest.importorskip("onnxscript")
    monkeypatch.chdir(tmp_path)
    cmtmae_mm.export(folder, "onnx", "onnx")
    photo = labelled.draw(VAL["p00"] + VAL["p01"])
    photos = {"a.png": photo, "b.png": photo.resize((90, 200)), "c.png": photo.convert("L")}
    for name, image in photos.items():
        # A flat background gives anchors of equal scores, which each runtime orders in its own way.
        grain = np.random.default_rng(0).integers(-8, 9, np.shape(image))
        Image.fromarray((np.asarray(image) + grain).clip(0, 255).astype(np.uint8)).save(name)
    script = ROOT / "examples/predict_onnx.py"
    imports = set(re.findall(r"^(?:import|from) (\w+)", script.read_text(), re.MULTILINE))
    assert imports - sys.stdlib_module_names == {"numpy", "onnxruntime", "PIL"}
    answers = json.loads(
        run(
            sys.executable, script, tmp_path / "onnx", *map(tmp_path.joinpath, photos), cwd=tmp_path
        )
    )
    for path, answer in answers.items():
        ours = cmtmae_mm.load_model(folder)(path)
        if task == "classify":
            assert answer == pytest.approx(ours.probabilities, abs=1e-4)
        elif task == "segment":
            assert (np.array(Image.open(answer)) == ours.mask).mean() > 0.999
        else:
            assert [each["score"] for each in answer] == pytest.approx(ours.scores, abs=1e-4)
            assert answer[0]["box"] == pytest.approx(ours.boxes[0], abs=0.02)
            assert answer[0]["label"] == ours.labels[0]


@pytest.mark.parametrize("task", WRITERS)
def test_the_onnx_script_gives_predicts_answers(tuned, tmp_path, monkeypatch, task):
    check_onnx_script(tuned(task) / "run", task, tmp_path, monkeypatch)


@pytest.mark.parametrize("task", ["classify", "detect"])
def test_a_convnet_goes_to_onnx_too(tuned, tmp_path, monkeypatch, task):
    start, labels = (
        save_timm(tmp_path / "start", "test_resnet"),
        WRITERS[task](tmp_path / "set", TRAIN),
    )
    tuned(task)
    cmtmae_mm.finetune(
        task, start, labels, work_dir=tmp_path / "run", epochs=1, image_size=(64, 96)
    )
    check_onnx_script(tmp_path / "run", task, tmp_path, monkeypatch)


def test_the_manual_flags_odd_parts(encoder, cmtmae, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    for name in (*(f"good/{n}" for n in range(40)), "new/fine", "new/stained"):
        image = Image.fromarray(random.integers(120, 130, (56, 56, 3), np.uint8))
        image.paste((255, 0, 0), (14, 14, 24, 24) if "stained" in name else (0, 0, 0, 0))
        labelled.save(image, tmp_path / f"{name}.png")
    section = (ROOT / "docs/serving.md").read_text().partition("## Odd parts")[2]
    for line in re.findall(r"^cmtmae (.*)", section, re.MULTILINE):
        cmtmae(*line.replace("facebook/dinov2-small", str(encoder)).split())
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], names := {})
    assert names["odd"] == ["new/stained.png"]
    assert (names["new"]["encoder"], names["new"]["image_size"].tolist()) == (
        str(encoder),
        [56, 56],
    )


def test_a_loaded_model_reads_a_deep_file_as_predict_does(tuned, tmp_path):
    grey = np.array(labelled.draw(VAL["p00"]).convert("L"), np.uint16) * 31
    file, folder = (
        labelled.save(Image.fromarray(grey), tmp_path / "a.png"),
        tuned("classify") / "run",
    )
    for limits in ((0, 4095), (0, 20_000)):
        (row,) = read_csv(cmtmae_mm.predict(folder, file, tmp_path / "out", range=limits))
        assert f"{cmtmae_mm.load_model(folder, range=limits)(file).score:.4f}" == row["score"]
