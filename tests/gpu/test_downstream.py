import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch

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
from tests.finetuning import labelled
from tests.forks import on_two_nodes
from tests.support import ARCH

pytestmark = pytest.mark.gpu

WIDTH, DEEPER = ARCH["embed_dims"], ARCH | dict(num_layers=4)  # UPerNet reads four blocks
CLASSIFIER = {"train_cfg.max_epochs": 1, "model.head.in_channels": WIDTH}
CLASSIFIER |= {"model.backbone.img_size": 32, "train_dataloader.dataset.pipeline.1.scale": 32}
CLASSIFIER |= {"val_dataloader.dataset.pipeline.2.crop_size": 32}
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
METRICS = {"linear": "accuracy/top1", "finetune": "accuracy/top1", "upernet": "aAcc"}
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
    vit, path = CMTMAEViT(DEEPER, 32, 8), tmp_path_factory.mktemp("encoder") / "tiny.safetensors"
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
    config.model.backbone.update(arch=DEEPER, patch_size=8)
    for key, value in BENCHMARKS[name].items():
        config.merge_from_dict({key: value})
    return config


def train_and_score(config):
    runner = build_runner(config)
    before = {name: value.clone() for name, value in runner.bare_model.named_parameters()}
    runner.train()
    after = dict(runner.bare_model.named_parameters())
    assert all(value.is_cuda and value.isfinite().all() for value in after.values())
    assert any(not torch.equal(after[name], before[name]) for name in after if "head" in name)
    return runner, runner.val_loop.run()


@pytest.mark.parametrize("name", BENCHMARKS)
def test_a_benchmark_trains_and_is_scored(name, data, encoder, tmp_path):
    _, metrics = train_and_score(benchmark(name, data, encoder, tmp_path))
    assert 0 <= metrics[METRICS.get(name.partition("_")[0], "coco/segm_mAP")] <= 100


@pytest.mark.gpu(only="simulated")
@pytest.mark.parametrize(
    "name", ["linear_vit-b_in1k", "mask-rcnn_vit-b_coco", "upernet_vit-b_ade20k"]
)
def test_nodes_with_their_own_checkouts_gather_a_benchmarks_metrics(
    name, data, encoder, tmp_path, on_card
):
    def node(rank):
        (checkout := tmp_path / f"node{rank}").mkdir()
        os.chdir(checkout)
        config = benchmark(name, data, encoder, tmp_path / "run")
        config.launcher = "pytorch"
        runner, metrics = train_and_score(config)
        sums = [float(value.double().sum()) for value in runner.model.state_dict().values()]
        return {key: float(value) for key, value in metrics.items()}, sums, list(checkout.iterdir())

    first, second = on_two_nodes(on_card(node))
    assert first[0]
    assert first == second == (*first[:2], [])


@pytest.mark.parametrize("task", WRITERS)
def test_finetune_predict_and_export(task, data, encoder, tmp_path, cmtmae, monkeypatch):
    tf32, hook = [], FinetuneHook.before_train_epoch
    monkeypatch.setattr(
        FinetuneHook,
        "before_train_epoch",
        lambda *args: hook(*args) or tf32.append(torch.backends.cuda.matmul.allow_tf32),
    )
    monkeypatch.setattr(TASKS[task], "on_gpu", TASKS[task].on_gpu._replace(head_width=16))
    labels, model = WRITERS[task](tmp_path / "labels", labelled.scenes(4)), tmp_path / "model"
    options = dict(work_dir=model, epochs=1, batch_size=2, image_size=32)
    cmtmae_mm.finetune(
        task, encoder, labels, WRITERS[task](tmp_path / "val", labelled.scenes(2, 1)), **options
    )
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
    labels, model = WRITERS[task](tmp_path / "labels", labelled.scenes(4)), tmp_path / "model"
    chosen = cmtmae_mm.select(encoder, photos, 2, tmp_path / "chosen.csv")
    options = dict(unlabelled=chosen, teacher=encoder, epochs=1, image_size=32, work_dir=model)
    figures = cmtmae_mm.finetune(
        task, encoder, labels, tile=64 if task == "segment" else None, **options
    )
    assert figures["teacher"] >= 0
    assert next((served := cmtmae_mm.load_model(model)).network.parameters()).is_cuda
    assert len(served(chosen)) == 2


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
    for found, expected in zip(on_card, results("cpu"), strict=True):
        np.testing.assert_allclose(found, expected, atol=0.01)
