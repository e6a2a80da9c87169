import pickle
from functools import cache, partial

import open_clip
import pytest
import torch
from mmpretrain.registry import MODELS
from torch.testing import assert_close

from cmtmae_mm import UserError
from cmtmae_mm.runtime import compiling, kernels
from tests.models import reference
from tests.support import ARCH, DECODER, assert_same_bits, make_model, model_config

FAST = dict(head=dict(visible_weight=0.7), masker=dict(masks_per_image=2, predicted=0.5))
RECOMPUTED = dict(
    backbone=dict(arch=ARCH, img_size=32, patch_size=8, with_cp=True),
    neck=DECODER | dict(with_cp=True),
)


def batch(model, count=3):
    pixels = torch.randint(256, (count, 3, 32, 32), dtype=torch.uint8)
    return pixels / 255, model.data_preprocessor({"inputs": pixels})["inputs"]


def teacher_outputs(clip, pixels):
    return reference.open_clip_outputs(open_clip.create_model(f"local-dir:{clip}").visual, pixels)


@pytest.mark.parametrize(
    ("changes", "alpha"),
    [
        (dict(stage=1), 0),
        (dict(stage=2), 0.3),
        (dict(stage=2, alpha=0), 0),
        (dict(stage=2, alpha=1), 1),
        (dict(stage=2, mask_alpha=0.9, target_alpha=0.6), 0.6),
        (dict(stage=2, **FAST), 0.3),
        (dict(stage=2, **RECOMPUTED), 0.3),
        (dict(stage=2, compile_blocks=True), 0.3),
        (dict(stage=2, **FAST), 0.3),
    ],
    ids=[
        "stage1",
        "stage2",
        "alpha0",
        "alpha1",
        "two-alphas",
        "fast",
        "recomputed",
        "compiled",
        "amd",
    ],
)
def test_loss_and_gradients_equal_the_equations(clip, changes, alpha, request, monkeypatch):
    monkeypatch.setattr(kernels, "mkl_is_slow", lambda: request.node.callspec.id == "amd")
    monkeypatch.setattr(kernels, "FEWEST_ROWS", 1)
    model = make_model(clip, **changes)
    pixels, inputs = batch(model)
    with model.fixed_masks():
        mask = model.predict_masked(inputs).mask
    with model.fixed_masks():
        total, _ = model.parse_losses(model(inputs, mode="loss"))
    total.backward()

    weights = {name: value.double().requires_grad_() for name, value in model.state_dict().items()}
    f_t = reference.centred(teacher_outputs(clip, pixels)[0].double())
    per_image = model.masker.masks_per_image
    losses = [
        reference.loss(
            weights,
            inputs[row // per_image].double(),
            f_t[row // per_image],
            *rows,
            alpha,
            model.head.visible_weight,
        )
        for row, rows in enumerate(zip(*mask, strict=True))
    ]
    expected = torch.stack(losses).mean()
    expected.backward()
    assert_close(total.double(), expected, rtol=1e-5, atol=0)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:  # an idle one would have no gradient, and break DDP
            assert_close(parameter.grad.double(), weights[name].grad, rtol=1e-3, atol=2e-6)


@pytest.mark.parametrize("alpha", [0, 0.3, 1])
def test_the_mask_follows_the_mixed_map(clip, alpha):
    model = make_model(clip, stage=2, mask_alpha=alpha, masker=dict(strategy="keep_top"))
    pixels, inputs = batch(model)
    weights = {name: value.double() for name, value in model.state_dict().items()}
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
    _, inputs = batch(ours)
    noise = torch.rand(3, 16)
    monkeypatch.setattr(torch, "rand", lambda *args, **kwargs: noise)
    expected = stock.loss(inputs, None)["loss"]
    noise = -noise  # stock keeps the lowest scores, and we keep the highest
    assert_close(ours.loss(inputs)["loss_pixel"], expected)
    assert ours.target_generator is None


def test_feature_options_give_their_equations(clip):
    options = dict(head=dict(distance="mse"), momentum_encoder=dict(norm="none"))
    model = make_model(clip, stage=2, alpha=1, **options)
    _, inputs = batch(model, 1)
    with model.fixed_masks():
        masked = model.predict_masked(inputs)
    raw = reference.vit(model.state_dict(), "momentum_encoder.encoder", inputs[0])[0]
    expected = (masked.predictions["student"][0] - raw[masked.mask.hidden[0] + 1]).square().mean()
    with model.fixed_masks():
        assert_close(model.loss(inputs)["loss_student"], expected)


def test_model_level_init_cfg_leaves_the_teacher_alone(clip):
    init_cfg = [
        dict(type="Xavier", layer="Linear"),
        dict(type="Constant", layer="LayerNorm", val=1),
    ]
    model = MODELS.build(model_config(clip, stage=2, init_cfg=init_cfg))
    before = {
        name: value.clone() for name, value in model.target_generator.tower.state_dict().items()
    }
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
    assert {name.split(".")[0] for name in model.state_dict()} == {
        "backbone",
        "neck",
        "momentum_encoder",
        "teacher_centre",
    }


def test_the_logged_terms_add_up_to_the_loss_once(clip):
    model = make_model(clip, stage=2)
    total, logged = model.parse_losses(model.loss(batch(model)[1]))
    assert list(logged) == ["loss", "loss_teacher", "loss_student"]
    assert_close(total, logged["loss_teacher"] + logged["loss_student"])


def test_bf16_keeps_losses_and_mask_scores_in_fp32(clip):
    model = make_model(clip, stage=2, masker=dict(strategy="random"))
    _, inputs = batch(model, 8)
    with model.fixed_masks():
        exact = model.loss(inputs)
    model.target_generator.tower.bfloat16()
    with torch.autocast("cpu", torch.bfloat16), model.fixed_masks():
        rough = model.loss(inputs)
        masked = model.predict_masked(inputs)
    assert masked.predictions["teacher"].dtype == torch.bfloat16
    assert masked.attention_map.dtype == torch.float32
    assert_close(rough, exact, rtol=0.02, atol=0)


@pytest.mark.parametrize("compiled", [False, True])
def test_bf16_comes_near_the_equations_gradients(clip, monkeypatch, compiled):
    """fp32 stands for them here. The tokens pass from block to block in bf16."""
    operators = set()

    def run_as_it_is(graph, inputs):
        operators.update(str(node.target) for node in graph.graph.nodes)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=run_as_it_is))
    monkeypatch.setattr(compiling, "_compiled", cache(compiling._compiled.__wrapped__))
    torch.compiler.reset()
    changes = dict(stage=2, masker=dict(strategy="random"))
    exact, rough = make_model(clip, **changes), make_model(clip, compile_blocks=compiled, **changes)
    _, inputs = batch(exact, 8)
    with exact.fixed_masks():
        sum(exact.loss(inputs).values()).backward()
    with torch.autocast("cpu", torch.bfloat16), rough.fixed_masks():
        total = sum(rough.loss(inputs).values())
        assert rough.backbone._embed(inputs).dtype == torch.bfloat16
    total.backward()
    expected, found = (
        torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad])
        for model in (exact, rough)
    )
    assert (found - expected).norm() < 0.03 * expected.norm()
    assert any("_addmm_activation" in name for name in operators) == compiled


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


