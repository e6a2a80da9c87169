import torch
from hypothesis import given
from hypothesis import strategies as st
from mmpretrain.models import MAEViT, VisionTransformer
from torch.testing import assert_close

from cmtmae_mm.models import CMTMAEViT
from cmtmae_mm.models.tokens import take
from tests.support import ARCH, perturb

sides = st.integers(1, 5)


@given(sides, sides, sides, sides)
def test_plain_forward_is_unmasked_and_equals_the_stock_vit(
    rows, columns, other_rows, other_columns
):
    options = dict(arch=ARCH, img_size=(8 * rows, 8 * columns), patch_size=8, out_type="raw")
    ours, stock = perturb(CMTMAEViT(**options)), VisionTransformer(**options)
    stock.load_state_dict(ours.state_dict())
    images = torch.randn(2, 3, 8 * other_rows, 8 * other_columns)
    assert_close(ours(images), stock(images))


@given(st.integers(2, 5), st.integers(2, 5), st.randoms(use_true_random=False))
def test_hidden_pixels_do_not_reach_the_visible_encoding(rows, columns, random):
    vit = CMTMAEViT(ARCH, (8 * rows, 8 * columns), 8)
    visible = torch.tensor([random.sample(range(rows * columns), 2)])
    shown = torch.zeros(rows * columns).index_fill(0, visible[0], 1).view(rows, columns)
    shown = torch.kron(shown, torch.ones(8, 8)).bool()
    images = torch.randn(1, 3, *shown.shape)
    encoding = vit.encode_visible(images, visible)
    assert torch.equal(vit.encode_visible(images.where(shown, torch.nan), visible), encoding)
    assert not torch.allclose(vit.encode_visible(images.where(~shown, 0), visible), encoding)


@given(st.integers(1, 30), st.integers(1, 3))
def test_a_partly_computed_last_block_equals_the_whole_one(count, masks):
    vit, images = perturb(CMTMAEViT(ARCH, 32, 8, final_norm=False)), torch.randn(2, 3, 32, 32)
    rows = torch.randint(17, (2 * masks, count))
    expected = torch.stack([vit(images)[0][i // masks, row] for i, row in enumerate(rows)])
    assert_close(vit.forward_with_attention(images).features(rows), expected)
    assert_close(take(vit(images)[0], rows), expected)


def test_positions_exist_before_init_and_are_mmpretrains_on_a_square():
    stock = MAEViT(ARCH, 32, 8)
    stock.init_weights()
    assert_close(CMTMAEViT(ARCH, 32, 8).pos_embed, stock.pos_embed)


def test_positions_on_a_non_square_grid_encode_row_then_column():
    table = CMTMAEViT(ARCH, (16, 40), 8).pos_embed[0, 1:].view(2, 5, 32)
    assert_close(table[..., 0], torch.arange(2.0).sin()[:, None].expand(2, 5))
    assert_close(table[..., 16], torch.arange(5.0).sin().expand(2, 5))


def test_train_and_eval_return_the_module():
    vit = CMTMAEViT(ARCH, 32, 8)
    assert vit.eval() is vit
    assert not vit.training
    assert vit.train() is vit
