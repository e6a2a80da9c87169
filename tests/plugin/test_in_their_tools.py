"""Our parts under mmpretrain's own config, runner, scripts and functions."""

import copy
import io
import runpy
import shutil
import sys
from contextlib import redirect_stdout
from functools import cache
from itertools import pairwise
from pathlib import Path

import mmpretrain
import pytest
import torch
from mmengine.config import Config
from mmengine.runner import Runner
from mmpretrain.registry import MODELS
from PIL import Image
from torch.testing import assert_close

from cmtmae_mm import UserError, export, load_encoder
from cmtmae_mm.models import CMTMAEViT
from cmtmae_mm.weights import keys
from cmtmae_mm.weights.encoder_file import read_encoder, write_encoder
from cmtmae_mm.weights.spec import EncoderWeights
from tests.forks import Forked
from tests.support import (
    ARCH,
    DECODER,
    ROOT,
    Watch,
    assert_red,
    assert_same_bits,
    centre_crop,
    copy_state,
    final_state,
    make_model,
    model_config,
    perturb,
    run,
    run_config,
    train,
    watch_colours,
)

THEIR_TRAIN = Path(mmpretrain.__file__).parent / ".mim/tools/train.py"
EXAMPLES = ROOT / "docs/examples"


@cache
def manuals_config(stage):
    """A `mmpretrain::` base makes mmengine read all of mmpretrain's model index."""
    return Config.fromfile(EXAMPLES / f"stock_stage{stage}.py")


def example(stage, clip, photos, folder, options=None):
    """The manual's config, shrunk for a CPU: 2 epochs of 4 steps."""
    config = copy.deepcopy(manuals_config(stage))
    config.optim_wrapper.pop("loss_scale")
    small = {
        "model.backbone": dict(_delete_=True, arch=ARCH, img_size=32, patch_size=8),
        "model.neck": DECODER,
        "model.target_generator.pretrained": str(clip),
        "optim_wrapper.type": "OptimWrapper",
        "train_dataloader": dict(batch_size=4, num_workers=0, persistent_workers=False),
        "train_cfg.max_epochs": 2,
        "param_scheduler": [dict(type="CosineAnnealingLR", T_max=2, convert_to_iter_based=True)],
        "work_dir": str(folder / f"stage{stage}"),
    }
    config.merge_from_dict(small)
    config.train_dataloader.dataset.data_root = str(photos)
    config.train_dataloader.dataset.type = "CustomDataset"
    config.train_dataloader.dataset.pop("split")
    config.train_dataloader.dataset.pipeline[1].scale = 32
    if stage == 2:
        config.model.stage1_from = str(folder / "stage1")
    config.merge_from_dict(options or {})
    return config


def stock_train(config, hook=None):
    runner = Runner.from_cfg(config)
    if hook:
        runner.register_hook(hook, "LOW")
    runner.train()
    return runner


def their_script_in_a_fork(*arguments):
    """Runs mmpretrain's train.py, and returns what it printed."""

    def main():
        sys.argv = ["train.py", *map(str, arguments)]
        with redirect_stdout(io.StringIO()) as printed:
            runpy.run_path(str(THEIR_TRAIN), run_name="__main__")
        return printed.getvalue()

    return Forked(main).result()


@pytest.fixture(scope="module")
def stock_run(clip, photos, tmp_path_factory):
    """Both stages through mmpretrain's train.py. In stage 1, only the config imports our parts."""
    folder = tmp_path_factory.mktemp("stock")
    for stage in (1, 2):
        example(stage, clip, photos, folder).dump(folder / f"stage{stage}.py")
    run(sys.executable, THEIR_TRAIN, folder / "stage1.py")
    (folder / "stage2.log").write_text(their_script_in_a_fork(folder / "stage2.py"))
    return folder


def test_the_manual_shows_the_configs_that_run():
    page = (ROOT / "docs/openmmlab.md").read_text()
    assert all((EXAMPLES / f"stock_stage{stage}.py").read_text() in page for stage in (1, 2))


