"""The parts in examples/, and what the contracts give any part of a user's own."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from mmpretrain.registry import DATASETS, MODELS
from PIL import Image
from safetensors.torch import save_file
from torch.testing import assert_close

import cmtmae_mm
from cmtmae_mm import UserError, load_encoder
from cmtmae_mm.engine.config import load_config
from cmtmae_mm.engine.launch import build_runner
from cmtmae_mm.errors import Interrupted
from cmtmae_mm.models import (
    CLIPTeacher,
    CMTMAEDecoder,
    CMTMAEViT,
    LossTerm,
    Masker,
    Teacher,
    TeacherOutput,
)
from cmtmae_mm.models.from_checkpoint import load_pretraining_model
from cmtmae_mm.models.stage1 import start_from
from cmtmae_mm.weights.checkpoints import Checkpoint, read_checkpoint
from cmtmae_mm.weights.encoder_file import write_encoder
from examples import convnet_teacher, edge_masker, edge_term, torch_student  # noqa: F401
from tests.models.support import masked_and_losses
from tests.support import (
    ARCH,
    DECODER,
    ROOT,
    assert_same_bits,
    centre_crop,
    final_state,
    make_model,
    run_config,
    stop_at,
    train,
)

EXAMPLES = {
    "edge_masker": "EdgeMasker",
    "edge_term": "EdgeTerm",
    "convnet_teacher": "ConvNetTeacher",
    "torch_student": "TorchStudent",
}
STUDENT = dict(type="TorchStudent", img_size=32, patch_size=8, width=32, depth=2, heads=4)
PIXELS = dict(head=dict(target="pixels"), masker=dict(strategy="random"))


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    folder, sizes = tmp_path_factory.mktemp("resnet"), dict(channels=(8, 8, 8, 8))
    network = timm.create_model("resnet10t", **sizes)
    save_file(network.state_dict(), folder / "model.safetensors")
    inputs = dict(mean=[0.5] * 3, std=[0.25] * 3)
    config = dict(architecture="resnet10t", model_args=sizes, pretrained_cfg=inputs)
    (folder / "config.json").write_text(json.dumps(config))
    return f"local-dir:{folder}"


@pytest.fixture(scope="module")
def example(clip, resnet, photos):
    """An example's config, shrunk to 4 steps."""

    def make(name, folder, stage, options=None):
        config = load_config(ROOT / f"examples/configs/{name}.py", {"data_root": str(photos)})
        model = config.model
        model.update(stage=stage, stage1_from=str(folder / "stage1") if stage == 2 else None)
        model.neck.update(DECODER)
        model.backbone.update(STUDENT if name == "torch_student" else dict(arch=ARCH, img_size=32))
        if name == "convnet_teacher":
            model.target_generator.name = resnet
        else:
            model.target_generator = dict(type="CLIPTeacher", pretrained=str(clip))
        config.work_dir, config.default_hooks.monitor = str(folder / f"stage{stage}"), None
        small = {"train_dataloader.batch_size": 4, "train_cfg.max_epochs": 1}
        config.merge_from_dict(small | {"train_dataloader.num_workers": 0} | (options or {}))
        return config

    return make


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_trains_resumes_shows_and_embeds(name, example, photos, tmp_path, cmtmae):
    train(example(name, tmp_path, 1))
    model = train(example(name, tmp_path, 2, {"work_dir": str(tmp_path / "whole")})).model.eval()
    with pytest.raises(Interrupted):
        train(example(name, tmp_path, 2), stop_at(2))
    train(example(name, tmp_path, 2))
    assert_same_bits(final_state(tmp_path / "stage2"), final_state(tmp_path / "whole"))
    first = final_state(tmp_path / "stage1")
    for key, parameter in model.named_parameters():
        assert not (parameter.requires_grad and key in first and parameter.equal(first[key])), key

    cmtmae("show", tmp_path / "stage2", photos / "cat/0.jpg", "-o", tmp_path / "shown.png")
    assert Image.open(tmp_path / "shown.png").width == 7 * 166 - 6
    cmtmae("embed", tmp_path / "stage2", photos / "cat/0.jpg", "-o", tmp_path / "features.npz")
    inputs = model.data_preprocessor.normalise(centre_crop(photos / "cat/0.jpg", (32, 32))[None])
    expected = model.backbone(inputs)[-1][:, 1:].mean(1).detach()
    assert_close(torch.from_numpy(np.load(tmp_path / "features.npz")["features"]), expected)


