import pytest
import torch
from mmengine.optim import build_optim_wrapper
from torch.testing import assert_close

from cmtmae_mm.engine.config import load_config
from cmtmae_mm.engine.optim.muon import QUINTIC, MuonAdamW, orthogonalise
from tests.support import assert_same_bits, copy_state, make_model


@pytest.mark.parametrize("shape", [(2, 6, 10), (2, 10, 6)])
def test_the_iteration_applies_its_polynomial_to_the_singular_values(shape):
    matrices = torch.randn(shape)
    a, b, c = QUINTIC
    left, values, right = torch.linalg.svd(matrices.double(), full_matrices=False)
    values = values / values.norm(dim=1, keepdim=True)
    for _ in range(5):
        values = a * values + b * values**3 + c * values**5
    expected = left @ values.diag_embed() @ right
    assert_close(orthogonalise(matrices, 5).double(), expected, rtol=0, atol=1e-4)


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
def test_it_steps_as_torchs_muon_and_adamw_do():
    start = [torch.randn(shape) for shape in ((8, 24), (8, 24), (24, 8), (5,))]
    ours = [tensor.clone().requires_grad_() for tensor in start]
    theirs = [tensor.clone().requires_grad_() for tensor in start]
    options = dict(lr=0.1, weight_decay=0.05)
    optimizers = [
        MuonAdamW([dict(params=ours[:3], muon=True), dict(params=ours[3:])], **options),
        torch.optim.Muon(theirs[:3], adjust_lr_fn="match_rms_adamw", **options),
        torch.optim.AdamW(theirs[3:], **options),
    ]
    for _ in range(3):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert_close(ours[:3], theirs[:3], rtol=0, atol=4e-3)  # theirs iterates in bf16
    assert_close(ours[3], theirs[3])


def wrapped(clip, **options):
    model = make_model(clip, centre_teacher=False)
    config = load_config("cmtmae_vit-b_fast_stage1.py").optim_wrapper
    return model, build_optim_wrapper(model, config | options)


def step(model, wrapper, factor=1.0):
    torch.manual_seed(0)
    data = model.data_preprocessor({"inputs": torch.randint(256, (4, 3, 32, 32))})
    with wrapper.optim_context(model):
        loss = sum(model.loss(**data).values())
    wrapper.update_params(loss * factor)


def test_muon_takes_the_blocks_matrices_and_skips_a_non_finite_step(clip):
    model, wrapper = wrapped(clip)
    (group,) = (group for group in wrapper.optimizer.param_groups if group.get("muon"))
    assert len(group["params"]) == 4 * (2 + 2)
    before = copy_state(model)
    step(model, wrapper, torch.nan)
    assert_same_bits(model.state_dict(), before)


def test_fp16_scales_the_loss_and_skips_only_the_step_that_overflows(clip):
    model, wrapper = wrapped(clip, precision="fp16")
    exact_model, exact_wrapper = wrapped(clip)
    before = copy_state(model)
    step(model, wrapper, 1e9)
    assert_same_bits(model.state_dict(), before)
    wrapper.check_finite()
    assert wrapper.state_dict()["loss_scaler"]["scale"] == 2**15
    step(model, wrapper, 1e-5)  # unscaled, most of these gradients would vanish in fp16
    step(exact_model, exact_wrapper, 1e-5)
    assert_close(wrapper.grad_norm, exact_wrapper.grad_norm, rtol=0.01, atol=0)
    assert not torch.equal(model.backbone.cls_token, before["backbone.cls_token"])


@pytest.mark.parametrize(
    ("began", "offered", "kept"),
    [
        ("fp32", "fp16", "fp32"),
        ("fp32", "bf16", "fp32"),
        (None, "bf16", "fp32"),
        ("bf16", "bf16", "bf16"),
    ],
)
def test_a_resumed_run_does_not_fall_to_a_lower_precision(clip, monkeypatch, began, offered, kept):
    saved = wrapped(clip)[1].state_dict()
    saved |= {"precision": began}  # format version 3 has none
    monkeypatch.setattr("cmtmae_mm.engine.optim.wrapper.auto_precision", lambda: offered)
    wrapper = wrapped(clip)[1]
    assert wrapper.precision == offered
    wrapper.load_state_dict(saved)
    assert wrapper.precision == kept


@pytest.mark.parametrize("shape", [(16, 16), (16, 64), (64, 16)])
@pytest.mark.parametrize("steps", [1, 3, 5, 8])
def test_orthogonalising_applies_the_quintic_to_the_singular_values(shape, steps):
    matrices = torch.randn(2, *shape) * torch.logspace(0, -2, shape[1])
    u, values, vt = torch.linalg.svd(matrices.double(), full_matrices=False)
    values = values / values.norm(dim=1, keepdim=True)
    for _ in range(steps):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    expected = (u * values[:, None] @ vt).float()
    assert_close(orthogonalise(matrices, steps), expected, atol=2e-3, rtol=0)
