"""finetune, predict and export, from labels to answers."""

import json
import runpy
import shutil
import sys
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.config import Config
from mmengine.structures import InstanceData, PixelData
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import cmtmae_mm
from cmtmae_mm import UserError, load_encoder
from cmtmae_mm.engine.own_labels import fit_to_labels
from cmtmae_mm.finetuning.hooks import FinetuneHook
from cmtmae_mm.serve.predictor import Predictor
from cmtmae_mm.tasks import TASKS
from cmtmae_mm.tasks.predictions import Prediction
from cmtmae_mm.viz import task_report
from cmtmae_mm.weights.encoder_file import read_encoder
from cmtmae_mm.weights.model_file import read_model
from tests.finetuning import labelled
from tests.finetuning.tuning import SCOPES, TRAIN, VAL, WRITERS, read_csv, scores
from tests.forks import Forked
from tests.pretraining.forked_ranks import fork_ranks
from tests.support import assert_same_bits
from tests.weights import public_models as public


def test_a_classifiers_scores_follow_from_its_predictions(tuned, cmtmae, tmp_path):
    root = tuned("classify")
    alone = shutil.copy(root / "run/model.safetensors", tmp_path)
    cmtmae("predict", alone, root / "val", "-o", tmp_path / "answers", "--show")
    rows = read_csv(tmp_path / "answers/predictions.csv")
    assert [row["path"] for row in rows[:3]] == ["'=red/p00.png", "'=red/p02.png", "blue $/p01.png"]
    right = [row["path"].partition("/")[0] == row["label"] for row in rows]
    assert scores(root)["top1"] == 100 * np.mean(right) == 100
    assert scores(root)["per_class"]["=red"] == {"images": 2, "recall": 100, "precision": 100}
    assert len(list((tmp_path / "answers/shown").rglob("*.jpg"))) == 4


def test_a_segmenters_scores_follow_from_its_masks(tuned, cmtmae, tmp_path):
    root = tuned("segment")
    cmtmae("predict", root / "run", root / "val/images", "-o", tmp_path, "--show")
    found, truth = (
        np.stack([np.array(Image.open(folder / f"masks/{stem}.png")) > 0 for stem in VAL])
        for folder in (tmp_path, root / "val")
    )
    ious = [100 * (a & b).sum() / (a | b).sum() for a, b in ((~found, ~truth), (found, truth))]
    assert scores(root)["miou"] == pytest.approx(np.mean(ious))
    assert scores(root)["per_class"]["foreground"]["iou"] == pytest.approx(ious[1])
    assert ious[1] > 60
    history = json.loads((root / "run/training/history.json").read_text())
    assert history[-1]["score"] == pytest.approx(np.mean(ious), abs=0.01)


def test_a_detectors_scores_follow_from_its_boxes(tuned, cmtmae, tmp_path):
    root = tuned("detect")
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    cmtmae("predict", root / "run", root / "val/images", "-o", tmp_path, "--show")
    truth = COCO(root / "val/boxes.json")
    for entry in truth.dataset["annotations"]:
        entry["id"] += 1  # the evaluator takes a match with id 0 for none
    truth.createIndex()
    images = {image["file_name"]: id for id, image in truth.imgs.items()}
    classes = {category["name"]: id for id, category in truth.cats.items()}
    found = [
        dict(image_id=images[each["path"]], category_id=classes[each["label"]], score=each["score"])
        | dict(bbox=[*each["box"][:2], *np.subtract(each["box"][2:], each["box"][:2])])
        for each in json.loads((tmp_path / "detections.json").read_text())
    ]
    official = COCOeval(truth, truth.loadRes(found), "bbox")
    official.evaluate(), official.accumulate(), official.summarize()
    assert [scores(root)["ap"], scores(root)["ap50"]] == pytest.approx(100 * official.stats[:2])
    assert scores(root)["ap50"] > 30


