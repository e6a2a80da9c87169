"""A whole model's checkpoint, loaded at another input size."""

import mmpretrain
import pytest
import torch
from mmengine.runner import load_checkpoint
from mmpretrain.registry import MODELS
from torch.testing import assert_close

from cmtmae_mm import UserError
from cmtmae_mm.engine.config import load_config
from cmtmae_mm.engine.launch import build_runner
from cmtmae_mm.models import CMTMAEViT
from cmtmae_mm.models.loading import load_whole_model
from cmtmae_mm.weights.checkpoints import read_checkpoint
from cmtmae_mm.weights.encoder_file import read_encoder
from tests.support import ARCH
from tests.weights.other_projects import NARROW_HEADS, assert_tokens, save_stock, sharpened


def classifier(size, kind="CMTMAEViT", classes=2, **options):
    backbone = dict(type=kind, arch=ARCH, img_size=size, patch_size=8, out_type="avg_featmap")
    head = dict(type="LinearClsHead", num_classes=classes, in_channels=32)
    return MODELS.build(dict(type="ImageClassifier", backbone=backbone | options, head=head)).eval()


def save_whole(model, path):
    torch.save({"state_dict": model.state_dict()}, path)
    return read_checkpoint(path)


@pytest.mark.parametrize("size", [(48, 48), (16, 64), (24, 8)])
@pytest.mark.parametrize("kind", ["CMTMAEViT", "WindowedViT"])
def test_load_from_at_another_size_gives_the_saved_models_logits(tmp_path, kind, size):
    options = dict(window_size=2, global_blocks=[1]) if kind == "WindowedViT" else {}
    saved = sharpened(classifier((32, 32), kind, **options))
    checkpoint, model = save_whole(saved, tmp_path / "a.pth"), classifier(size, kind, **options)
    load_whole_model(model, checkpoint, is_resuming=False)
    images = torch.randn(2, 3, *size)
    assert_tokens(model(images), saved(images))


def test_a_downstream_run_starts_from_a_checkpoint_of_another_size(photos, tmp_path):
    for split in ("train", "val"):
        (tmp_path / split).symlink_to(photos)

    def runner(size, **options):
        options |= {"data_root": str(tmp_path), "work_dir": str(tmp_path / str(size))}
        options |= {"model.backbone": dict(init_cfg=None, img_size=size)}
        return build_runner(load_config("benchmarks/linear_vit-mini_imagenette.py", options))

    saved = sharpened(runner(64).model)
    larger = runner(96, load_from=str(save_whole(saved, tmp_path / "a.pth").path))
    larger.load_or_resume()
    images = torch.randn(1, 3, 96, 96)
    assert_tokens(larger.model.eval()(images), saved(images))


def test_resuming_resizes_nothing(tmp_path):
    checkpoint = save_whole(classifier(32), tmp_path / "a.pth")
    with pytest.raises(UserError, match=r"another shape for backbone\.pos_embed"):
        load_whole_model(classifier(48), checkpoint, is_resuming=True)


def test_a_stock_runner_resizes_a_grid_that_is_no_square(tmp_path):
    saved, model = sharpened(classifier((16, 64))), classifier((32, 32))
    save_whole(saved, tmp_path / "a.pth")
    load_checkpoint(model, str(tmp_path / "a.pth"), strict=True)
    images = torch.randn(2, 3, 32, 32)
    assert_tokens(model(images), saved(images))


def test_get_model_resizes_such_a_grid_once(tmp_path):
    saved = sharpened(CMTMAEViT("mini", (32, 128), 8))
    save_whole(torch.nn.ModuleDict({"backbone": saved}), tmp_path / "a.pth")
    model = mmpretrain.get_model("cmtmae_vit-mini", pretrained=str(tmp_path / "a.pth"))
    images = torch.randn(1, 3, 64, 64)
    assert_tokens(model.extract_feat(images)[0], saved(images)[0])


def test_load_from_reads_another_projects_config(tmp_path):
    vit, images = save_stock(tmp_path / "a.pth", img_size=(16, 64)), torch.randn(1, 3, 32, 32)
    checkpoint = read_checkpoint(tmp_path / "a.pth")
    model = torch.nn.ModuleDict({"backbone": CMTMAEViT(NARROW_HEADS, 32, 8)})
    load_whole_model(model, checkpoint, is_resuming=False)
    assert_tokens(model.backbone(images)[0], vit(images)[0])
    model.backbone = CMTMAEViT(NARROW_HEADS | dict(num_heads=1), 32, 8)
    with pytest.raises(UserError, match="4 attention heads"):
        load_whole_model(model, checkpoint, is_resuming=False)


def test_load_from_names_init_cfg_for_what_fits_only_the_backbone(trained, tmp_path):
    other_classes = save_whole(classifier(32, classes=3), tmp_path / "a.pth")
    for checkpoint in (other_classes, read_checkpoint(trained / "stage2/encoder.safetensors")):
        with pytest.raises(UserError, match=r"model\.backbone\.init_cfg"):
            load_whole_model(classifier(32), checkpoint, is_resuming=False)
        model = classifier(32, init_cfg=dict(type="Pretrained", checkpoint=checkpoint.path))
        model.init_weights()
        assert_close(model.backbone.cls_token, read_encoder(checkpoint.path).state["cls_token"])
