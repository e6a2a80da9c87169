"""`cmtmae transfer`, with every benchmark cut to two steps."""

import json
import re
import shutil
from dataclasses import replace
from importlib import import_module

import pytest
import torch

from cmtmae_mm.benchmarks.configs import benchmark_config
from cmtmae_mm.benchmarks.scores import ScoresHook, markdown_table
from cmtmae_mm.models import CMTMAEViT
from cmtmae_mm.weights.encoder_file import read_encoder, write_encoder
from cmtmae_mm.weights.spec import EncoderSpec, EncoderWeights
from tests.benchmarks.shapes import make_shapes
from tests.benchmarks.tiny_configs import FOUR_BLOCKS, class_folders

pytest.importorskip("mmdet")
pytest.importorskip("mmseg")
transferring = import_module("cmtmae_mm.benchmarks.transfer")


@pytest.fixture
def data(davis, tmp_path, monkeypatch):
    monkeypatch.setattr("cmtmae_mm.evaluation.davis.propagation.SHORT_SIDE", 96)
    class_folders(tmp_path / "imagenet", ["dark", "grey", "light"])
    shutil.copytree(make_shapes(tmp_path / "coco"), tmp_path / "ade/ADEChallengeData2016")
    return tmp_path


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    def shortened(*arguments):
        config = benchmark_config(*arguments)
        config.train_dataloader.batch_size = 2
        config.train_cfg["max_iters" if "max_iters" in config.train_cfg else "max_epochs"] = 2
        config.default_hooks.checkpoint.interval = 1
        if "rpn_head" in config.model:
            config.model.train_cfg.rcnn.sampler.num = config.model.test_cfg.rpn.max_per_img = 4
            config.model.test_cfg.rcnn.update(score_thr=0.0, max_per_img=2)
            config.train_dataloader.dataset.pipeline[3].scale = (56, 56)
            config.val_dataloader.dataset.pipeline[1].scale = (56, 56)
        return config

    monkeypatch.setattr(transferring, "benchmark_config", shortened)


def encoder_file(path, patch, seed=0):
    torch.manual_seed(seed)
    vit = CMTMAEViT(FOUR_BLOCKS, 4 * patch, patch)
    write_encoder(path, EncoderWeights(vit.spec((0.5,) * 3, (0.5,) * 3), vit.state_dict()))
    return path


def test_every_task_gives_the_figures_of_its_own_command(cmtmae, data):
    encoder = encoder_file(data / "a.safetensors", 14)
    out = cmtmae("transfer", encoder, "--data", data, "--work-dir", data / "out", "--json")
    scores = json.loads(out)[str(encoder)]
    assert list(scores) == ["linear", "finetune", "box_ap", "mask_ap", "miou", "davis"]
    (folder,) = (data / "out").glob("*/")
    for task, key, metric in (("linear", "linear", "accuracy/top1"), ("segment", "miou", "mIoU")):
        results = data / f"{task}.json"
        cmtmae("test", folder / f"{task}.py", folder / task, "--out", results)
        assert scores[key] == pytest.approx(json.loads(results.read_text())[metric])
    davis = json.loads(cmtmae("davis", encoder, data / "DAVIS", "-o", data / "masks", "--json"))
    assert scores["davis"] == pytest.approx(100 * davis["J&F"])
    text = (data / "out/table.md").read_text()
    assert " | ".join(f"{value:.1f}" for value in scores.values()) in text
    assert "| The paper's CMT-MAE ViT-B | 79.8 | 85.7 | 52.8 | 45.7 | 52.9 | 57.6 |" in text