@pytest.mark.parametrize("task", ["segment", "detect"])
def test_answers_are_in_the_pixels_of_a_large_photo(tuned, task, tmp_path, monkeypatch):
    monkeypatch.setattr("cmtmae_mm.serve.predictor.MOST_PIXELS", 80 * 64)
    photo = labelled.draw(VAL["p00"])
    answers = []
    for scale in (1, 10):
        folder = tmp_path / str(scale)
        labelled.save(photo.resize((80 * scale, 64 * scale)), folder / "in/a.png")
        path = cmtmae_mm.predict(tuned(task) / "run", folder / "in", folder / "out")
        if task == "detect":
            boxes = np.array([each["box"] for each in json.loads(path.read_text())[:3]]) / scale
            nearest = np.abs(boxes - answers[0]).sum(1).argmin() if answers else 0  # of near ties
            answers.append(boxes[nearest])
        else:
            answers.append(np.array(Image.open(path / "a.png")).sum(0)[::scale] / scale)
    assert np.abs(answers[0] - answers[1]).mean() < 1.5


def test_masks_give_mask_rcnn(encoder, cmtmae, tmp_path):
    pytest.importorskip("mmdet")
    labels = labelled.as_coco(tmp_path, TRAIN, masks=True)
    options = "--train", labels, "--work-dir", tmp_path / "run", "--epochs", 5, "--image-size", 56
    shown = cmtmae("finetune", "detect", encoder, *options)
    assert "Mask R-CNN" in shown
    assert "11 to train on, 2 held out" in shown
    assert len(shown.splitlines()) <= 24
    found = cmtmae_mm.predict(tmp_path / "run", tmp_path / "images", tmp_path / "answers")
    assert {tuple(each["mask"]["size"]) for each in json.loads(found.read_text())} == {(64, 80)}


def test_a_stopped_run_ends_as_an_unbroken_one(
    tuned, encoder, cmtmae, refused, tmp_path, monkeypatch
):
    root = tuned("classify")
    command = ["finetune", "classify", encoder, "--train", root / "train", "--val", root / "val"]
    command += ["--epochs", 12, "--batch-size", 2, "--image-size", "56x70", "--json", "--work-dir"]

    def stop(hook, runner):
        if runner.epoch == 6:
            raise UserError("stopped")

    with monkeypatch.context() as patch:
        patch.setattr(FinetuneHook, "before_val_epoch", stop)
        refused(*command, tmp_path / "first")
    moved = shutil.move(tmp_path / "first", tmp_path / "moved")
    assert "--seed was 0" in refused(*command, moved, "--seed", 1)
    for _ in ("resumed", "finished"):
        assert json.loads(cmtmae(*command, moved)) == scores(root)
    runs = Path(moved), root / "run"
    assert_same_bits(*(load_file(folder / "model.safetensors") for folder in runs))
    assert len({(folder / "training/history.json").read_text() for folder in runs}) == 1


def test_changed_labels_and_other_folders_are_refused(encoder, refused, cmtmae, tmp_path):
    labels = labelled.as_classes(tmp_path / "labels", TRAIN)
    command = "finetune", "classify", encoder, "--train", labels, "--epochs", 1, "--work-dir"
    assert "labels of its own" in refused(*command, tmp_path)
    cmtmae(*command, tmp_path / "run")
    (labels / "=red/p00.png").rename(labels / "blue $/p00.png")
    assert "list of labels" in refused(*command, tmp_path / "run")
    labelled.write(tmp_path / "masks/mine.txt", "mine")
    assert "did not write" in refused("predict", tmp_path / "run", labels, "-o", tmp_path)
    assert "no fine-tuned model" in refused("predict", encoder, labels, "-o", tmp_path / "out")


def test_a_missing_extra_gets_its_install_line(refused, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "mmdet", None)
    assert "pip install -e '.[det]'" in refused(
        "finetune", "detect", "e", "--train", "t", "--work-dir", tmp_path
    )


