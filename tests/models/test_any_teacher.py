"""Teachers beyond plain ViTs with a class token, against their own libraries."""

import pytest
import torch
from mmpretrain.registry import MODELS
from torch.testing import assert_close

from cmtmae_mm import load_encoder
from cmtmae_mm.errors import UserError
from cmtmae_mm.models import CLIPTeacher, ViTTeacher
from cmtmae_mm.models.teachers.pretrained import teacher_config
from cmtmae_mm.models.teachers.towers import GeneralTower
from tests.models.support import assert_teacher_gives
from tests.weights import public_models as public

GRID, SIZE = (3, 5), (24, 40)


def eager_attention(layer):
    """Collects a timm layer's attention weights, which it only computes when it is not fused."""
    seen = []
    layer.fused_attn = False
    layer.attn_drop.register_forward_hook(lambda _, __, output: seen.append(output))
    return seen


def with_mean(patches):
    return torch.cat([patches.mean(1, keepdim=True), patches], dim=1)


@pytest.mark.parametrize(("kind", "registers"), [("dinov3", 2), ("swiglu", 0)])
def test_transformers_models_teach_through_their_own_forward(tmp_path, kind, registers):
    teacher = ViTTeacher(GRID, str(public.save_transformers(tmp_path, kind)))
    pixels = torch.rand(2, 3, *SIZE)
    tokens, output = public.transformers_forward(
        tmp_path, teacher.normalise(pixels), output_attentions=True
    )
    assert isinstance(teacher.tower, GeneralTower)
    assert_teacher_gives(teacher, pixels, tokens, output.attentions[-1], registers)


def test_rotary_positions_in_timm(tmp_path):
    teacher = ViTTeacher(GRID, str(public.save_timm(tmp_path, "eva")))
    pixels = torch.rand(2, 3, *SIZE)
    model = public.timm_model(tmp_path, SIZE)
    seen = eager_attention(model.blocks[-1].attn)
    assert_teacher_gives(
        teacher, pixels, model.forward_features(teacher.normalise(pixels)), seen[0]
    )


def test_siglips_map_is_its_pooling_heads(tmp_path):
    transformers = pytest.importorskip("transformers")
    teacher = ViTTeacher(GRID, str(public.save_transformers(tmp_path, "siglip")))
    pixels = torch.rand(2, 3, *SIZE)
    tokens, _ = public.transformers_forward(tmp_path, teacher.normalise(pixels))
    head = transformers.AutoModel.from_pretrained(tmp_path).vision_model.head
    _, weights = head.attention(
        head.probe.repeat(2, 1, 1), tokens, tokens, average_attn_weights=False
    )
    assert_close(teacher(pixels).attention, weights[:, :, 0])
    assert_close(teacher(pixels).all_features(), with_mean(tokens), atol=1e-5, rtol=0)


def test_without_a_class_token_or_a_pooling_head_the_mean_query_gives_the_map(tmp_path):
    teacher = ViTTeacher(GRID, str(public.save_timm(tmp_path, "no_class")))
    pixels = torch.rand(2, 3, *SIZE)
    model = public.timm_model(tmp_path, SIZE)
    seen = eager_attention(model.blocks[-1].attn)
    tokens = model.forward_features(teacher.normalise(pixels))
    # Logits are linear in the query.
    assert_close(teacher(pixels).attention, seen[0].log().mean(2).softmax(-1))
    assert_close(teacher(pixels).all_features(), with_mean(tokens), atol=1e-5, rtol=0)


def test_clip_in_transformers_form_gives_projected_features(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = teacher_config(str(public.save_transformers(tmp_path, "clip")))
    teacher = MODELS.build(config | dict(grid=GRID))
    pixels = torch.rand(2, 3, *SIZE)
    tokens, output = public.transformers_forward(
        tmp_path, teacher.normalise(pixels), output_attentions=True
    )
    projected = transformers.AutoModel.from_pretrained(tmp_path).visual_projection(tokens)
    assert_teacher_gives(teacher, pixels, projected, output.attentions[-1])


def test_an_encoder_of_ours_teaches(trained):
    encoder = load_encoder(trained)
    pixels = torch.rand(2, 3, *SIZE)
    for source in (trained, trained / "stage2/encoder.safetensors"):
        teacher = MODELS.build(teacher_config(str(source)) | dict(grid=GRID))
        assert_close(teacher(pixels).all_features(), encoder(encoder.normalise(255 * pixels)))


def test_a_teacher_at_twice_the_resolution_is_averaged_back(clip):
    pixels = torch.rand(2, 3, 32, 48)
    fine = CLIPTeacher((4, 6), pretrained=str(clip))(pixels)
    pooled = CLIPTeacher((2, 3), pretrained=str(clip), scale=2)(pixels)
    cell = torch.tensor([14, 15, 20, 21])  # the patches under row 1, column 1
    assert_close(pooled.attention[..., 4], fine.attention[..., cell].sum(-1))
    assert_close(pooled.all_features()[:, 5], fine.all_features()[:, 1 + cell].mean(1))
    assert_close(pooled.all_features()[:, 0], fine.all_features()[:, 0])


def test_a_teacher_at_half_the_resolution_is_interpolated(clip):
    pixels = torch.rand(2, 3, 32, 48)
    coarse = CLIPTeacher((2, 3), pretrained=str(clip))(pixels)
    spread = CLIPTeacher((4, 6), pretrained=str(clip), scale=0.5)(pixels)
    small, large = coarse.all_features(), spread.all_features()
    assert_close(large[:, :2], small[:, :2])  # the class token and a corner
    assert_close(large[:, 2], 0.75 * small[:, 1] + 0.25 * small[:, 2])
    assert_close(spread.attention.sum(-1), coarse.attention.sum(-1))
    for scale in (0, -1.5, "2"):
        with pytest.raises(UserError, match="scale is"):
            CLIPTeacher((4, 6), pretrained=str(clip), scale=scale)


def test_the_features_setting_leaves_the_map_alone(tmp_path):
    name = str(public.save_transformers(tmp_path, "siglip"))
    pixels = torch.rand(2, 3, *SIZE)
    normed, raw = (ViTTeacher(GRID, name, features)(pixels) for features in ("norm", "block"))
    assert_close(raw.attention, normed.attention)
    assert not torch.allclose(raw.all_features(), normed.all_features())