def test_both_stages_train_under_their_script(stock_run):
    assert f"from {stock_run}/stage1/epoch_2.pth" in (stock_run / "stage2.log").read_text()
    first, second = (final_state(stock_run / f"stage{stage}") for stage in (1, 2))
    name = "layers.1.attn.qkv.weight"
    start, end = first[f"backbone.{name}"], second[f"backbone.{name}"]
    average = second[f"momentum_encoder.encoder.{name}"]
    assert 0 < (average - start).norm() < 0.01 * (end - start).norm() < 0.01 * start.norm()


def test_their_checkpoint_is_an_encoder_and_a_stage_1(stock_run, clip, photos, tmp_path, cmtmae):
    checkpoint = stock_run / "stage1/epoch_2.pth"
    for source in (checkpoint, checkpoint.parent):
        spec, state = read_encoder(source)
        assert (spec.heads, spec.grid) == (2, (4, 4))  # the shapes would suggest no heads at all
        assert spec.mean == pytest.approx((0.485, 0.456, 0.406))
        assert_same_bits(state, keys.under("backbone.", final_state(checkpoint)))
    watch = Watch(lambda runner: copy_state(runner.model.backbone))
    train(run_config(clip, photos, tmp_path, 2, {"model.stage1_from": str(checkpoint)}), watch)
    assert_same_bits(watch.seen[0], state)
    cmtmae("show", stock_run, photos / "cat/0.jpg", "-o", tmp_path / "out.png")


@pytest.mark.parametrize("hooks", [0, 1, 2])
def test_the_momentum_encoder_follows_the_equation(stock_run, clip, photos, tmp_path, hooks):
    options = {
        "model.stage1_from": "overruled",
        "stage1_from": str(stock_run / "stage1"),
        "model.momentum_encoder": dict(momentum=0.75),
        "optim_wrapper.accumulative_counts": 2,
        "custom_hooks": [dict(type="MomentumHook") for _ in range(hooks)],
    }
    watch = Watch(lambda runner: copy_state(runner.model))
    stock_train(example(2, clip, photos, tmp_path, options), watch)
    students = [keys.under("backbone.", state) for state in watch.seen]
    averages = [keys.under("momentum_encoder.encoder.", state) for state in watch.seen]
    assert_same_bits(averages[0], read_encoder(stock_run / "stage1").state)
    for step, (before, after) in enumerate(pairwise(averages), 1):
        m = 1 if step % 2 else 0.75
        expected = {
            k: m * before[k].double() + (1 - m) * students[step][k].double() for k in before
        }
        assert_close(after, expected, rtol=1e-6, atol=1e-8, check_dtype=False)


def test_their_runner_resumes_without_stage_1(stock_run, clip, photos, tmp_path):
    shutil.copy(stock_run / "stage2/epoch_1.pth", tmp_path)
    watch = Watch(lambda runner: (runner.iter, copy_state(runner.model)))
    stock_train(
        example(2, clip, photos, tmp_path, {"load_from": str(tmp_path / "epoch_1.pth")}), watch
    )
    assert watch.seen[0][0] == 4
    assert_same_bits(watch.seen[0][1], final_state(tmp_path / "epoch_1.pth"))


def test_stage_1_as_load_from_fills_the_momentum_encoder(stock_run, clip, photos, tmp_path):
    options = {"load_from": str(stock_run / "stage1/epoch_2.pth"), "resume": False}
    watch = Watch(lambda runner: copy_state(runner.model.momentum_encoder.encoder))
    stock_train(example(2, clip, photos, tmp_path, options), watch)
    assert_same_bits(watch.seen[0], read_encoder(stock_run / "stage1").state)


@pytest.mark.parametrize(
    ("stage", "options", "cause"),
    [
        (2, {"model.stage1_from": None}, "Run stage 1 first"),
        (1, {"stage1_from": "somewhere"}, "model.stage is 1"),
        (1, {"data_preprocessor.to_rgb": False}, "to_rgb=True"),
        (1, {"custom_hooks": [dict(type="MonitorHook")]}, "MonitorHook needs runner_type"),
        (1, {"train_cfg.type": "PretrainLoop"}, "PretrainLoop needs runner_type"),
        (1, {"model.backbone.type": "MAEViT"}, "model.backbone is mmpretrain's MAEViT"),
    ],
)
def test_their_runner_refuses_what_would_go_wrong(clip, photos, tmp_path, stage, options, cause):
    with pytest.raises(UserError, match=cause):
        stock_train(example(stage, clip, photos, tmp_path, options))