def test_two_devices_score_the_whole_set(encoder, cmtmae, tmp_path, monkeypatch):
    pytest.importorskip("mmdet")
    fork_ranks(monkeypatch)
    labels = labelled.as_coco(tmp_path / "train", TRAIN)
    val = labelled.as_coco(tmp_path / "val", labelled.scenes(12, seed=1))
    command = "finetune", "detect", encoder, "--train", labels, "--val", val, "--epochs", 2
    options = "--work-dir", tmp_path / "run", "--devices", 2, "--image-size", 56, "--json"
    figures = json.loads(Forked(partial(cmtmae, *command, *options)).result())
    history = json.loads((tmp_path / "run/training/history.json").read_text())
    assert figures["ap"] == pytest.approx(history[-1]["score"], abs=0.1)


@pytest.mark.parametrize("task", WRITERS)
def test_a_model_is_an_encoder_whose_first_blocks_were_frozen(tuned, encoder, task):
    (before, old), (after, new) = read_encoder(encoder), read_encoder(tuned(task) / "run")
    assert (after.mean, after.std, after.image_size) == (before.mean, before.std, (56, 70))
    same = [
        torch.equal(old[name], new[name])
        for name in (f"layers.{i}.attn.qkv.weight" for i in (0, 3))
    ]
    assert same == [True, False]


def test_the_report_keeps_names_as_text(encoder, tmp_path):
    for level, name in enumerate(("<b>$a_$", "b")):
        for index in range(2):
            path = tmp_path / f"set/{name}/<i>{index}.png"
            labelled.save(labelled.draw(TRAIN["p00"]), path, dpi=(1 + level, 1 + index))
    cmtmae_mm.finetune("classify", encoder, tmp_path / "set", work_dir=tmp_path / "run", epochs=1)
    page = (tmp_path / "run/report.html").read_text()
    assert "<b>" not in page
    assert "<i>" not in page
    assert page.count("image/jpeg") == 2  # one of two equal photos is wrong


def test_the_ecosystems_inferencers_give_our_answers(tuned, tmp_path):
    files = {
        task: (str(tuned(task) / "run/config.py"), str(tuned(task) / "run/model.safetensors"))
        for task in WRITERS
    }
    photo = str(labelled.save(labelled.draw(VAL["p01"]), tmp_path / "in/a.png"))
    ours = {
        task: cmtmae_mm.predict(files[task][1], tmp_path / "in", tmp_path / task) for task in files
    }
    from mmdet.apis import DetInferencer, inference_detector, init_detector
    from mmpretrain import ImageClassificationInferencer
    from mmseg.apis import MMSegInferencer, inference_model, init_model

    (found,) = ImageClassificationInferencer(*files["classify"])(photo)
    (row,) = read_csv(ours["classify"])
    assert (found["pred_class"], f"{found['pred_score']:.4f}") == (row["label"], row["score"])

    mask, array = np.array(Image.open(ours["segment"] / "a.png")), np.array(Image.open(photo))
    found = MMSegInferencer(*files["segment"])(photo, out_dir=str(tmp_path / "seg"))
    assert np.array_equal(found["predictions"], mask)
    found = inference_model(init_model(*files["segment"], "cpu"), array[..., ::-1].copy())
    assert np.array_equal(found.pred_sem_seg.data[0], mask)

    box = json.loads(ours["detect"].read_text())[0]["box"]
    found = DetInferencer(*files["detect"])(photo, out_dir=str(tmp_path / "det"))
    assert found["predictions"][0]["bboxes"][0] == pytest.approx(box, abs=0.01)
    found = inference_detector(init_detector(*files["detect"], device="cpu"), photo)
    assert found.pred_instances.bboxes[0].tolist() == pytest.approx(box, abs=0.01)


@pytest.mark.parametrize(
    ("task", "key"),
    [("classify", "accuracy/top1"), ("segment", "mIoU"), ("detect", "coco/bbox_mAP_50")],
)
def test_the_test_command_scores_and_draws(tuned, cmtmae, task, key, tmp_path):
    folder = tuned(task) / "run"
    options = [
        "--work-dir",
        tmp_path,
        "--out",
        tmp_path / "m.json",
        "--show-dir",
        tmp_path / "shown",
    ]
    if task == "classify":
        options += ["--cfg-options", "test_evaluator.type=ConfusionMatrix"]
    cmtmae("test", folder / "config.py", folder / "model.safetensors", *options)
    metrics, figures = json.loads((tmp_path / "m.json").read_text()), scores(tuned(task))
    if task == "classify":
        assert metrics == {"confusion_matrix/result": [[2, 0], [0, 2]]}
    else:
        assert metrics[key] == pytest.approx(figures.get("miou") or figures["ap50"] / 100, abs=0.01)
    assert len(list((tmp_path / "shown").glob("[!.]*"))) == 4 + (task != "classify")


