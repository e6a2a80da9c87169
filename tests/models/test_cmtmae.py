"""The training step against the method's equations."""

import inspect

import pytest
import torch
from mmpretrain.registry import MODELS
from torch._inductor import config as inductor_config
from torch.testing import assert_close

from cmtmae_mm import UserError
from cmtmae_mm.models import CMTMAE
from cmtmae_mm.runtime import kernels
from tests.models import reference
from tests.models.support import (
    assert_same_gradients,
    masked_and_losses,
    open_clip_tower,
    random_batch,
    weights_in_float64,
)
from tests.support import ARCH, DECODER, assert_same_bits, copy_state, make_model, model_config

FAST = dict(head=dict(visible_weight=0.7), masker=dict(masks_per_image=2, predicted=0.5))
RECOMPUTED = dict(
    backbone=dict(arch=ARCH, img_size=32, patch_size=8, with_cp=True),
    neck=DECODER | dict(with_cp=True),
)


def teacher_outputs(clip, pixels):
    return reference.open_clip_outputs(open_clip_tower(clip), pixels)


def assert_follows_the_equations(model, clip, alpha):
    """Compares the loss and every gradient."""
    pixels, inputs = random_batch(model)
    masked, losses = masked_and_losses(model, inputs)
    total, _ = model.parse_losses(losses)
    total.backward()

    w = weights_in_float64(model)
    f_t = reference.centred(teacher_outputs(clip, pixels)[0].double())
    visible_weight = model.head.visible_weight
    mask_losses = []
    for row, (visible, hidden) in enumerate(zip(*masked.mask, strict=True)):
        index = row // model.masker.masks_per_image
        image = inputs[index].double()
        mask_losses.append(
            reference.loss(w, image, f_t[index], visible, hidden, alpha, visible_weight)
        )
    expected = torch.stack(mask_losses).mean()
    expected.backward()
    assert_close(total.double(), expected, rtol=1e-5, atol=0)
    assert_same_gradients(model, w)


@pytest.mark.parametrize(
    ("changes", "alpha"),
    [
        pytest.param(dict(stage=1), 0, id="stage1"),
        pytest.param(dict(stage=2), 0.3, id="stage2"),
        pytest.param(dict(stage=2, alpha=0), 0, id="alpha0"),
        pytest.param(dict(stage=2, alpha=1), 1, id="alpha1"),
        pytest.param(dict(stage=2, mask_alpha=0.9, target_alpha=0.6), 0.6, id="two-alphas"),
        pytest.param(dict(stage=2, **FAST), 0.3, id="fast"),
        pytest.param(dict(stage=2, **RECOMPUTED), 0.3, id="recomputed"),
    ],
)
def test_loss_and_gradients_equal_the_equations(clip, changes, alpha, monkeypatch):
    monkeypatch.setattr(kernels, "mkl_is_slow", lambda: False)
    assert_follows_the_equations(make_model(clip, **changes), clip, alpha)


def test_the_kernels_for_amd_equal_the_equations(clip, monkeypatch):
    monkeypatch.setattr(kernels, "mkl_is_slow", lambda: True)
    monkeypatch.setattr(kernels, "FEWEST_ROWS", 1)
    assert_follows_the_equations(make_model(clip, stage=2, **FAST), clip, 0.3)


def test_compiled_kernels_equal_the_equations(clip):
    with inductor_config.patch({"cpp.vec_isa_ok": False}):  # scalar kernels build much sooner
        assert_follows_the_equations(make_model(clip, stage=2, compile_blocks=True), clip, 0.3)


def test_the_recorded_config_has_every_argument(clip):
    parameters = inspect.signature(CMTMAE).parameters
    defaults = {name: parameter.default for name, parameter in parameters.items()}
    config = model_config(clip, stage=2, mask_alpha=0.9, rgb_first=True, suit_mini=False)
    assert MODELS.build(config).config == defaults | config | dict(alpha=0.3)


