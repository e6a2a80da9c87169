from itertools import product

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from cmtmae_mm.models.vitdet import WindowedViT, relative_attention
from tests.support import ARCH, perturb


@given(st.integers(1, 4), st.integers(1, 4), st.integers(0, 1))
def test_relative_attention_equals_an_explicit_bias(rows, columns, leading):
    qkv = torch.randn(3, 2, leading + rows * columns, 2, 6, dtype=torch.float64, requires_grad=True)
    tables = tuple(
        torch.randn(2 * n - 1, 6, dtype=torch.float64, requires_grad=True) for n in (rows, columns)
    )
    q, k, v = qkv.transpose(2, 3)
    logits = q @ k.mT / 6**0.5
    places = list(enumerate(product(range(rows), range(columns)), leading))
    for (i, (y, x)), (j, (other_y, other_x)) in product(places, places):
        offset = tables[0][y - other_y + rows - 1] + tables[1][x - other_x + columns - 1]
        logits[:, :, i, j] += q[:, :, i] @ offset
    expected = (logits.softmax(-1) @ v).transpose(1, 2).flatten(2)
    found = relative_attention(qkv.unbind(), (rows, columns), tables)
    assert_close(found, expected)
    assert_close(
        *(torch.autograd.grad(out.square().sum(), (qkv, *tables)) for out in (found, expected))
    )


def test_a_patch_reaches_its_window_only_until_a_global_block():
    def reached(global_blocks):
        options = dict(arch=ARCH, img_size=32, patch_size=8, window_size=2)
        vit = perturb(WindowedViT(global_blocks=global_blocks, **options))
        images = torch.randn(1, 3, 24, 40)
        changed = images.clone()
        changed[..., 8:16, 16:24] += 1
        return ((vit(images)[0] - vit(changed)[0]).abs().sum(1)[0] > 1e-6).int().tolist()

    assert reached([]) == [[0, 0, 1, 1, 0], [0, 0, 1, 1, 0], [0, 0, 0, 0, 0]]
    assert reached([1]) == [[1] * 5] * 3


def test_a_frozen_block_has_frozen_relative_positions():
    vit = WindowedViT(arch=ARCH, img_size=32, patch_size=8, frozen_blocks=1)
    trained = [name for name, p in vit.named_parameters() if p.requires_grad and "rel_pos" in name]
    assert trained == ["layers.1.rel_pos_rows", "layers.1.rel_pos_columns"]