@pytest.mark.parametrize("task", WRITERS)
def test_the_ecosystems_test_scripts_draw(tuned, task, tmp_path, monkeypatch):
    folder = tuned(task) / "run"
    script = Path(import_module(SCOPES[task]).__file__).with_name(".mim") / "tools/test.py"
    options = folder / "config.py", folder / "model.safetensors", "--work-dir", tmp_path
    monkeypatch.setattr(sys, "argv", list(map(str, ["", script, *options, "--show-dir", tmp_path])))
    monkeypatch.setenv("LOCAL_RANK", "0")  # or the script would set it for good
    runpy.run_module("cmtmae_mm.compat.run_script", run_name="__main__")
    assert {Image.open(path).mode for path in tmp_path.rglob("*.png")} == {"RGB"}


def timm_answer(folder, photo):
    import timm

    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return model(prepare(photo)[None]), model.pretrained_cfg["label_names"]


def prepared(folder, photo):
    transformers = pytest.importorskip("transformers")
    processor = transformers.BitImageProcessor.from_pretrained(folder)
    return processor(photo, return_tensors="pt")["pixel_values"]


def transformers_answer(folder, photo):
    model = pytest.importorskip("transformers").AutoModelForImageClassification.from_pretrained(
        folder
    )
    return model(prepared(folder, photo)).logits, model.config.id2label


def onnx_answer(folder, photo):
    session = pytest.importorskip("onnxruntime").InferenceSession(folder / "model.onnx")
    (logits,) = session.run(["logits"], {"images": prepared(folder, photo).numpy()})
    return torch.from_numpy(logits), list(
        json.loads((folder / "config.json").read_text())["label2id"]
    )


ANSWERS = {"timm": timm_answer, "transformers": transformers_answer, "onnx": onnx_answer}


@pytest.mark.parametrize(
    ("kind", "to"),
    [
        ("dinov2", "onnx"),
        *(
            (k, to)
            for k in ("vit", "dinov2_with_registers", "siglip")
            for to in ("timm", "transformers")
        ),
        ("clip", "timm"),
    ],
)
def test_an_exported_classifier_answers_as_predict_does(kind, to, tmp_path):
    pytest.importorskip("onnxscript" if to == "onnx" else to)
    start, labels = (
        public.save_transformers(tmp_path / "start", kind),
        labelled.as_classes(tmp_path / "set", VAL),
    )
    cmtmae_mm.finetune(
        "classify", start, labels, work_dir=tmp_path / "run", epochs=2, batch_size=1, image_size=32
    )
    row = read_csv(cmtmae_mm.predict(tmp_path / "run", labels, tmp_path / "answers"))[-1]
    cmtmae_mm.export(tmp_path / "run", to, tmp_path / "run" / to)
    logits, names = ANSWERS[to](tmp_path / "run" / to, Image.open(labels / row["path"]))
    score, label = logits[0].detach().softmax(0).max(0)
    assert (names[int(label)], float(score)) == (
        row["label"].lstrip("'"),
        pytest.approx(float(row["score"]), abs=2e-4),
    )


def test_a_segmenter_exports_to_onnx_and_a_detector_is_refused(tuned, refused, cmtmae, tmp_path):
    pytest.importorskip("onnxscript")
    folder, photo = tuned("segment") / "run", labelled.draw(VAL["p00"]).resize((70, 56))
    cmtmae("export", folder, "--to", "onnx", "-o", tmp_path / "onnx")
    logits, names = onnx_answer(tmp_path / "onnx", photo)
    labelled.save(photo, tmp_path / "in/a.png")
    mask = Image.open(cmtmae_mm.predict(folder, tmp_path / "in", tmp_path / "out") / "a.png")
    assert np.array_equal(logits[0].argmax(0), mask)
    assert np.unique(mask).tolist() == [0, 1]
    assert names == ["background", "foreground"]

    command = "export", tuned("detect") / "run", "--to", "timm", "-o", tmp_path / "timm"
    assert "--encoder-only" in refused(*command)
    cmtmae(*command, "--encoder-only")
    images = torch.randn(1, 3, 56, 70)
    assert_close(
        load_encoder(tmp_path / "timm")(images), load_encoder(command[1])(images), atol=1e-4, rtol=0
    )


