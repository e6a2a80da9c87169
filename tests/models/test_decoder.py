"""The decoder's contract, `PromptingDecoder`, and terms that read all tokens."""

import pytest
import torch
from mmpretrain.registry import MODELS
from torch.testing import assert_close

from cmtmae_mm import UserError
from cmtmae_mm.models import Decoder, take
from tests.models import reference
from tests.models.support import assert_same_gradients, masked_and_losses, weights_in_float64
from tests.support import ARCH, CLIP_WIDTH, DECODER, make_model

PROMPTING = DECODER | dict(type="PromptingDecoder")


def as_milan(state):
    """Its decoder has one layer for the queries, and one for the keys and values."""
    renamed = {}
    for name, value in state.items():
        if name.startswith("neck.") and ".qkv." in name:
            q, kv = value.tensor_split([len(value) // 3])
            renamed |= {name.replace("qkv", "q"): q, name.replace("qkv", "kv"): kv}
        else:
            renamed[name.replace("teacher_pred", "decoder_pred")] = value
    return renamed


def gradients_of(model):
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def test_without_alpha_and_centring_it_is_mmpretrains_milan(clip, monkeypatch):
    ours = make_model(
        clip, stage=2, alpha=0, centre_teacher=False, neck=PROMPTING, head=dict(tokens="all")
    )
    neck = dict(num_patches=16, embed_dim=32, predict_feature_dim=CLIP_WIDTH, **DECODER)
    loss = dict(type="CosineSimilarityLoss", shift_factor=2.0, scale_factor=2.0)
    milan = MODELS.build(
        dict(
            type="MILAN",
            backbone=dict(type="MILANViT", arch=ARCH, img_size=32, patch_size=8),
            neck=dict(type="MILANPretrainDecoder", **neck),
            head=dict(type="MIMHead", loss=loss),
        )
    )
    milan.load_state_dict(as_milan(ours.state_dict()))
    inputs = torch.randn(3, 3, 32, 32)
    masked, losses = masked_and_losses(ours, inputs)
    features = ours.ask("teacher", ours.crops(inputs)).all_features()
    milan.target_generator = lambda images: (features, torch.ones(3, 17, 17))
    monkeypatch.setattr(torch, "multinomial", lambda *args, **kwargs: torch.cat(masked.mask, dim=1))
    expected = milan.loss(inputs, None)["loss"]
    assert_close(losses["loss_teacher"], expected)

    (losses["loss_teacher"] + expected).backward()
    assert_close(as_milan(gradients_of(ours)), gradients_of(milan), rtol=1e-4, atol=1e-6)


def decoded_tokens(w, latent, visible, hidden, prompting):
    """Class, visible and hidden tokens of one image, in float64."""
    positions = w["neck.decoder_pos_embed"][0]
    seen = (
        reference.linear(w, "neck.decoder_embed", latent) + positions[[0, *(visible + 1).tolist()]]
    )
    x = torch.cat([seen, w["neck.mask_token"][0] + positions[hidden + 1]])
    for index in range(2):
        name = f"neck.decoder_blocks.{index}"
        x = reference.block(w, name, x, fixed=len(seen) if prompting else 0)[0]
    return reference.norm(w, "neck.ln1", x)


@pytest.mark.parametrize("tokens", ["hidden", "all"])
@pytest.mark.parametrize("neck", [DECODER, PROMPTING, PROMPTING | dict(with_cp=True)])
def test_both_terms_and_their_gradients_equal_the_equations(clip, neck, tokens):
    model = make_model(clip, stage=2, neck=neck, head=dict(tokens=tokens))
    inputs = torch.randn(2, 3, 32, 32)
    masked, losses = masked_and_losses(model, inputs)
    total = sum(losses.values())

    w = weights_in_float64(model)
    teacher = reference.centred(model.ask("teacher", model.crops(inputs)).all_features().double())
    scored = slice(None) if tokens == "all" else slice(5, None)
    expected = 0
    for image, f_t, visible, hidden in zip(inputs.double(), teacher, *masked.mask, strict=True):
        latent = reference.norm(w, "backbone.ln1", reference.vit(w, "backbone", image, visible)[0])
        x = decoded_tokens(w, latent, visible, hidden, "type" in neck)[scored]
        rows = [0, *(visible + 1).tolist(), *(hidden + 1).tolist()][scored]
        f_s = reference.layer_norm(reference.vit(w, "momentum_encoder.encoder", image)[0]).detach()
        for weight, head, target in ((0.7, "teacher", f_t), (0.3, "student", f_s)):
            prediction = reference.linear(w, f"neck.{head}_pred", x)
            expected += weight * reference.distance(prediction, target[rows]).mean() / len(inputs)
    assert_close(total.double(), expected, rtol=1e-5, atol=0)
    (total + expected).backward()
    assert_same_gradients(model, w)


class MeanDecoder(Decoder):
    """Each token is its position's vector and the mean of the encoder's tokens."""

    def __init__(self, grid, embed_dim, rows="asked"):
        super().__init__()
        self.width, self.rows = embed_dim, rows
        self.positions = torch.nn.Parameter(torch.randn(1, 1 + grid[0] * grid[1], embed_dim))

    def decode(self, latent, mask, tokens):
        rows = mask.rows(tokens if self.rows == "asked" else self.rows)
        return take(self.positions, rows) + latent.mean(1, keepdim=True)


def test_a_decoder_of_ones_own_gets_the_heads(clip):
    model = make_model(clip, neck=dict(type=MeanDecoder))
    inputs = torch.randn(1, 3, 32, 32)
    masked = model.predict_masked(inputs)
    mean = model.backbone.encode_visible(inputs, masked.mask.visible).mean(1)
    tokens = model.neck.positions[:, masked.mask.hidden[0] + 1] + mean
    assert_close(masked.predictions["teacher"], model.neck.teacher_pred(tokens))
    with pytest.raises(UserError, match=r"decode gave \(1, 17, 32\) for hidden tokens"):
        make_model(clip, neck=dict(type=MeanDecoder, rows="all")).loss(inputs)
