from itertools import permutations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from cmtmae_mm.models import CollaborativeMasker
from cmtmae_mm.models.masker import GUIDED, UNGUIDED


def draw(masker, attention_map, count):
    return masker(torch.empty(count), attention_map.expand(count, -1))


def frequencies(indices, patches):
    return indices.flatten().bincount(minlength=patches) / len(indices)


@given(
    st.sampled_from(GUIDED + UNGUIDED),
    st.integers(2, 9),
    st.integers(2, 9),
    st.sampled_from([0.25, 0.5, 0.75]),
)
def test_every_strategy_splits_the_patches(strategy, rows, columns, ratio):
    patches = rows * columns
    peaked = torch.eye(patches)[0]  # zeros in a map must do no harm
    mask = draw(CollaborativeMasker((rows, columns), ratio, strategy), peaked, 3)
    assert mask.visible.shape == (3, int(patches * (1 - ratio)))
    assert torch.cat(mask, dim=1).sort().values.tolist() == [list(range(patches))] * 3


@pytest.mark.parametrize(("strategy", "part"), [("keep_sampled", 0), ("hide_sampled", 1)])
def test_frequencies_are_those_of_drawing_without_replacement(strategy, part):
    weights = torch.tensor([0.5, 0.3, 0.15, 0.05])
    expected = torch.zeros(4)
    for first, second in permutations(range(4), 2):
        expected[[first, second]] += weights[first] * weights[second] / (1 - weights[first])
    mask = draw(CollaborativeMasker((2, 2), 0.5, strategy), weights, 40_000)
    assert_close(frequencies(mask[part], 4), expected, rtol=0, atol=0.01)


def test_hide_top_hides_the_largest():
    mask = draw(CollaborativeMasker((2, 2), 0.5, "hide_top"), torch.tensor([0.2, 0.4, 0.1, 0.3]), 1)
    assert set(mask.hidden[0].tolist()) == {1, 3}


def test_the_predicted_share_ignores_the_map():
    masker = CollaborativeMasker((2, 2), 0.75, "keep_top", predicted=1 / 3)
    hidden = draw(masker, torch.tensor([0.7, 0.2, 0.09, 0.01]), 20_000).hidden
    assert_close(frequencies(hidden, 4), torch.tensor([0, 1, 1, 1]) / 3, rtol=0, atol=0.015)


def test_grid_keeps_the_same_corner_of_every_cell():
    for visible in draw(CollaborativeMasker((4, 6), 0.75, "grid"), torch.ones(24), 8).visible:
        assert len({(int(i) // 6 % 2, int(i) % 2) for i in visible}) == 1


def test_block_masks_have_far_fewer_edges_than_random_ones():
    def edges(strategy):
        visible = draw(CollaborativeMasker((14, 14), 0.5, strategy), torch.ones(196), 50).visible
        return torch.zeros(50, 196).scatter(1, visible, 1).view(50, 14, 14).diff().abs().sum()

    assert edges("block") < edges("random") / 3


def test_head_merging_and_rescaling_options():
    attention = torch.tensor([[[0.1, 0.3], [0.3, 0.1]]])
    assert_close(CollaborativeMasker((1, 2), 0.5).to_map(attention), torch.tensor([[0.5, 0.5]]))
    raw_max = CollaborativeMasker((1, 2), 0.5, heads="max", rescale=False)
    assert_close(raw_max.to_map(attention), torch.tensor([[0.3, 0.3]]))
