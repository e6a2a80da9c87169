import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from cmtmae_mm.tasks.segment.task import MeanIoULoss

losses = pytest.importorskip("mmseg.models.losses")


@settings(max_examples=20)
@given(st.integers(2, 6), st.integers(0, 2**16))
def test_it_equals_mmsegs_loss_and_gradient(classes, seed):
    torch.manual_seed(seed)
    logits = torch.randn(2, classes + 1, 5, 7, requires_grad=True)  # one class is absent
    labels = torch.randint(classes, (2, 5, 7))
    labels[:, 0] = 255
    found = MeanIoULoss()(logits, labels, ignore_index=255)
    expected = losses.LovaszLoss(reduction="none")(logits, labels, ignore_index=255)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(loss, logits) for loss in (found, expected)))


def test_a_batch_that_is_all_ignored_has_no_loss():
    logits = torch.randn(1, 2, 3, 3, requires_grad=True)
    loss = MeanIoULoss()(logits, torch.full((1, 3, 3), 255), ignore_index=255)
    loss.backward()
    assert loss == 0
    assert not logits.grad.any()
