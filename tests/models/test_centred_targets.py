"""The teacher's centre, and `PooledTerm`."""

import pytest
import torch
from torch.testing import assert_close

from cmtmae_mm.data.crops import ImageCrops
from cmtmae_mm.data.sampler import Draw
from cmtmae_mm.errors import Interrupted
from cmtmae_mm.models.from_checkpoint import load_pretraining_model
from cmtmae_mm.models.sources import TeacherCentre
from tests.models import reference
from tests.models.support import (
    masked_and_losses,
    open_clip_tower,
    random_batch,
    weights_in_float64,
)
from tests.support import (
    ARCH,
    assert_same_bits,
    final_state,
    make_model,
    run_config,
    stop_at,
    train,
)

TERMS = [dict(type="PooledTerm", weight=0.5)]
TUNED = {"model.head.terms": TERMS}


def teacher_tokens(clip, pixels):
    return reference.open_clip_outputs(open_clip_tower(clip), pixels)[0].double()


@pytest.mark.parametrize("contrast", [0, 0.7])
def test_the_loss_equals_the_equations(clip, contrast):
    terms = [TERMS[0] | {"contrast": contrast}]
    model = make_model(clip, head=dict(visible_weight=1, terms=terms))
    pixels, inputs = random_batch(model)
    masked, losses = masked_and_losses(model, inputs)

    f_t = reference.centred(teacher_tokens(clip, pixels))
    w = weights_in_float64(model)
    expected = 0
    for image, tokens, visible, hidden in zip(inputs.double(), f_t, *masked.mask, strict=True):
        latent = reference.norm(w, "backbone.ln1", reference.vit(w, "backbone", image, visible)[0])
        pooled = reference.linear(w, "neck.pooled_pred", latent[1:].mean(0))
        expected += reference.loss(w, image, tokens, visible, hidden, 0, 1) / 3
        expected += 0.5 * reference.distance(pooled, tokens[0]) / 3
        true_similarities = (torch.cosine_similarity(tokens[0], f_t[:, 0]) / 0.1).softmax(0)
        similarities = (torch.cosine_similarity(pooled, f_t[:, 0]) / 0.1).softmax(0)
        expected -= 0.5 * contrast * (true_similarities * similarities.log()).sum() / 3
    assert_close(sum(losses.values()).double(), expected, rtol=1e-4, atol=0)


def test_the_centre_is_that_of_evenly_spaced_crops_in_any_stage_and_batch(clip, photos, tmp_path):
    runner = train(run_config(clip, photos, tmp_path, 1, TUNED))
    draws = [Draw(visit // 4, visit) for visit in range(64)]  # of the 16 photos
    tokens = teacher_tokens(clip, ImageCrops(photos, (32, 32))[draws]["inputs"] / 255)
    means = torch.stack([tokens[:, 0].mean(0), tokens[:, 1:].mean((0, 1))]).float()
    centre = runner.bare_model.teacher_centre.means
    assert_close(centre, means, atol=1e-4, rtol=0)
    other = {"train_dataloader.batch_size": 8, "randomness.seed": 5}
    train(run_config(clip, photos, tmp_path, 2, TUNED | other))
    assert torch.equal(load_pretraining_model(tmp_path / "stage2").teacher_centre.means, centre)

    with pytest.raises(Interrupted):
        train(run_config(clip, photos, tmp_path / "stopped", 1, TUNED), stop_at(3))
    train(run_config(clip, photos, tmp_path / "stopped", 1, TUNED))
    assert_same_bits(final_state(tmp_path / "stopped/stage1"), final_state(tmp_path / "stage1"))


@pytest.mark.parametrize(
    ("scale", "largest", "is_scaled"),
    [("auto", 5, False), ("auto", 50, True), (True, 5, True), (False, 50, False)],
)
def test_channels_are_scaled_where_one_is_an_outlier(scale, largest, is_scaled):
    features = 3 + torch.randn(8, 17, 5) * torch.tensor([1, 2, 1, largest, 1])
    centre = TeacherCentre(5, scale)
    centre.measure(features)
    patches = features[:, 1:].double()
    expected = patches - patches.mean((0, 1))
    expected /= expected.square().mean((0, 1)).sqrt() if is_scaled else 1
    found = centre(features, torch.arange(17).expand(8, -1))[:, 1:]
    assert_close(found.double(), expected, atol=1e-4, rtol=0)


def test_a_run_with_scaled_targets_resumes_with_its_scales(clip, photos, tmp_path):
    options = {"model.scale_teacher": True}
    whole = train(run_config(clip, photos, tmp_path / "whole", 1, options))
    assert (whole.bare_model.teacher_centre.deviations != 1).all()
    with pytest.raises(Interrupted):
        train(run_config(clip, photos, tmp_path, 1, options), stop_at(3))
    train(run_config(clip, photos, tmp_path, 1, options))
    assert_same_bits(final_state(tmp_path / "stage1"), final_state(tmp_path / "whole/stage1"))


def test_crops_keep_the_students_shape_whatever_the_teachers_grid(clip):
    teacher = dict(type="CLIPTeacher", pretrained=str(clip), scale=0.75)
    model = make_model(
        clip, backbone=dict(arch=ARCH, img_size=(16, 48), patch_size=4), target_generator=teacher
    )
    assert (model.target_generator.img_size, model.input_size) == ((24, 72), (24, 72))
    model = make_model(
        clip, backbone=dict(arch=ARCH, img_size=(8, 24), patch_size=4), target_generator=teacher
    )
    assert (model.target_generator.img_size, model.input_size) == ((16, 32), (16, 48))
