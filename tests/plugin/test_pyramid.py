"""`CMTMAEPyramid` in ResNet-50's place, in mmdet's and mmseg's own configs and scripts."""

import runpy
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mmengine.config import Config
from mmengine.runner import Runner
from PIL import Image
from torch.testing import assert_close
from torchvision.models import resnet18
from torchvision.models.feature_extraction import create_feature_extractor

from cmtmae_mm import UserError, load_encoder
from cmtmae_mm.data.pipelines import sections, type_name
from cmtmae_mm.models import CMTMAEViT
from cmtmae_mm.models.pyramid import CMTMAEPyramid
from cmtmae_mm.weights.encoder_file import read_encoder, write_encoder
from cmtmae_mm.weights.spec import EncoderWeights
from tests.benchmarks.shapes import make_shapes
from tests.support import ARCH, ROOT, assert_same_bits, perturb

mmdet, mmseg = pytest.importorskip("mmdet"), pytest.importorskip("mmseg")
SNIPPETS = [ROOT / f"docs/examples/{name}.py" for name in ("pyramid", "pyramid_optimiser")]
MEAN, STD, NARROW = (0.5, 0.4, 0.3), (0.2, 0.3, 0.4), (8, 8, 8, 8)
STOCK = {
    "faster-rcnn": (mmdet, "faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py"),
    "retinanet": (mmdet, "retinanet/retinanet_r50_fpn_1x_coco.py"),
    "retinanet-caffe": (mmdet, "retinanet/retinanet_r50-caffe_fpn_1x_coco.py"),  # BGR, not scaled
    "detr": (mmdet, "detr/detr_r50_8xb2-150e_coco.py"),
    "upernet": (mmseg, "upernet/upernet_r50_4xb4-80k_ade20k-512x512.py"),
    "deeplab": (mmseg, "deeplabv3plus/deeplabv3plus_r50-d8_4xb4-80k_ade20k-512x512.py"),
}


def write_vit(folder, patch):
    torch.manual_seed(0)
    vit = perturb(CMTMAEViT(ARCH | dict(num_layers=4, layer_scale=True), 4 * patch, patch))
    file = folder / f"vit{patch}.safetensors"
    write_encoder(file, EncoderWeights(vit.spec(MEAN, STD), vit.state_dict()))
    return str(file)


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoders")
    return {patch: write_vit(folder, patch) for patch in (8, 14, 16)}


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    return make_shapes(tmp_path_factory.mktemp("shapes"))


def stock_config(name, encoder, data, folder, snippets=SNIPPETS[:1]):
    """The stock config with the manual's snippets. Only its data and its length change besides."""
    library, base = STOCK[name]
    text = "".join(snippet.read_text() for snippet in snippets)
    text = text.replace("run/encoder.safetensors", encoder)
    file = folder / "config.py"
    file.write_text(f"_base_ = '{library.__name__}::{base}'\n{text}")
    config = Config.fromfile(file)
    if name == "detr":
        config.model.backbone.out_indices = (3,)
    for split in ("train", "val", "test"):
        loader = config[f"{split}_dataloader"]
        loader.update(num_workers=0, persistent_workers=False, batch_size=1 + (split == "train"))
        loader.dataset.data_root = str(data)
        for step in sections(loader.dataset.pipeline):
            sizes = {"scale": (75, 53), "scales": [(75, 53)], "crop_size": (40, 40)}
            step.update({key: size for key, size in sizes.items() if key in step})
    if library is mmdet:
        for evaluator in (config.val_evaluator, config.test_evaluator):
            evaluator.ann_file = str(data / "annotations/instances_val2017.json")
        config.train_dataloader.dataset.indices = 2
        config.train_cfg.max_epochs = 1
    else:
        config.model.data_preprocessor.size = (40, 40)
        config.train_cfg.update(max_iters=1, val_interval=1)
    config.val_dataloader.dataset.indices = 1
    config.default_hooks.checkpoint = None
    config.work_dir = str(folder / "run")
    return config


def test_the_manual_shows_the_snippets_that_run():
    page = (ROOT / "docs/downstream.md").read_text()
    assert all(snippet.read_text() in page for snippet in SNIPPETS)


@pytest.fixture(scope="module")
def resnet_maps():
    with torch.device("meta"):
        layers = [f"layer{number}" for number in (1, 2, 3, 4)]
        return create_feature_extractor(resnet18().eval(), layers)


@settings(max_examples=12)
@given(st.sampled_from([8, 14, 16]), st.integers(1, 100), st.integers(1, 100))
def test_its_maps_have_a_resnets_sizes(encoders, resnet_maps, patch, height, width):
    images = torch.randn(1, 3, height, width)
    maps = CMTMAEPyramid(encoders[patch], (64, 128, 256, 512))(images)
    expected = resnet_maps(images.to("meta")).values()
    assert [level.shape for level in maps] == [level.shape for level in expected]


