import pytest
import torch
from mmengine.optim import build_optim_wrapper

from cmtmae_mm.engine.config import load_config
from tests.support import make_model

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("compile_blocks", [False, True])
def test_bf16_on_the_gpu_gives_the_cpus_loss(clip, compile_blocks):
    options = dict(stage=2, masker=dict(strategy="keep_top"))
    batch = {"inputs": torch.randint(256, (64, 3, 32, 32), dtype=torch.uint8)}
    model = make_model(clip, **options)
    expected = model.loss(**model.data_preprocessor(batch))
    model = make_model(clip, compile_blocks=compile_blocks, **options).cuda()
    model.target_generator.tower.bfloat16()
    with torch.autocast("cuda", torch.bfloat16):
        found = model.loss(**model.data_preprocessor(batch))
    torch.testing.assert_close(found, expected, rtol=0.03, atol=0, check_device=False)


def test_a_step_never_waits_for_the_gpu(clip):
    model = make_model(clip, stage=2).cuda()
    optimizer = build_optim_wrapper(model, load_config("cmtmae_vit-b_stage2.py").optim_wrapper)
    batch = {"inputs": torch.randint(256, (8, 3, 32, 32), dtype=torch.uint8).pin_memory()}
    model.train_step(batch, optimizer)
    before = model.backbone.cls_token.clone()
    torch.cuda.set_sync_debug_mode("error")
    try:
        model.train_step(batch, optimizer)
        model.momentum_encoder.update(model.backbone)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not torch.equal(model.backbone.cls_token, before)