@pytest.mark.parametrize("preprocessor", ["theirs", "ours"])
@pytest.mark.parametrize("dataset", ["theirs", "ours"])
def test_red_is_red_under_their_runner(clip, red, tmp_path, preprocessor, dataset):
    config = example(1, clip, red, tmp_path, {"train_cfg.max_epochs": 1})
    if preprocessor == "ours":
        config.pop("data_preprocessor")
    if dataset == "ours":
        config.train_dataloader.dataset = dict(type="ImageCrops", data_root=str(red), size=(32, 32))
    runner = Runner.from_cfg(config)
    seen = watch_colours(runner.model)
    runner.train()
    assert_red(seen)


def test_a_model_without_a_runner_starts_from_stage_1(clip, trained):
    model = MODELS.build(model_config(clip, stage=2, stage1_from=str(trained / "stage1")))
    model.init_weights()
    for part in (model.backbone, model.momentum_encoder.encoder):
        assert_same_bits(part.state_dict(), read_encoder(trained / "stage1").state)


def test_our_config_gives_the_same_weights_under_their_script(clip, photos, trained, tmp_path):
    config = run_config(clip, "data/imagenet/train", tmp_path)
    config.dump(tmp_path / "ours.py")
    assert "cmtmae_mm" in config.custom_imports.imports  # which a new process would need
    their_script_in_a_fork(tmp_path / "ours.py", "--cfg-options", f"data_root={photos}")
    assert_close(final_state(tmp_path), final_state(trained / "stage1"))


@pytest.fixture
def encoder_file(tmp_path):
    vit = perturb(CMTMAEViT("mini", 64, 8))
    weights = EncoderWeights(vit.spec((0.5,) * 3, (0.25,) * 3), vit.state_dict())
    write_encoder(tmp_path / "encoder.safetensors", weights)
    return tmp_path / "encoder.safetensors"


def test_get_model_and_the_feature_extractor_take_an_encoder_file(encoder_file, web, clip):
    encoder, photo = load_encoder(encoder_file), encoder_file.with_name("photo.png")
    Image.merge("RGB", [Image.radial_gradient("L"), *[Image.linear_gradient("L")] * 2]).save(photo)
    images = encoder.normalise(centre_crop(photo, (64, 64))[None])
    for source in (str(encoder_file), f"{web}/encoder.safetensors"):
        model = mmpretrain.get_model("cmtmae_vit-mini", pretrained=source)
        assert_close(model.extract_feat(images)[0], encoder(images))
    tokens = mmpretrain.FeatureExtractor("cmtmae_vit-mini", str(encoder_file))(str(photo))[0][0]
    assert torch.cosine_similarity(tokens, encoder(images)[0]).min() > 0.99  # another resampler
    teacher = dict(_delete_=True, type="CLIPTeacher", pretrained=str(clip))
    whole = mmpretrain.get_model(
        "cmtmae_vit-mini_stage2", str(encoder_file), target_generator=teacher
    )
    assert_close(whole.momentum_encoder.encoder(images)[0], encoder(images))
    assert whole.encoder_weights().spec == encoder.spec


@pytest.mark.parametrize("to", ["timm", "transformers"])
@pytest.mark.parametrize("file", ["", "model.safetensors"])
def test_get_model_takes_an_export_with_its_normalisation(encoder_file, tmp_path, to, file):
    pytest.importorskip(to)
    export(encoder_file, to, tmp_path / to)
    model = mmpretrain.get_model("cmtmae_vit-mini", pretrained=str(tmp_path / to / file))
    images = torch.randint(256, (1, 3, 64, 64))
    inputs = model.data_preprocessor({"inputs": images.flip(1)})["inputs"]  # it takes BGR
    expected = load_encoder(encoder_file)((images / 255 - 0.5) / 0.25)
    assert_close(model.extract_feat(inputs)[0], expected, atol=1e-4, rtol=0)