def test_a_stopped_run_goes_on_and_finished_work_is_kept(cmtmae, refused, data, monkeypatch):
    encoders = [encoder_file(data / f"{seed}.safetensors", 8, seed) for seed in (0, 1)]
    command = "transfer", *encoders, "--data", data, "--tasks", "linear", "--json", "--work-dir"
    expected = cmtmae(*command, data / "unbroken")
    with monkeypatch.context() as patch:  # after the last checkpoint, and before its scores
        patch.setattr(ScoresHook, "_scores", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            cmtmae(*command, data / "out")
    saved = {file: file.stat().st_mtime_ns for file in data.glob("out/*/linear/*.pth")}
    assert len(saved) == 2
    assert cmtmae(*command, data / "out") == expected
    assert saved == {file: file.stat().st_mtime_ns for file in saved}

    monkeypatch.setattr(transferring, "train", lambda *_: 1 / 0)
    assert cmtmae(*command, data / "out") == expected
    assert "--devices was 1 and is now 2" in refused(*command, data / "out", "--devices", 2)
    (data / "imagenet/val/dark/0.png").unlink()
    assert re.search("6 val images .* is now .* 5 val images", refused(*command, data / "out"))
    encoder_file(encoders[0], 8, seed=2)  # other weights under the same name need new scores
    shutil.copy(data / "imagenet/val/dark/1.png", data / "imagenet/val/dark/0.png")
    with pytest.raises(ZeroDivisionError):
        cmtmae(*command, data / "out")


@pytest.mark.parametrize(
    ("task", "pattern"),
    [("linear", "imagenet/*/dark"), ("davis", "DAVIS/*/480p/squares")],
)
def test_scores_follow_moved_data_and_not_other_data_of_its_size(
    cmtmae, refused, data, tmp_path_factory, monkeypatch, task, pattern
):
    encoder = encoder_file(data / "a.safetensors", 8)
    moved = shutil.copytree(data, tmp_path_factory.mktemp("moved") / "data")
    command = "transfer", encoder, "--tasks", task, "--json", "--work-dir", data / "out", "--data"
    expected = cmtmae(*command, data)
    monkeypatch.setattr(transferring.TransferFolder, "_run_job", lambda *_: 1 / 0)
    assert cmtmae(*command, moved) == expected
    for folder in list(moved.glob(pattern)):
        folder.rename(folder.with_name("other"))
    videos = moved / "DAVIS/ImageSets/2017/val.txt"
    videos.write_text(videos.read_text().replace("squares", "other"))
    assert f"the data of {task} was" in refused(*command, moved)


def test_every_missing_data_set_is_named_at_once(refused, data):
    for name in ("imagenet", "DAVIS"):
        shutil.rmtree(data / name)
    command = "transfer", encoder_file(data / "a.safetensors", 8), "--work-dir", data / "out"
    message = refused(*command, "--tasks", "linear", "davis", "--data", data)
    assert str(data / "imagenet") in message
    assert str(data / "DAVIS") in message


def test_the_same_tensors_are_another_encoder_with_other_heads_or_normalisation(cmtmae, data):
    spec, state = read_encoder(encoder_file(data / "a.safetensors", 16))
    changes = {"copy": {}, "heads": dict(heads=4), "mean": dict(mean=(0.4,) * 3)}
    changes["std"] = dict(std=(0.4,) * 3)
    for name, change in changes.items():
        write_encoder(data / f"{name}.safetensors", EncoderWeights(replace(spec, **change), state))
    encoders = sorted(data.glob("*.safetensors"))
    cmtmae("transfer", *encoders, "--data", data, "--tasks", "davis", "--work-dir", data / "out")
    folders = [folder for folder in (data / "out").iterdir() if folder.is_dir()]
    assert sorted(folder.name.split("-")[-3] for folder in folders) == ["a", "heads", "mean", "std"]


@pytest.mark.parametrize(
    "missing", ["coco/val2017/1.jpg", "ade", "DAVIS/Annotations/480p/squares/00003.png"]
)
def test_all_data_is_checked_before_any_training(refused, data, missing):
    shutil.move(data / missing, data / "gone")
    encoder = encoder_file(data / "a.safetensors", 8)
    assert missing in refused("transfer", encoder, "--data", data, "--work-dir", data / "out")
    assert not list(data.glob("out/*/linear*"))


def test_a_small_encoder_gets_vit_bs_recipe_at_the_published_batch(data):
    small = EncoderSpec(384, 12, 6, 1536, 14, (16, 16))
    linear, detect, segment = (
        benchmark_config(task, "x", small, data, devices=2)
        for task in ("linear", "detect", "segment")
    )
    assert (linear.model.backbone.img_size, linear.model.head.in_channels) == (224, 384)
    assert (
        2 * linear.train_dataloader.batch_size * linear.optim_wrapper.accumulative_counts == 16384
    )
    assert 2 * detect.train_dataloader.batch_size * detect.train_cfg.max_iters == 64 * 184_375
    assert detect.model.backbone.img_size == 64 * 14
    assert detect.model.rpn_head.anchor_generator.strides == [3.5, 7, 14, 28, 56]
    assert detect.model.roi_head.mask_roi_extractor.finest_scale == 14 * 3.5
    assert detect.val_dataloader.dataset.pipeline[1].scale == (896, 896)
    assert segment.model.decode_head.in_channels == [384] * 4
    assert segment.model.test_cfg.crop_size == (32 * 14, 32 * 14)
    huge = benchmark_config("segment", "x", EncoderSpec(1280, 32, 16, 5120, 16, (14, 14)), data, 8)
    assert huge.model.backbone.out_indices == [10, 15, 21, 31]


def test_a_batch_that_the_data_cannot_fill_is_refused(refused, data, monkeypatch):
    monkeypatch.setattr(transferring, "benchmark_config", benchmark_config)
    encoder = encoder_file(data / "a.safetensors", 8)
    message = refused("transfer", encoder, "--data", data, "--work-dir", data / "out")
    assert "64 images at once" in message


def test_an_encoders_name_stays_text():
    row = markdown_table([("a|b\n*c*", {"miou": 1.0})]).splitlines()[2]
    assert row == r"| a\|b \*c\* |  |  |  |  | 1.0 |  |"