@pytest.fixture(scope="module")
def all_four(example, tmp_path_factory):
    """Together, with the monitor and the rolling store."""
    folder = tmp_path_factory.mktemp("all_four")
    options = {
        "model.backbone": dict(_delete_=True, **STUDENT),
        "model.masker": dict(_delete_=True, type="EdgeMasker", masks_per_image=2),
        "model.head.terms": [dict(type="EdgeTerm")],
        "train_cfg.store": dict(times_seen=2),
        "default_hooks.monitor": dict(_delete_=True, type="MonitorHook", times=1),
    }
    train(example("convnet_teacher", folder, 1, options))
    return folder / "stage1"


def test_a_user_is_told_which_modules_to_import(
    all_four, photos, tmp_path, monkeypatch, refused, cmtmae
):
    for module, part in EXAMPLES.items():  # as in a process that has not imported them
        monkeypatch.delitem(sys.modules, f"examples.{module}")
        monkeypatch.delitem(MODELS.module_dict, part)
    show = "show", all_four, photos / "cat/0.jpg", "-o", tmp_path / "shown.png"
    assert "names TorchStudent, which is not registered" in refused(*show)
    cmtmae(*show, *[f"--custom-imports=examples.{module}" for module in EXAMPLES])


def test_a_file_records_its_student_and_says_what_cannot_take_it(
    all_four, photos, tmp_path, refused
):
    record = read_checkpoint(all_four / "encoder.safetensors").record
    options = dict(width=32, depth=2, heads=4)
    assert record.encoder.student == dict(type="TorchStudent", options=options)
    assert load_encoder(all_four).backbone.layers[0].self_attn.num_heads == 4
    for command in (
        ("export", all_four, "--to", "timm", "-o", tmp_path / "timm"),
        ("finetune", "classify", all_four, "--train", photos, "--work-dir", tmp_path / "model"),
        ("pretrain", photos, "--init", all_four, "--work-dir", tmp_path / "run"),
    ):
        assert "the encoder is a TorchStudent" in refused(*command)


def with_recorded_head(trained, head, path):
    """Saves a copy of a checkpoint whose record has this config as its head."""
    content = torch.load(trained / "stage1/step_8.pth", weights_only=True)
    content["meta"]["cmtmae"]["model"]["head"] = head
    torch.save(content, path)
    return path


@pytest.mark.parametrize("kind", ["os.system", "this", "mmdet.ResNet", "TIMMBackbone"])
def test_a_file_builds_only_registered_parts(kind, trained, tmp_path):
    file = with_recorded_head(trained, dict(terms=[dict(type=kind)]), tmp_path / "other.pth")
    with pytest.raises(UserError, match=f"names {kind}, which is not registered"):
        load_pretraining_model(file)


@pytest.mark.parametrize(
    ("head", "cause"),
    [
        (dict(_scope_="CMTMAEHead", type="torch.nn.Identity"), "names torch.nn.Identity"),
        (dict(_scope_="mmdet", type="CMTMAEHead"), "names the scope mmdet"),
    ],
)
def test_a_scope_in_a_file_does_not_lift_that_rule(head, cause, trained, tmp_path):
    with pytest.raises(UserError, match=cause):
        load_pretraining_model(with_recorded_head(trained, head, tmp_path / "other.pth"))


def test_a_file_may_name_mmpretrains_scope(trained, tmp_path):
    head = dict(_scope_="mmpretrain", type="CMTMAEHead")
    model = load_pretraining_model(with_recorded_head(trained, head, tmp_path / "other.pth"))
    assert_same_bits(model.state_dict(), final_state(trained / "stage1"))


def test_a_new_term_joins_the_loss_by_its_equation(clip):
    terms = [dict(type="EdgeTerm", weight=0.5, distance="mse")]
    model = make_model(clip, head=dict(terms=terms))
    inputs = torch.randn(1, 3, 32, 32)
    masked, losses = masked_and_losses(model, inputs)
    slopes = np.stack(np.gradient(inputs[0].double().mean(0).numpy()), axis=-1)
    patches = slopes.reshape(4, 8, 4, 8, 2).swapaxes(1, 2).reshape(16, -1)[masked.mask.hidden[0]]
    error = masked.predictions["edges"][0].detach().numpy() - patches
    assert list(losses) == ["loss_teacher", "loss_edges"]
    assert losses["loss_edges"].item() == pytest.approx(0.5 * np.mean(error**2), rel=1e-5)