def test_an_alpha_that_is_unset_follows_alpha_again(clip):
    model = make_model(clip, stage=2, alpha=[(0, 0.2), (1, 0.6)], mask_alpha=0.9)
    model.set_progress(0.5)
    assert (model.mask_alpha, model.target_alpha) == pytest.approx((0.9, 0.4))
    model.mask_alpha = None
    assert model.mask_alpha == pytest.approx(0.4)


def test_a_schedule_builds_the_parts_of_all_its_steps(clip):
    model = make_model(clip, stage=2, alpha=[(0, 0), (1, 1)])
    assert list(model.sources) == ["teacher", "momentum"]
    assert model.loss_weights == {"teacher": 1, "student": 0}
    assert list(make_model(clip, stage=2, alpha=1).sources) == ["momentum"]


@pytest.mark.parametrize("alpha", [0, 0.3, 1])
def test_the_mask_follows_the_mixed_map(clip, alpha):
    model = make_model(clip, stage=2, mask_alpha=alpha, masker=dict(strategy="keep_top"))
    pixels, inputs = random_batch(model)
    weights = weights_in_float64(model)
    masked = model.predict_masked(inputs)
    for index, teacher in enumerate(teacher_outputs(clip, pixels)[1]):
        student = reference.vit(weights, "momentum_encoder.encoder", inputs[index].double())[1]
        mixed = alpha * reference.patch_map(student) + (1 - alpha) * reference.patch_map(teacher)
        assert_close(masked.attention_map[index], mixed.float())
        assert masked.mask.visible[index].tolist() == mixed.topk(4).indices.tolist()


@pytest.mark.parametrize("norm_pix", [True, False])
def test_pixel_targets_give_stock_mae_loss(clip, norm_pix, monkeypatch):
    head = dict(target="pixels", norm_pix=norm_pix)
    ours = make_model(clip, head=head, masker=dict(strategy="random"))
    loss = dict(type="PixelReconstructionLoss", criterion="L2")
    stock = MODELS.build(
        dict(
            type="MAE",
            backbone=dict(type="MAEViT", arch=ARCH, img_size=32, patch_size=8),
            neck=dict(
                type="MAEPretrainDecoder", num_patches=16, patch_size=8, embed_dim=32, **DECODER
            ),
            head=dict(type="MAEPretrainHead", norm_pix=norm_pix, patch_size=8, loss=loss),
        )
    )
    stock.load_state_dict(ours.state_dict())
    _, inputs = random_batch(ours)
    noise = torch.rand(3, 16)
    monkeypatch.setattr(torch, "rand", lambda *args, **kwargs: noise)
    expected = stock.loss(inputs, None)["loss"]
    noise = -noise  # stock keeps the lowest scores, and we keep the highest
    assert_close(ours.loss(inputs)["loss_pixel"], expected)
    assert ours.target_generator is None


def test_feature_options_give_their_equations(clip):
    options = dict(head=dict(distance="mse"), momentum_encoder=dict(norm="none"))
    model = make_model(clip, stage=2, alpha=1, **options)
    _, inputs = random_batch(model, 1)
    masked, losses = masked_and_losses(model, inputs)
    raw = reference.vit(model.state_dict(), "momentum_encoder.encoder", inputs[0])[0]
    expected = (masked.predictions["student"][0] - raw[masked.mask.hidden[0] + 1]).square().mean()
    assert_close(losses["loss_student"], expected)


def test_model_level_init_cfg_leaves_the_teacher_alone(clip):
    init_cfg = [
        dict(type="Xavier", layer="Linear"),
        dict(type="Constant", layer="LayerNorm", val=1),
    ]
    model = MODELS.build(model_config(clip, stage=2, init_cfg=init_cfg))
    before = copy_state(model.target_generator.tower)
    model.init_weights()
    assert_same_bits(model.target_generator.tower.state_dict(), before)
    assert_same_bits(model.momentum_encoder.encoder.state_dict(), model.backbone.state_dict())