def test_a_model_file_cannot_name_other_code(tuned, tmp_path):
    source = tuned("classify") / "run/model.safetensors"
    with safe_open(source, "pt") as file:
        header = file.metadata()["cmtmae"].replace("GlobalAveragePooling", "builtins.print")
    save_file(load_file(source), tmp_path / "other.safetensors", {"cmtmae": header})
    with pytest.raises(UserError, match=r"names builtins\.print"):
        cmtmae_mm.predict(tmp_path / "other.safetensors", tuned("classify") / "val", tmp_path)


def test_embed_passes_over_a_damaged_file_as_the_command_does(encoder, photos, cmtmae, tmp_path):
    own = shutil.copytree(photos / "cat", tmp_path / "own")
    (own / "1.jpg").write_bytes(b"no photo")
    cmtmae("embed", encoder, own, "-o", tmp_path / "own.npz")
    saved = np.load(tmp_path / "own.npz")["features"]
    np.testing.assert_array_equal(cmtmae_mm.embed(encoder, own), saved)
    listed = cmtmae_mm.embed(encoder, sorted(own.iterdir()))
    assert (len(saved), len(listed)) == (7, 8)
    np.testing.assert_array_equal(listed, np.insert(saved, 1, np.nan, axis=0))


def test_embed_leaves_the_callers_open_pictures_readable(encoder, photos, monkeypatch):
    monkeypatch.setattr("cmtmae_mm.data.loading.loader_workers", lambda: 2)
    monkeypatch.setattr("os.fork", lambda: pytest.fail("A worker would move the files' offsets."))
    pictures = [Image.open(photos / "cat/0.jpg") for _ in range(64)]
    assert len(cmtmae_mm.embed(encoder, pictures)) == 64


def test_embed_takes_paths_pictures_and_arrays(encoder, photos, cmtmae, tmp_path):
    cmtmae("embed", encoder, photos, "-o", tmp_path / "f.npz")
    saved = np.load(tmp_path / "f.npz")
    np.testing.assert_allclose(cmtmae_mm.embed(encoder, photos), saved["features"], atol=1e-5)
    path, loaded = saved["paths"][3], load_encoder(encoder)
    array = np.array(picture := Image.open(path))
    forms = [
        path,
        picture,
        array,
        array / 255,
        array.astype("f4"),
        torch.tensor(array).permute(2, 0, 1),
    ]
    np.testing.assert_allclose(
        cmtmae_mm.embed(loaded, forms), saved["features"][[3] * 6], atol=1e-5
    )
    assert cmtmae_mm.probe(loaded, photos, photos) == json.loads(
        cmtmae("probe", encoder, "--train", photos, "--val", photos, "--json")
    )
    assert_close(loaded.normalise(forms[-1].float()), loaded.normalise(forms[-1]))
    with pytest.raises(UserError, match="Multiply these by 255"):
        loaded.normalise(forms[-1] / 255)


def test_a_photo_is_never_reduced_below_the_input(tuned, monkeypatch):
    monkeypatch.setattr("cmtmae_mm.serve.predictor.MOST_PIXELS", 16)
    predictor = Predictor.of(read_model(tuned("classify") / "run"))
    photo = predictor.load(0, next((tuned("classify") / "val").glob("*/*.png")))
    assert photo.pixels.shape[:2] == pytest.approx((56, 70), abs=1)
    assert photo.pixels.shape[0] >= 56


