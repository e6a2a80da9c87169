import pytest
import torch

from tests.support import make_model

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "compile_blocks", [False, pytest.param(True, marks=pytest.mark.gpu(only="real"))]
)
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
