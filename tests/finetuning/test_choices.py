"""What `finetune` chooses by itself."""

import math
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cmtmae_mm.finetuning.choices import choose_length
from cmtmae_mm.finetuning.plan import _student_budget
from cmtmae_mm.finetuning.request import FinetuneRequest
from cmtmae_mm.tasks import TASKS
from cmtmae_mm.tasks.config_parts import ModelChoices
from cmtmae_mm.weights.spec import EncoderSpec

DINOV2_SMALL = EncoderSpec(384, 12, 6, 1536, patch_size=14, grid=(16, 22))


@patch("torch.cuda.is_available", lambda: False)
def steps_on_cpu(task, choices, labelled, unlabelled=0):
    request = FinetuneRequest(task=task, encoder="start", train="labels")
    budget = _student_budget(TASKS[task](["a", "b"]), is_taught=bool(unlabelled))
    photos = labelled + unlabelled
    length = choose_length(request, choices, budget, photos, scored=30)
    return length.epochs * math.ceil(photos / length.batch)


@pytest.mark.parametrize("task", ["segment", "detect"])
@given(labelled=st.integers(2, 30), unlabelled=st.integers(50, 200))
def test_the_labels_alone_get_at_least_half_the_steps_of_a_taught_run(task, labelled, unlabelled):
    """Otherwise the verdict would credit the unlabelled photos with a longer run's gain."""
    choices = ModelChoices(DINOV2_SMALL, (256, 352), frozen_blocks=10, head_width=64)
    taught = steps_on_cpu(task, choices, labelled, unlabelled)
    assert steps_on_cpu(task, choices, labelled) >= 0.5 * taught


@given(labelled=st.integers(17, 200), unlabelled=st.integers(200, 2000))
def test_a_classifiers_labels_alone_get_the_steps_of_a_taught_run(labelled, unlabelled):
    spec = EncoderSpec(384, 12, 6, 1536, patch_size=14, grid=(4, 4))
    choices = ModelChoices(spec, (56, 56), frozen_blocks=3, head_width=64)
    taught = steps_on_cpu("classify", choices, labelled, unlabelled)
    assert steps_on_cpu("classify", choices, labelled) >= taught
