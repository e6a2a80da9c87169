"""The order of images depends on the seed and the step alone."""

from dataclasses import replace
from itertools import chain

from hypothesis import given
from hypothesis import strategies as st

from cmtmae_mm.data.sampler import StepSampler

SMALL = st.integers(1, 4)


@given(st.integers(1, 60), SMALL, SMALL, SMALL, st.integers(0, 3))
def test_any_split_and_any_start_sees_the_same_draws(images, batch, accumulation, ranks, start):
    whole = StepSampler(images, batch * accumulation * ranks, epochs=3, seed=1)
    split = replace(whole, batch_size=batch, accumulation=accumulation, world_size=ranks)
    samplers = [replace(split, rank=rank, start=start) for rank in range(ranks)]
    merged = []
    for micro_batch_of_each_rank in zip(*samplers, strict=True):
        merged += chain(*micro_batch_of_each_rank)
    assert merged == list(chain(*list(whole)[start:]))
    assert len(set(merged)) == len(merged)


def test_an_epoch_shows_each_image_once_in_a_new_order():
    sampler = StepSampler(12, 4, epochs=2, seed=0)
    shown = [draw.image for draw in chain(*sampler)]
    assert sorted(shown[:12]) == sorted(shown[12:]) == list(range(12))
    assert shown[:12] != shown[12:]
    assert list(replace(sampler, seed=1)) != list(sampler)