@pytest.mark.parametrize("indices", [(3,), (1, 2), (0,)])
def test_the_last_map_alone_reaches_every_parameter(encoders, indices):
    backbone = CMTMAEPyramid(encoders[14], NARROW, indices)
    maps = backbone(torch.randn(1, 3, 64, 64))
    assert [level.shape[-1] for level in maps] == [16 >> index for index in indices]
    maps[-1].sum().backward()
    assert all(p.grad is not None for p in backbone.parameters() if p.requires_grad)


@pytest.mark.parametrize(
    ("name", "patch"),
    [("faster-rcnn", 14), ("retinanet", 8), ("detr", 16), ("upernet", 8), ("deeplab", 14)],
)
def test_a_stock_model_trains_and_validates_under_its_own_script(
    name, patch, encoders, shapes, tmp_path, monkeypatch
):
    snippets = SNIPPETS if patch == 8 else SNIPPETS[:1]
    stock_config(name, encoders[patch], shapes, tmp_path, snippets).dump(tmp_path / "small.py")
    runners, train = [], Runner.train
    monkeypatch.setattr(Runner, "train", lambda self: runners.append(self) or train(self))
    monkeypatch.setattr(sys, "argv", ["train.py", str(tmp_path / "small.py")])
    library, _ = STOCK[name]
    runpy.run_path(str(Path(library.__file__).parent / ".mim/tools/train.py"), run_name="__main__")
    (runner,) = runners
    assert runner.message_hub.get_scalar("val/time").current() > 0
    start, end = read_encoder(encoders[patch]).state, runner.model.backbone.state_dict()
    name = "layers.0.attn.qkv.weight"
    assert 0 < (end[name] - start[name]).norm() < 0.1 * start[name].norm()


@pytest.mark.parametrize("name", ["retinanet", "retinanet-caffe"])
def test_the_vit_gets_its_own_colours_in_a_run_and_from_its_checkpoint(name, shapes, tmp_path):
    from mmdet.apis import inference_detector, init_detector

    encoder = write_vit(tmp_path, 16)
    config = stock_config(name, encoder, shapes, tmp_path)
    config.default_hooks.checkpoint = dict(type="CheckpointHook", save_optimizer=False)
    config.val_cfg = config.val_dataloader = config.val_evaluator = None
    config.model.backbone.out_channels = config.model.neck.in_channels = list(NARROW)
    config.optim_wrapper.optimizer.lr = 0
    for step in sections(config.test_dataloader):
        step.update({"scale": (32, 32)} if type_name(step) == "Resize" else {})
    Runner.from_cfg(config).train()
    checkpoint = tmp_path / "run/epoch_1.pth"
    assert_same_bits(load_encoder(checkpoint).state_dict(), load_encoder(encoder).state_dict())
    assert load_encoder(checkpoint).spec.mean == MEAN

    Path(encoder).unlink()  # the saved config and the checkpoint are enough
    model = init_detector(str(tmp_path / "run/config.py"), str(checkpoint), "coco", "cpu")
    seen = []
    model.backbone.patch_embed.projection.register_forward_pre_hook(lambda _, x: seen.append(x[0]))
    Image.new("RGB", (32, 32), (255, 51, 0)).save(tmp_path / "orange.png")
    inference_detector(model, str(tmp_path / "orange.png"))
    expected = (np.array([1, 0.2, 0]) - MEAN) / STD
    assert_close(seen[0].mean((0, 2, 3)), torch.tensor(expected).float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("mean", "order"),
    [([124, 116, 104], [0, 1, 2]), ([104, 116, 124], [2, 1, 0]), ([128] * 3, None)],
)
def test_behind_an_unknown_loader_the_mean_shows_the_colours(
    encoders, shapes, tmp_path, mean, order
):
    config = stock_config("upernet", encoders[8], shapes, tmp_path)
    config.model.data_preprocessor.update(bgr_to_rgb=False, mean=mean)
    config.val_dataloader.dataset.pipeline[0] = dict(type="LoadSingleRSImageFromFile")
    config.model.decode_head.channels = 8
    runner = Runner.from_cfg(config)
    with nullcontext() if order else pytest.raises(UserError, match="RGB or BGR"):
        runner.call_hook("before_val")
        assert runner.model.backbone.pyramid.inputs.order.tolist() == order


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (dict(encoder=None), "encoder=ENCODER"),
        (dict(init_cfg=dict(type="Pretrained", checkpoint="other")), "no init_cfg"),
        (dict(pretrained="mine.pth"), "as the backbone's `encoder`"),
        (dict(out_channels=[256]), "one for each of the 4"),
        (dict(out_indices=(4,)), "from 0 to 3"),
        (dict(encoder="absent.safetensors"), "absent.safetensors"),
    ],
)
def test_what_it_cannot_obey_is_refused(encoders, options, cause):
    with pytest.raises(UserError, match=cause):
        CMTMAEPyramid(**dict(encoder=encoders[8]) | options)
