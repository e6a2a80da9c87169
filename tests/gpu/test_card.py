"""The faults that the other tests rely on the card to show. A real card must show them too."""

import pytest
import torch

from cmtmae_mm.models import CMTMAE, CollaborativeMasker
from tests.gpu.small import NoWaits, vit_b
from tests.support import train

pytestmark = pytest.mark.gpu


def test_a_tensor_left_on_the_cpu_is_caught(clip, photos, tmp_path, monkeypatch):
    guided = CollaborativeMasker._guided_scores
    monkeypatch.setattr(
        CollaborativeMasker,
        "_guided_scores",
        lambda *args: guided(*args[:2], torch.rand(args[2].shape)),
    )
    with pytest.raises(RuntimeError, match="same device"):
        train(vit_b(clip, photos, tmp_path))


@pytest.mark.parametrize(
    "wait",
    [float, lambda x: x.cpu(), lambda x: x[x > 0], lambda x: torch.ones(2).to(x.device)],
    ids=["item", "download", "boolean-index", "upload"],
)
def test_a_wait_inside_a_step_is_caught(clip, photos, tmp_path, monkeypatch, wait):
    loss = CMTMAE.loss

    def waiting(model, inputs, *args, **kwargs):
        wait(inputs[0, 0, 0, :1])
        return loss(model, inputs, *args, **kwargs)

    monkeypatch.setattr(CMTMAE, "loss", waiting)
    try:
        with pytest.raises(RuntimeError, match="synchronizing"):
            train(vit_b(clip, photos, tmp_path), NoWaits())
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_torch_takes_its_cuda_paths():
    x = torch.ones(2, 2, device="cuda")
    with torch.autocast("cuda", torch.float16):
        assert ((x @ x).dtype, (x @ x).softmax(0).dtype) == (torch.float16, torch.float32)
    with pytest.raises(TypeError, match="cuda"):
        x.numpy()
