"""What `finetune` chooses by itself."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cmtmae_mm.finetuning.choices import choose_length
from cmtmae_mm.finetuning.request import FinetuneRequest
from cmtmae_mm.tasks import TASKS
from cmtmae_mm.tasks.config_parts import ModelChoices
from cmtmae_mm.weights.spec import EncoderSpec

DINOV2_SMALL = EncoderSpec(384, 12, 6, 1536, patch_size=14, grid=(16, 22))


@pytest.mark.parametrize("task", ["segment", "detect"])
@given(labelled=st.integers(2, 30), unlabelled=st.integers(50, 200))
def test_the_labels_alone_get_at_least_half_the_steps_of_a_taught_run(task, labelled, unlabelled):
    """Otherwise the verdict would credit the unlabelled photos with a longer run's gain."""
    request = FinetuneRequest(task=task, encoder="start", train="labels")
    choices = ModelChoices(DINOV2_SMALL, (256, 352), frozen_blocks=10, head_width=64)

    def steps(photos):
        length = choose_length(request, choices, TASKS[task].on_cpu, photos, scored=30)
        return length.epochs * math.ceil(photos / length.batch)

    assert steps(labelled) >= 0.5 * steps(labelled + unlabelled)


@given(labelled=st.integers(17, 200), unlabelled=st.integers(200, 2000))
def test_a_classifiers_labels_alone_get_the_steps_of_a_taught_run(labelled, unlabelled):
    request = FinetuneRequest(task="classify", encoder="start", train="labels")
    spec = EncoderSpec(384, 12, 6, 1536, patch_size=14, grid=(4, 4))
    choices = ModelChoices(spec, (56, 56), frozen_blocks=3, head_width=64)
    budget = TASKS["classify"].on_cpu
    taught_budget = budget._replace(steps=round(budget.student_share * budget.steps))

    def steps(photos, budget):
        length = choose_length(request, choices, budget, photos, scored=30)
        return length.epochs * math.ceil(photos / length.batch)

    assert steps(labelled, budget) >= steps(labelled + unlabelled, taught_budget)