def test_get_model_refuses_an_encoder_of_another_size(trained):
    with pytest.raises(UserError, match="2 attention heads"):
        mmpretrain.get_model("cmtmae_vit-mini", str(trained / "stage2/encoder.safetensors"))


def test_the_prefix_picks_the_tensors(trained):
    def load(source, prefix):
        vit = CMTMAEViT(
            ARCH, 32, 8, init_cfg=dict(type="Pretrained", checkpoint=source, prefix=prefix)
        )
        vit.init_weights()
        return vit.state_dict()

    checkpoint = trained / "stage2/step_8.pth"
    for prefix in ("backbone.", "momentum_encoder.encoder."):
        assert_same_bits(load(checkpoint, prefix[:-1]), keys.under(prefix, final_state(checkpoint)))
    assert_same_bits(load(trained / "stage2", "backbone."), read_encoder(checkpoint).state)
    with pytest.raises(UserError, match="has the prefix student; its names start with backbone"):
        load(checkpoint, "student.")


def test_load_from_takes_a_url(clip, photos, trained, tmp_path, web):
    shutil.copy(trained / "stage1/step_8.pth", tmp_path / "weights.pth")
    options = {"load_from": f"{web}/weights.pth", "resume": False, "optim_wrapper.optimizer.lr": 0}
    train(run_config(clip, photos, tmp_path, options=options))
    assert_same_bits(final_state(tmp_path), final_state(trained / "stage1"))
    with pytest.raises(UserError, match=r"Could not download .*404"):
        load_encoder(f"{web}/absent.pth")


def test_another_normalisation_is_recorded_and_resumed(clip, photos, tmp_path):
    grey = dict(mean=[127.5] * 3, std=[127.5] * 3)
    stock_train(example(1, clip, photos, tmp_path, {"data_preprocessor": grey}))
    longer = {"data_preprocessor": grey, "train_cfg.max_epochs": 3, "resume": True}
    assert stock_train(example(1, clip, photos, tmp_path, longer)).epoch == 3

    classifier = example(1, clip, photos, tmp_path / "classifier")
    classifier.pop("data_preprocessor")
    classifier.optim_wrapper.pop("paramwise_cfg")
    classifier.model = dict(
        type="ImageClassifier",
        data_preprocessor=grey,
        backbone=dict(type="CMTMAEViT", arch=ARCH, img_size=32, patch_size=8, out_type="cls_token"),
        head=dict(type="LinearClsHead", num_classes=2, in_channels=32),
    )
    stock_train(classifier)
    spec = load_encoder(tmp_path / "classifier/stage1").spec
    assert (*spec.mean, *spec.std) == pytest.approx([0.5] * 6)


def test_the_flexible_runner_is_refused(clip, photos, tmp_path):
    from mmengine.runner import FlexibleRunner

    with pytest.raises(UserError, match="FlexibleRunner"):
        FlexibleRunner.from_cfg(example(2, clip, photos, tmp_path)).train()


def test_a_file_with_a_head_or_foreign_names_never_leaves_random_weights(
    encoder_file, clip, tmp_path
):
    state = read_encoder(encoder_file).state
    head = {"head.weight": torch.ones(10, 192), "head.bias": torch.ones(10)}
    torch.save(keys.to_timm(state, keys.MMPRETRAIN) | head, tmp_path / "timm.pth")
    model = mmpretrain.get_model("cmtmae_vit-mini", pretrained=str(tmp_path / "timm.pth"))
    assert_same_bits(model.backbone.state_dict(), state)

    torch.save({"embeddings.cls_token": torch.ones(1)}, tmp_path / "foreign.pth")
    with pytest.raises(UserError, match="holds no ViT"):
        make_model(clip, init_cfg=dict(type="Pretrained", checkpoint=str(tmp_path / "foreign.pth")))
