"""Several teachers, and targets from several blocks."""

import pytest
import torch
from mmpretrain.registry import MODELS
from torch.testing import assert_close

from cmtmae_mm import UserError
from cmtmae_mm.engine.config import load_config
from cmtmae_mm.models import CLIPTeacher
from cmtmae_mm.models.from_checkpoint import load_pretraining_model
from tests.models import reference
from tests.models.support import open_clip_tower, random_batch, weights_in_float64
from tests.support import make_clip, make_model, run_config, train

SECOND_TERM = dict(terms=[dict(type="FeatureTerm", source="second", weight=0.5)])


@pytest.fixture(scope="module")
def second(tmp_path_factory):
    return make_clip(tmp_path_factory.mktemp("second"), seed=1)


def config_of(clip, **options):
    return dict(type="CLIPTeacher", pretrained=str(clip), **options)


def test_a_second_teacher_gives_its_term_and_may_give_the_map(clip, second):
    masker = dict(source="second", strategy="keep_top")
    teachers = dict(second=config_of(second))
    model = make_model(
        clip, stage=2, mask_alpha=0, teachers=teachers, head=SECOND_TERM, masker=masker
    )
    pixels, inputs = random_batch(model, 2)
    losses, mask = model.loss(inputs), model.predict_masked(inputs).mask

    w = weights_in_float64(model)
    f_t = reference.centred(reference.open_clip_outputs(open_clip_tower(clip), pixels)[0].double())
    tokens, attention = reference.open_clip_outputs(open_clip_tower(second), pixels)
    f_2 = reference.centred(tokens.double())
    paper = further = 0
    for index, (visible, hidden) in enumerate(zip(*mask, strict=True)):
        image = inputs[index].double()
        assert visible.tolist() == reference.patch_map(attention[index]).topk(4).indices.tolist()
        latent = reference.norm(w, "backbone.ln1", reference.vit(w, "backbone", image, visible)[0])
        predicted = reference.linear(
            w, "neck.second_pred", reference.decode(w, latent, visible, hidden)
        )
        further += 0.5 * 0.7 * reference.distance(predicted, f_2[index, hidden + 1]).mean() / 2
        paper += reference.loss(w, image, f_t[index], visible, hidden, 0.3) / 2
    assert_close(losses.pop("loss_second").double(), further, rtol=1e-5, atol=0)
    assert_close(sum(losses.values()).double(), paper, rtol=1e-5, atol=0)


@pytest.mark.parametrize("blocks", [[0], [0, -1]])
def test_targets_from_blocks_are_the_mean_of_their_normed_outputs(clip, blocks):
    teacher = config_of(clip, from_blocks=blocks, features="block")
    momentum = dict(from_blocks=blocks, norm="none")
    model = make_model(clip, stage=2, target_generator=teacher, momentum_encoder=momentum)
    pixels, inputs = random_batch(model, 2)
    network, outputs = open_clip_tower(clip), []
    for block in network.transformer.resblocks:
        block.register_forward_hook(lambda _, __, output: outputs.append(output.double()))
    attention = reference.open_clip_outputs(network, pixels)[1]
    found = model.ask("teacher", model.crops(inputs))
    expected = sum(reference.layer_norm(outputs[index]) for index in blocks) / len(blocks)
    assert_close(found.all_features(), expected.float(), atol=1e-4, rtol=0)
    assert_close(found.attention, attention[:, :, 0, 1:])

    w = weights_in_float64(model)
    image = inputs[0].double()
    outputs = [reference.vit(w, "momentum_encoder.encoder", image, depth=d)[0] for d in (1, 2)]
    expected = sum(reference.layer_norm(outputs[index]) for index in blocks) / len(blocks)
    features = model.momentum_encoder(inputs).all_features()
    assert_close(features[0], expected.float(), atol=1e-4, rtol=0)


