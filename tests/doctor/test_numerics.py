"""The checks of mixed precision and of compiled blocks."""

import pytest
import torch

from cmtmae_mm.doctor.numerics import check_numerics
from tests.support import make_model


@pytest.mark.parametrize("fault", ["bf16", "compiled"])
def test_a_wrong_kernel_shows_in_the_gradient(clip, fault):
    model = make_model(clip, stage=2)

    def spoil_gradient(layer, inputs, tokens):
        is_faulty = model.is_compiled if fault == "compiled" else tokens.dtype == torch.bfloat16
        if is_faulty and tokens.requires_grad:
            tokens.register_hook(lambda gradient: -gradient)

    model.neck.decoder_embed.register_forward_hook(spoil_gradient)
    with torch.compiler.set_stance("force_eager"):
        checks = check_numerics(model, "fp32")
    assert {check.name for check in checks if not check.passed} == {fault}


def test_the_compiled_check_traces_the_blocks_and_has_the_teacher_unrounded(clip):
    graphs = []

    def record_and_run(graph, example_inputs):
        graphs.append(graph)
        return graph

    with torch.compiler.set_stance(force_backend=record_and_run):
        mixed, compiled = check_numerics(make_model(clip), "fp32")
    assert graphs
    assert compiled.text.endswith("its gradient 0.00%.")
    assert not mixed.text.endswith("its gradient 0.00%.")