@MODELS.register_module()
class VisibleMomentumTerm(LossTerm):
    name, source, tokens = "own", "momentum", "visible"


@MODELS.register_module()
class WidthlessTerm(LossTerm):
    name = "widthless"


def test_a_term_gets_the_network_and_the_tokens_that_it_names(clip):
    model = make_model(clip, head=dict(terms=[dict(type="VisibleMomentumTerm")]))
    inputs = torch.randn(1, 3, 32, 32)
    masked = model.predict_masked(inputs)
    rows = [0, *(masked.mask.visible[0] + 1)]
    assert_close(masked.targets["own"], model.momentum_encoder(inputs).all_features()[:, rows])
    encoded = model.backbone.encode_visible(inputs, masked.mask.visible)
    assert_close(masked.predictions["own"], model.neck.own_pred(encoded))


@pytest.mark.parametrize(
    ("head", "cause"),
    [
        (dict(terms=[dict(type="EdgeTerm")] * 2), "needs a .name. of its own"),
        (dict(terms=[dict(type="CMTMAEHead")]), "must be a LossTerm"),
        (dict(terms=dict(type="EdgeTerm")), "a list of configs"),
        (dict(terms=[dict(type="EdgeTerm", weight=-1)]), "0 or more"),
        (dict(terms=[dict(type="WidthlessTerm")]), "its own `width`"),
        (dict(target=None, visible_weight=1), "at the hidden patches"),
    ],
)
def test_a_wrong_term_is_named(clip, head, cause):
    with pytest.raises(UserError, match=cause):
        make_model(clip, head=head)


class LearntTerm(LossTerm):
    name, source = "learnt", "teacher"

    def __init__(self, **options):
        super().__init__(**options)
        self.scale = torch.nn.Parameter(torch.ones(()))

    def share(self, alpha):
        return alpha


def test_a_terms_parameters_train_only_while_it_has_a_weight(clip):
    head = dict(terms=[dict(type=LearntTerm)])
    first, second = (make_model(clip, head=head, stage=stage) for stage in (1, 2))
    assert [m.head.terms["learnt"].scale.requires_grad for m in (first, second)] == [False, True]
    without = make_model(clip)
    start_from(second, Checkpoint(Path("without the term"), {"state_dict": without.state_dict()}))
    assert_same_bits(second.backbone.state_dict(), without.backbone.state_dict())


class FewScores(Masker):
    def scores(self, images, attention_map):
        return attention_map[:, :9]


class NarrowTerm(edge_term.EdgeTerm):
    def target(self, step):
        return super().target(step)[..., :1]


class FineTeacher(Teacher):
    def __init__(self, grid, patches, tokens):
        super().__init__("fine", torch.nn.Identity(), 4, (32, 32))
        self.output = torch.ones(1, 1, patches), torch.ones(1, tokens, 4)

    def forward(self, images):
        return TeacherOutput.of(*self.output)


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        (dict(masker=dict(type=FewScores)), r"scores are \(1, 9\)"),
        (dict(head=dict(terms=[dict(type=NarrowTerm)])), r"target is \(1, 12, 1\)"),
        (dict(target_generator=dict(type=FineTeacher, patches=64, tokens=65)), "student's grid"),
        (dict(target_generator=dict(type=FineTeacher, patches=16, tokens=16)), "a class token"),
    ],
)
def test_a_wrong_shape_is_named(clip, parts, cause):
    with pytest.raises(UserError, match=cause):
        make_model(clip, **parts).loss(torch.randn(1, 3, 32, 32))


@MODELS.register_module()
class InvertingCLIP(CLIPTeacher):
    def __init__(self, invert=True, **options):
        super().__init__(**options)
        self.invert = invert

    def forward(self, images):
        return super().forward(1 - images if self.invert else images)


def test_a_subclass_of_a_teacher_shares_neither_its_runs_nor_its_cache(clip, photos, tmp_path):
    def config(name, **teacher):
        options = {"model.target_generator": teacher, "train_dataloader.dataset.crops_per_image": 1}
        return run_config(clip, photos, tmp_path, 1, options | {"work_dir": str(tmp_path / name)})

    train(config("plain"))
    with pytest.raises(UserError, match="class was None and is now InvertingCLIP"):
        train(config("plain", type="InvertingCLIP"))
    for invert in (False, True):
        train(config(str(invert), type="InvertingCLIP", invert=invert))
    assert len(list((tmp_path / "teacher_store").iterdir())) == 3