def test_a_teacher_at_any_larger_size_is_averaged_to_the_students_grid(clip):
    model = make_model(clip, target_generator=config_of(clip, scale=1.5))
    pixels = torch.rand(1, 3, 48, 48)
    fine = make_model(clip, backbone=model.config["backbone"] | dict(img_size=48)).target_generator
    patches = fine(pixels).all_features()[0, 1:].view(6, 6, -1)
    found = model.target_generator(pixels).all_features()[0, 1:].view(4, 4, -1)
    assert_close(found[0, 3], patches[:2, 4:].mean((0, 1)))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (dict(teachers=dict(second={})), "Nothing reads the teacher second"),
        (dict(teachers=dict(momentum={})), "neither teacher nor momentum"),
        (dict(teachers=[{}]), "a config for each name"),
        (dict(head=SECOND_TERM), "second term's source is 'second'"),
        (dict(masker=dict(source="second")), "masker.source"),
        (dict(stage=2, momentum_encoder=dict(from_blocks=[2])), "from 0 to 1"),
        (dict(head=dict(tokens="all", target="pixels")), "is for head.target='features'"),
    ],
)
def test_bad_settings_are_named(clip, changes, cause):
    with pytest.raises(UserError, match=cause):
        make_model(clip, **changes)


def test_the_middle_blocks_are_open_clips_fifth_to_tenth_of_twelve(tmp_path):
    folder = make_clip(tmp_path, layers=12)
    teacher = CLIPTeacher((4, 4), pretrained=str(folder), features="middle")
    pixels = torch.rand(2, 3, 32, 32)
    tower = open_clip_tower(folder)
    outputs = []
    for block in tower.transformer.resblocks[4:10]:
        block.register_forward_hook(lambda _, __, output: outputs.append(output))
    tower(teacher.normalise(pixels))
    expected = torch.nn.functional.layer_norm(torch.stack(outputs), (32,), eps=1e-6).mean(0)
    assert_close(teacher(pixels).all_features(), expected, atol=1e-4, rtol=0)


def test_instance_norm_standardises_each_channel_over_an_images_patches(clip):
    model = make_model(clip, stage=2, momentum_encoder=dict(norm="instance"))
    momentum = model.momentum_encoder
    images = torch.randn(2, 3, 32, 32)
    found = momentum(images).all_features()[:, 1:]
    momentum.norm = "plain"
    patches = momentum(images).all_features()[:, 1:].double()
    expected = torch.nn.functional.instance_norm(patches.mT, eps=0).mT
    assert_close(found.double(), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("config", "options", "expected"),
    [
        ("mini", {}, ("middle", "instance", 0.15)),
        ("mini", {"suit_mini": False}, ("projection", "plain", 0.3)),
        ("mini", {"alpha": 0.5, "momentum_encoder.norm": "none"}, ("middle", "none", 0.5)),
        ("mini", {"target_generator.features": "norm"}, ("norm", "instance", 0.15)),
        ("mini_fast", {}, ("projection", "plain", 0.3)),
    ],
)
def test_clip_in_a_mini_config_brings_its_defaults_and_given_values_win(
    clip, config, options, expected
):
    loaded = load_config(f"cmtmae_vit-{config}_stage2.py")
    loaded.model.target_generator = dict(type="CLIPTeacher", pretrained=str(clip))
    loaded.merge_from_dict({f"model.{key}": value for key, value in options.items()})
    model = MODELS.build(loaded.model)
    model.set_progress(0.5)
    assert (model.target_generator.features, model.momentum_encoder.norm, model.alpha) == expected


def test_a_mini_run_keeps_its_readings_when_it_is_loaded_or_resumed(clip, photos, tmp_path):
    def config(stage, **options):
        mini = run_config(clip, photos, tmp_path, stage, {"train_cfg.max_epochs": 0.5, **options})
        mini.model.backbone.arch = "mini"
        return mini

    train(config(1))
    train(config(2))
    model = load_pretraining_model(tmp_path / "stage2")
    assert (model.target_generator.features, model.momentum_encoder.norm) == ("middle", "instance")
    with pytest.raises(UserError, match="norm was instance and is now plain"):
        train(config(2, **{"model.momentum_encoder.norm": "plain"}))