@pytest.mark.parametrize("neck", ["CMTMAEDecoder", "PromptingDecoder"])
@torch._dynamo.config.patch(suppress_errors=False)
def test_no_compiled_region_breaks_its_graph_and_the_names_stay(clip, monkeypatch, neck):
    graphs = []

    def run_as_it_is(graph, inputs):
        graphs.append({str(node.target) for node in graph.graph.nodes})
        return graph

    whole = partial(torch.compile, backend=run_as_it_is, fullgraph=True)
    monkeypatch.setattr(torch, "compile", whole)
    monkeypatch.setattr(compiling, "_compiled", cache(compiling._compiled.__wrapped__))
    torch.compiler.reset()
    changes = dict(stage=2, neck=DECODER | dict(type=neck), **FAST)
    model, eager = make_model(clip, compile_blocks=True, **changes), make_model(clip, **changes)
    _, inputs = batch(model)
    with model.fixed_masks():
        found = model.loss(inputs)
    with model.fixed_masks():
        assert_close(found, eager.loss(inputs))
    for operator in ("scaled_dot_product_attention", "clamp_min", "index_select"):
        assert any(operator in name for graph in graphs for name in graph)
    assert pickle.loads(pickle.dumps(model)).state_dict().keys() == eager.state_dict().keys()


def test_mask_tokens_in_the_encoder_give_maes_ablation(clip):
    """In the image's own order: every token passes the encoder, and then the decoder."""
    options = dict(masker=dict(strategy="random"), head=dict(target="pixels"))
    model = make_model(clip, neck=DECODER | dict(masks_in_encoder=True), **options)
    inputs = batch(model, 1)[1]
    masked = model.predict_masked(inputs)
    w, hidden = {k: v.double() for k, v in model.state_dict().items()}, masked.mask.hidden[0]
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