@MODELS.register_module(name="Renamed")
class AmplifiedViT(CMTMAEViT):
    """It fixes its own sizes."""

    def __init__(self, img_size, gain=1, init_cfg=None):
        super().__init__(ARCH, img_size, 8, init_cfg=init_cfg)
        self.gain = gain

    def forward_with_attention(self, images, head=lambda x: x):
        return super().forward_with_attention(images, lambda x: self.gain * head(x))


class SmallDecoder(CMTMAEDecoder):
    def __init__(self, grid, embed_dim):
        super().__init__(grid, embed_dim, **DECODER)


def test_subclasses_with_their_own_arguments_train_and_teach(clip, tmp_path):
    backbone, neck = dict(type="Renamed", img_size=32, gain=np.int64(0)), dict(type=SmallDecoder)
    model = make_model(clip, stage=2, backbone=backbone, neck=neck, head=dict(visible_weight=1))
    assert not model.predict_masked(torch.randn(1, 3, 32, 32)).targets["student"].any()
    file = tmp_path / "encoder.safetensors"
    write_encoder(file, model.encoder_weights())
    assert load_encoder(file).backbone.gain == 0
    assert cmtmae_mm.export(file, "timm", tmp_path / "timm") < 1e-4
    teacher = make_model(clip, target_generator=dict(type="ViTTeacher", name=str(file)))
    assert_same_bits(
        teacher.target_generator.tower.layers.state_dict(), model.backbone.layers.state_dict()
    )


def test_the_momentum_encoder_takes_a_students_buffers(clip):
    student = make_model(clip).backbone
    student.register_buffer("count", torch.zeros(()))
    momentum = MODELS.build(dict(type="MomentumEncoder", student=student))
    student.count += 3
    momentum.update(student)
    assert momentum.encoder.count == 3


def test_a_teachers_options_are_part_of_its_fingerprint(resnet):
    class Tempered(convnet_teacher.ConvNetTeacher):
        def __init__(self, grid, temperature):
            super().__init__(grid, resnet)

    first = Tempered((4, 4), 1).fingerprint
    assert first == Tempered((2, 2), temperature=1).fingerprint != Tempered((4, 4), 2).fingerprint


def test_stored_outputs_take_the_networks_place(clip):
    model, inputs = make_model(clip, stage=2, centre_teacher=False), torch.randn(2, 3, 32, 32)
    attention, features = torch.rand(2, 1, 16), torch.ones(2, 17, 32)
    stored = dict(teacher_outputs=[attention, features], momentum_outputs=[attention, -features])
    masked = model.predict_masked(inputs, **stored)
    assert [masked.targets[name].unique().item() for name in ("teacher", "student")] == [1, -1]


@DATASETS.register_module()
class FiveBands(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return {"inputs": (50 * torch.arange(5)).view(5, 1, 1).expand(5, 32, 32).byte()}


FIVE = dict(
    backbone=dict(arch=ARCH, img_size=32, patch_size=8, in_channels=5),
    data_preprocessor=dict(mean=[0.0] * 5, std=[1.0] * 5),
)


def test_five_channels_train_and_load_again(clip, photos, tmp_path):
    config = run_config(clip, photos, tmp_path)
    config.model.update(FIVE | PIXELS)
    config.train_dataloader.dataset = dict(type="FiveBands")
    runner, seen = build_runner(config), []
    runner.model.masker.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    runner.train()
    assert_close(255 * seen[0].mean((0, 2, 3)), 50 * torch.arange(5.0))  # in their own order

    encoder, images = load_encoder(tmp_path / "stage1"), torch.randn(1, 5, 32, 32)
    assert (encoder.spec.channels, runner.model.neck.decoder_pred.out_features) == (5, 5 * 64)
    assert_close(encoder(images), runner.model.backbone(images)[-1])
    every_patch = torch.arange(16)[None]
    assert_close(encoder.backbone.encode_visible(images, every_patch), encoder(images))
    with pytest.raises(UserError, match="takes 5 channels, and the images have 3"):
        cmtmae_mm.embed(encoder, photos)
    assert cmtmae_mm.export(encoder, "timm", tmp_path / "timm") < 1e-4


def test_parts_that_differ_in_their_channels_are_refused(clip):
    with pytest.raises(UserError, match="teacher takes 3 channels"):
        make_model(clip, **FIVE)
    with pytest.raises(UserError, match="mean and a std for 3"):
        make_model(clip, backbone=FIVE["backbone"], **PIXELS)
