"""timm's families that differ from ResNet: each is fine-tuned, or refused by name."""

from dataclasses import asdict, replace

import pytest
import torch
from mmengine.config import ConfigDict
from torch.testing import assert_close

import cmtmae_mm
from cmtmae_mm import UserError
from cmtmae_mm.models.timm_backbone import TimmBackbone, try_out, with_input_size
from cmtmae_mm.weights.checkpoints import read_checkpoint
from cmtmae_mm.weights.exports.common import Classifier
from cmtmae_mm.weights.exports.timm_form import backbone_to_timm
from cmtmae_mm.weights.starts import read_start, widened_spec
from tests.finetuning.test_many_bands import five_bands
from tests.finetuning.tuning import save_timm

SMALL_HIERA = dict(embed_dim=8, stages=[1, 1, 1, 1])


def started(folder, spec):
    backbone = TimmBackbone(asdict(spec), init_cfg=dict(type="Pretrained", checkpoint=str(folder)))
    backbone.init_weights()
    return backbone.eval().requires_grad_(False)


@pytest.mark.parametrize(
    ("architecture", "model_args", "channels", "size"),
    [
        ("efficientvit_b0", {}, 3, (64, 96)),
        ("inception_next_atto", {}, 3, (64, 96)),
        ("hiera_tiny_224", SMALL_HIERA, 3, (224, 224)),
        ("test_resnet", dict(act_layer="silu"), 3, (64, 96)),
        ("fastvit_t8", dict(layers=[1, 1, 1, 1]), 5, (64, 96)),
        ("test_nfnet", {}, 5, (64, 96)),
    ],
)
def test_a_start_gives_timms_features(tmp_path, architecture, model_args, channels, size):
    network = save_timm(tmp_path, architecture, **model_args)
    start = widened_spec(read_start(tmp_path).spec, channels)
    spec = with_input_size(start, "segment", (64, 96), is_given=False)
    assert spec.image_size == size
    assert [stride for _, stride in try_out(spec).maps] == [4, 8, 16, 32]
    images = torch.randn(1, channels, *size)
    expected = network.forward_head(network.forward_features(images[:, :3]), pre_logits=True)
    assert expected.shape == (1, spec.width)
    assert_close(started(tmp_path, spec)(images)[0], expected, atol=1e-3, rtol=1e-3)


def test_a_network_of_one_size_is_refused_by_name_where_that_cannot_be(tmp_path):
    save_timm(tmp_path, "hiera_tiny_224", **SMALL_HIERA)
    start = read_start(tmp_path).spec
    with pytest.raises(UserError, match=r"hiera_tiny_224 cannot take 64x64.*--image-size 224x224"):
        with_input_size(start, "classify", (64, 64), is_given=True)
    assert with_input_size(start, "classify", (224, 224), is_given=True) == start
    with pytest.raises(UserError, match="hiera_tiny_224 takes only certain input sizes"):
        with_input_size(start, "detect", (224, 224), is_given=True)
    with pytest.raises(UserError, match="hiera_tiny_224 cannot take the input of 32x224"):
        started(tmp_path, start)(torch.zeros(1, 3, 32, 224))


def test_more_bands_are_refused_by_name_without_a_first_convolution(tmp_path):
    save_timm(tmp_path, "tresnet_m", layers=[1, 1, 1, 1])
    with pytest.raises(UserError, match=r"(?s)tresnet_m does not begin with.*--bands"):
        with_input_size(widened_spec(read_start(tmp_path).spec, 5), "classify", (64, 64), True)


def test_a_network_without_four_stages_is_refused_by_name(tmp_path):
    save_timm(tmp_path, "efficientvit_m0")
    with pytest.raises(UserError, match=r"(?s)EfficientVitMsra.*four stages"):
        read_start(tmp_path)


def test_a_network_of_another_fixed_size_is_exported_and_starts_again(tmp_path):
    save_timm(tmp_path, "hiera_small_abswin_256", **SMALL_HIERA)
    spec = widened_spec(read_start(tmp_path).spec, 4)
    backbone, weight = started(tmp_path, spec), torch.randn(2, spec.width)
    (tmp_path / "export").mkdir()
    head = Classifier(["a", "b"], "own", weight, torch.zeros(2), None)
    exported = backbone_to_timm(backbone, tmp_path / "export", head)
    images = torch.randn(1, 4, 256, 256)
    features = backbone(images)[0]
    assert_close(exported(images), features @ weight.T, atol=1e-4, rtol=0)
    again = read_start(tmp_path / "export").spec
    assert replace(again, student=None) == replace(spec, student=None)
    assert_close(started(tmp_path / "export", again)(images)[0], features)


def test_a_checkpoint_is_plain_data_and_a_released_one_still_opens(tmp_path):
    save_timm(tmp_path, "test_resnet")
    spec, file = read_start(tmp_path).spec, tmp_path / "epoch_1.pth"
    state = torch.nn.ModuleDict({"backbone": TimmBackbone(ConfigDict(asdict(spec)))}).state_dict()
    torch.save({"state_dict": state}, file)
    assert torch.load(file, weights_only=True)["state_dict"].keys() == state.keys()
    state._metadata["backbone"]["cmtmae"]["encoder"]["student"] = ConfigDict(spec.student)
    torch.save({"state_dict": state}, file)
    assert read_checkpoint(file).record.encoder == spec


def test_every_branch_of_a_stem_learns_the_new_bands(tmp_path):
    (tmp_path / "start").mkdir()
    save_timm(tmp_path / "start", "fastvit_t8", layers=[1, 1, 1, 1])
    photos, run = five_bands(tmp_path / "photos", 4, 0), tmp_path / "run"
    options = dict(bands="all", epochs=1, image_size=32, work_dir=run)
    cmtmae_mm.finetune("classify", tmp_path / "start", photos, **options)
    state = read_start(run).state
    for branch in ("conv_kxk.0", "conv_scale"):
        assert state[f"timm_model.stem.0.{branch}.conv.weight"][:, 3:].abs().min() > 0