def test_init_weights_keeps_loaded_weights(clip):
    state = {name: torch.randn_like(value) for name, value in make_model(clip).state_dict().items()}
    model = MODELS.build(model_config(clip))
    model.load_state_dict(state)
    model.init_weights()
    assert_same_bits(model.state_dict(), state)


def test_frozen_parts_stay_in_eval_mode_and_the_teacher_is_not_saved(clip):
    model = make_model(clip, stage=2).train()
    assert not model.target_generator.tower.training
    assert not model.momentum_encoder.encoder.training
    saved_parts = {name.split(".")[0] for name in model.state_dict()}
    assert saved_parts == {"backbone", "neck", "momentum_encoder", "teacher_centre"}


def test_the_logged_terms_add_up_to_the_loss_once(clip):
    model = make_model(clip, stage=2)
    total, logged = model.parse_losses(model.loss(random_batch(model)[1]))
    assert list(logged) == ["loss", "loss_teacher", "loss_student"]
    assert_close(total, logged["loss_teacher"] + logged["loss_student"])


def test_bf16_keeps_losses_and_mask_scores_in_fp32(clip):
    model = make_model(clip, stage=2, masker=dict(strategy="random"))
    _, inputs = random_batch(model, 8)
    with model.fixed_masks():
        exact = model.loss(inputs)
    model.target_generator.tower.bfloat16()
    with torch.autocast("cpu", torch.bfloat16), model.fixed_masks():
        rough = model.loss(inputs)
        masked = model.predict_masked(inputs)
    assert masked.predictions["teacher"].dtype == torch.bfloat16
    assert masked.attention_map.dtype == torch.float32
    assert_close(rough, exact, rtol=0.02, atol=0)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (dict(stage=3), "model.stage"),
        (dict(stage=2, alpha=1.5), "alpha"),
        (dict(target_generator=None), "need a teacher"),
        (dict(masker=dict(ratio=0.99)), "0 of 16"),
        (dict(masker=dict(strategy="best")), "keep_sampled"),
        (dict(backbone=dict(arch=ARCH, img_size=30, patch_size=8)), "30x30"),
    ],
)
def test_bad_settings_are_named(clip, changes, cause):
    with pytest.raises(UserError, match=cause):
        make_model(clip, **changes)


def test_mask_tokens_in_the_encoder_give_maes_ablation(clip):
    """In the image's own order: every token passes the encoder, and then the decoder."""
    options = dict(masker=dict(strategy="random"), head=dict(target="pixels"))
    model = make_model(clip, neck=DECODER | dict(masks_in_encoder=True), **options)
    inputs = random_batch(model, 1)[1]
    masked = model.predict_masked(inputs)
    w = weights_in_float64(model)
    hidden = masked.mask.hidden[0]
    x = model.backbone.patch_embed.projection(inputs)[0].flatten(1).T.double()
    x[hidden] = w["neck.mask_token"][0, 0]
    x = torch.cat([w["backbone.cls_token"][0], x]) + w["backbone.pos_embed"][0]
    for index in range(2):
        x, _ = reference.block(w, f"backbone.layers.{index}", x)
    x = reference.linear(w, "neck.decoder_embed", reference.norm(w, "backbone.ln1", x))
    x = x + w["neck.decoder_pos_embed"][0]
    for index in range(2):
        x, _ = reference.block(w, f"neck.decoder_blocks.{index}", x)
    expected = reference.linear(w, "neck.decoder_pred", reference.norm(w, "neck.ln1", x))
    assert_close(masked.predictions["pixel"][0].double(), expected[hidden + 1], atol=1e-4, rtol=0)
    masked.predictions["pixel"].sum().backward()
    assert all(p.grad is not None for p in model.parameters() if p.requires_grad)