def test_an_output_may_lie_in_the_home_folder(tuned, encoder, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    model, val = tuned("classify") / "run", tuned("classify") / "val"
    cmtmae_mm.predict(model, val, "~/predicted")
    cmtmae_mm.evaluate(model, val, "~/scored")
    cmtmae_mm.export(model, "timm", "~/exported")
    cmtmae_mm.select(encoder, val, 2, "~/chosen.csv")
    assert [path.name for path in tmp_path.iterdir()] == ["home"]


def test_a_small_photo_is_drawn_large_and_no_name_covers_its_mask():
    structures = pytest.importorskip("mmseg.structures")
    mask = torch.zeros(1, 64, 80)
    mask[:, 40:44, 50:54] = 1
    sample = structures.SegDataSample(pred_sem_seg=PixelData(data=mask))
    answer = Prediction(0, (80, 64), np.zeros((64, 80, 3), np.uint8), sample)
    drawn = TASKS["segment"](["wall", "crack"]).draw(answer)
    assert drawn.size == (640, 512)
    assert drawn.crop((0, 100, 640, 512)).getbbox() == (400, 220, 432, 252)
    assert drawn.crop((0, 0, 640, 100)).getbbox()  # the legend


def detected(boxes, **more):
    boxes, ones = torch.tensor(boxes).float(), torch.ones(len(boxes))
    found = InstanceData(bboxes=boxes, labels=0 * ones.long(), **{"scores": ones} | more)
    sample = pytest.importorskip("mmdet.structures").DetDataSample(pred_instances=found)
    return Prediction(0, (80, 64), np.zeros((64, 80, 3), np.uint8), sample)


def test_boxes_and_masks_grow_with_a_small_photo():
    masks = torch.zeros(2, 64, 80, dtype=torch.bool)
    masks[0, 20:50, 10:60] = True
    boxes, task = [[10, 20, 60, 50], [0, 0, 9, 9]], TASKS["detect"](["a"])
    answer = detected(boxes, masks=masks, scores=torch.tensor([0.9, 0.1]))
    for truth in (None, {"instances": [{"bbox": boxes[0], "bbox_label": 0}]}):
        assert task.draw(answer, truth).getbbox() == pytest.approx((80, 160, 480, 400), abs=3)
    assert answer.data_sample.pred_instances.bboxes.tolist() == boxes
    assert not task.draw(detected(boxes, masks=masks, scores=torch.zeros(2))).getbbox()


def test_the_confusion_matrix_counts_all_boxes_of_a_crowded_photo():
    boxes = [[x, y, x + 4, y + 4] for x in range(0, 60, 5) for y in range(0, 50, 5)]
    truth = {"instances": [{"bbox": box, "bbox_label": 0, "ignore_flag": 0} for box in boxes]}
    confusion = TASKS["detect"](["a"]).score([detected(boxes)], [truth]).confusion
    assert confusion.tolist() == [[120, 0], [0, 0]]


def test_a_benchmark_config_names_some_of_cocos_classes_in_the_files_order(tmp_path):
    pytest.importorskip("mmdet")

    def fitted(**splits):
        config = {"model": {"num_classes": 80}}
        for split, names in splits.items():
            content = {"categories": [{"name": name} for name in names], "annotations": []}
            file = labelled.write(tmp_path / f"{split}.json", json.dumps(content))
            config[f"{split}_dataloader"] = {"dataset": dict(type="CocoDataset", ann_file=file)}
        fit_to_labels(config := Config(config))
        return config.val_dataloader.dataset.metainfo["classes"]

    assert fitted(train=["dog", "car"], val=["dog", "car"])[:3] == ("dog", "car", "person")
    with pytest.raises(UserError, match=r"val\.json must list the categories"):
        fitted(train=["rust", "dent"], val=["dent", "rust"])


def test_the_report_gives_millions_of_pixels_in_percent(monkeypatch):
    monkeypatch.setattr(task_report, "svg", lambda figure, _, **options: figure)
    figure = task_report._confusion(torch.tensor([[9_900_000, 100_000], [10, 30]]), ["a", "b"])
    assert [text.get_text() for text in figure.axes[0].texts] == ["99", "1", "25", "75"]
