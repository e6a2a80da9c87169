"""The benchmarks and the commands for labelled photos, on a card."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.hooks import Hook

import cmtmae_mm
from cmtmae_mm.engine.config import load_config
from cmtmae_mm.engine.launch import build_runner
from cmtmae_mm.finetuning.hooks import FinetuneHook
from cmtmae_mm.models import CMTMAEViT
from cmtmae_mm.models.encoder import load_encoder
from cmtmae_mm.tasks import TASKS
from cmtmae_mm.weights.encoder_file import write_encoder
from cmtmae_mm.weights.spec import IMAGENET_MEAN, IMAGENET_STD, EncoderWeights
from tests.benchmarks.shapes import make_shapes
from tests.benchmarks.tiny_configs import FOUR_BLOCKS, WIDTH
from tests.finetuning import labelled
from tests.forks import on_two_nodes

pytestmark = pytest.mark.gpu

CLASSIFIER = {
    "train_cfg.max_epochs": 1,
    "model.head.in_channels": WIDTH,
    "model.backbone.img_size": 32,
    "train_dataloader.dataset.pipeline.1.scale": 32,
    "val_dataloader.dataset.pipeline.2.crop_size": 32,
}
HEADS = [f"model.roi_head.{name}_head" for name in ("bbox", "mask")]
STRIDES = [2, 4, 8, 16, 32]  # for patches of 8
EXTRACTOR = dict(out_channels=8, featmap_strides=STRIDES[:4])
BENCHMARKS = {
    "linear_vit-b_in1k": CLASSIFIER | {"model.neck.input_features": WIDTH},
    "finetune_vit-b_in1k": CLASSIFIER,
    "mask-rcnn_vit-b_coco": {
        "model.backbone": dict(img_size=64, global_blocks=[3], window_size=3),
        "model.data_preprocessor.pad_size_divisor": 64,
        "model.neck": dict(in_channels=WIDTH, out_channels=8),
        "model.rpn_head": dict(in_channels=8, feat_channels=8),
        "model.rpn_head.anchor_generator.strides": STRIDES,
        **{f"model.roi_head.{name}_roi_extractor": EXTRACTOR for name in ("bbox", "mask")},
        **{head: dict(in_channels=8, conv_out_channels=8) for head in HEADS},
        "model.train_cfg.rcnn.sampler.num": 16,
        "model.test_cfg": dict(rpn=dict(max_per_img=8), rcnn=dict(score_thr=0.0, max_per_img=4)),
        "train_dataloader.dataset.pipeline.3": dict(scale=(64, 64), ratio_range=(0.8, 1.0)),
        "val_dataloader.dataset.pipeline.1.scale": (64, 64),
        "train_cfg.max_iters": 2,
    },
    "upernet_vit-b_ade20k": {
        "model.backbone": dict(img_size=64, out_indices=[0, 1, 2, 3]),
        "model.data_preprocessor.size": (64, 64),
        "model.neck": dict(embed_dim=WIDTH),
        "model.decode_head": dict(in_channels=[WIDTH] * 4, channels=8),
        "model.auxiliary_head": dict(in_channels=WIDTH, channels=8),
        "model.test_cfg": dict(crop_size=(64, 64), stride=(64, 64)),
        "train_dataloader.dataset.pipeline.2.scale": (128, 64),
        "train_dataloader.dataset.pipeline.3.crop_size": (64, 64),
        "val_dataloader.dataset.pipeline.1.scale": (128, 64),
        "train_cfg.max_iters": 2,
    },
}
WRITERS = {
    "classify": labelled.as_classes,
    "segment": labelled.as_masks,
    "detect": labelled.as_coco,
}


@pytest.fixture(scope="module")
def data(photos, tmp_path_factory):
    """In the layouts of ImageNet, COCO and ADE20K at once. Each fork finds the packages loaded."""
    root = make_shapes(tmp_path_factory.mktemp("data"))
    for split in ("train", "val"):
        (root / split).symlink_to(photos)
    for module in ("mmdet.models", "mmseg.models"):
        pytest.importorskip(module)
    return root


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    torch.manual_seed(0)
    vit = CMTMAEViT(FOUR_BLOCKS, 32, 8)
    path = tmp_path_factory.mktemp("encoder") / "tiny.safetensors"
    write_encoder(path, EncoderWeights(vit.spec(IMAGENET_MEAN, IMAGENET_STD), vit.state_dict()))
    return path


def benchmark(name, data, encoder, folder):
    options = {
        "data_root": str(data),
        "work_dir": str(folder),
        "model.backbone.init_cfg.checkpoint": str(encoder),
        "train_dataloader.batch_size": 4 if "in1k" in name else 2,
        **{f"{split}_dataloader.num_workers": 0 for split in ("train", "val")},
    }
    config = load_config(f"benchmarks/{name}.py", options)
    config.model.backbone.update(arch=FOUR_BLOCKS, patch_size=8)
    for key, value in BENCHMARKS[name].items():
        config.merge_from_dict({key: value})
    return config


class Observer(Hook):
    """Keeps the weights that training starts from, and what validation predicts and scores."""

    def before_train(self, runner):
        parameters = runner.bare_model.named_parameters()
        self.start = {name: parameter.detach().clone() for name, parameter in parameters}

    def before_val_epoch(self, runner):
        self.samples = []

    def after_val_iter(self, runner, batch_idx, data_batch, outputs):
        self.samples += outputs

    def after_val_epoch(self, runner, metrics):
        self.metrics = {key: value for key, value in metrics.items() if "time" not in key}


def train_and_score(config):
    runner = build_runner(config)
    seen = Observer()
    runner.register_hook(seen)
    runner.train()
    end = dict(runner.bare_model.named_parameters())
    assert all(value.is_cuda and value.isfinite().all() for value in end.values())
    assert runner.optim_wrapper.grad_norm > 0  # or weight decay alone has moved them
    moved = [name for name in end if not torch.equal(end[name], seen.start[name])]
    assert any("head" in name for name in moved)
    is_frozen = config.model.backbone.get("frozen", False)
    assert any(name.startswith("backbone.") for name in moved) != is_frozen
    return runner, seen


def percent_equal(predicted, true):
    return 100 * float((torch.cat(predicted) == torch.cat(true)).float().mean())


@pytest.mark.parametrize("name", BENCHMARKS)
def test_a_benchmark_trains_and_is_scored(name, data, encoder, tmp_path):
    runner, seen = train_and_score(benchmark(name, data, encoder, tmp_path))
    assert len(seen.samples) == len(runner.val_dataloader.dataset)
    if "in1k" in name:
        predicted = [sample.pred_score.argmax(0, keepdim=True) for sample in seen.samples]
        true = [sample.gt_label for sample in seen.samples]
        assert seen.metrics["accuracy/top1"] == pytest.approx(percent_equal(predicted, true))
    elif "ade20k" in name:
        predicted = [sample.pred_sem_seg.data for sample in seen.samples]
        true = [sample.gt_sem_seg.data for sample in seen.samples]
        assert seen.metrics["aAcc"] == pytest.approx(percent_equal(predicted, true), abs=0.01)
    else:  # two steps find no object, but each photo has masks to score, at its own size
        assert [sample.pred_instances.masks.shape for sample in seen.samples] == [(4, 96, 128)] * 2
        assert 0 <= seen.metrics["coco/segm_mAP"] <= 1


@pytest.mark.gpu(only="simulated")
@pytest.mark.parametrize(
    "name", ["linear_vit-b_in1k", "mask-rcnn_vit-b_coco", "upernet_vit-b_ade20k"]
)
def test_nodes_with_their_own_checkouts_gather_a_benchmarks_metrics(
    name, data, encoder, tmp_path, on_card
):
    def node(rank):
        checkout = tmp_path / f"node{rank}"
        checkout.mkdir()
        os.chdir(checkout)
        config = benchmark(name, data, encoder, tmp_path / "run")
        config.launcher = "pytorch"
        runner, seen = train_and_score(config)
        return {
            "metrics": {key: float(value) for key, value in seen.metrics.items()},
            "sums": [float(value.double().sum()) for value in runner.model.state_dict().values()],
            "files": list(checkout.iterdir()),
        }

    first, second = on_two_nodes(on_card(node))
    assert first == second
    assert first["metrics"]
    assert not first["files"]


@pytest.mark.parametrize("task", WRITERS)
def test_finetune_predict_and_export(task, data, encoder, tmp_path, cmtmae, monkeypatch):
    def note_tf32(hook, runner):
        tf32.append(torch.backends.cuda.matmul.allow_tf32)
        before_train_epoch(hook, runner)

    tf32 = []
    before_train_epoch = FinetuneHook.before_train_epoch
    monkeypatch.setattr(FinetuneHook, "before_train_epoch", note_tf32)
    monkeypatch.setattr(TASKS[task], "on_gpu", TASKS[task].on_gpu._replace(head_width=16))
    labels = WRITERS[task](tmp_path / "labels", labelled.scenes(4))
    val = WRITERS[task](tmp_path / "val", labelled.scenes(2, 1))
    model = tmp_path / "model"
    options = dict(work_dir=model, epochs=1, batch_size=2, image_size=32)
    cmtmae_mm.finetune(task, encoder, labels, val, **options)
    assert (tf32, torch.backends.cuda.matmul.allow_tf32) == ([True], False)
    photo = labelled.save(labelled.draw(labelled.scenes(1)["p00"]), tmp_path / "new/photo.png")
    answers = cmtmae_mm.predict(model, photo, tmp_path / "answers", show=True)
    assert Path(answers).exists()
    assert len(list((tmp_path / "answers/shown").iterdir())) == 1
    if task == "classify":
        assert cmtmae_mm.export(model, "timm", tmp_path / "timm") < 1e-4


@pytest.mark.parametrize("task", ["classify", "segment"])
def test_select_teach_and_serve(task, data, encoder, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(
        TASKS[task], "on_gpu", TASKS[task].on_gpu._replace(head_width=16, patches=16)
    )
    chosen = cmtmae_mm.select(encoder, photos, 2, tmp_path / "chosen.csv")
    assert sorted(photo.parent.name for photo in chosen) == ["astronaut", "cat"]

    labels = WRITERS[task](tmp_path / "labels", labelled.scenes(4))
    val = WRITERS[task](tmp_path / "val", labelled.scenes(2, 1))
    model = tmp_path / "model"
    options = dict(unlabelled=chosen, teacher=encoder, epochs=1, image_size=32, work_dir=model)
    tile = 64 if task == "segment" else None
    figures = cmtmae_mm.finetune(task, encoder, labels, val, tile=tile, **options)
    teachers_figures = cmtmae_mm.evaluate(model / "teacher/model.safetensors", val)
    assert figures["teacher"] == pytest.approx(teachers_figures[figures["verdict"]["figure"]])
    taught_on = json.loads((model / "taught/labels/train.json").read_text())["data_list"]
    assert set(chosen) <= {Path(sample["img_path"]) for sample in taught_on}

    served = cmtmae_mm.load_model(model)
    assert next(served.network.parameters()).is_cuda
    on_card = served(chosen)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for result, on_cpu in zip(on_card, cmtmae_mm.load_model(model)(chosen), strict=True):
        if task == "classify":
            assert result.probabilities == pytest.approx(on_cpu.probabilities, abs=0.01)
        else:
            assert np.mean(result.mask == on_cpu.mask) > 0.99


def test_an_encoders_commands_give_the_cpus_results(
    encoder, photos, davis, tmp_path, cmtmae, monkeypatch
):
    monkeypatch.setattr("cmtmae_mm.evaluation.davis.propagation.SHORT_SIDE", 96)

    def results(name):
        scores = json.loads(cmtmae("davis", encoder, davis, "-o", tmp_path / name, "--json"))
        probed = cmtmae_mm.probe(encoder, photos, photos)
        return (
            scores["J&F"],
            probed["knn_standardised"],
            cmtmae_mm.embed(encoder, photos, standardise=photos),
        )

    on_card = results("card")
    assert cmtmae_mm.export(load_encoder(encoder).cuda(), "timm", tmp_path / "timm") < 1e-4
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for result, expected in zip(on_card, results("cpu"), strict=True):
        np.testing.assert_allclose(result, expected, atol=0.01)
