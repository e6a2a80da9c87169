"""The training step under `torch.compile`. test_cmtmae.py checks its values with real kernels."""

import pickle
from functools import cache, partial

import pytest
import torch
from torch.testing import assert_close

from cmtmae_mm.runtime import compiling
from tests.models.support import random_batch
from tests.support import DECODER, make_model


@pytest.fixture
def operators(monkeypatch):
    """Runs each graph as it was traced, refuses a break in one, and collects their operators."""
    names = set()

    def run_as_traced(graph, inputs):
        names.update(str(node.target) for node in graph.graph.nodes)
        return graph

    compile_whole = partial(torch.compile, backend=run_as_traced, fullgraph=True)
    monkeypatch.setattr(torch, "compile", compile_whole)
    monkeypatch.setattr(compiling, "_compiled", cache(compiling._compiled.__wrapped__))
    torch.compiler.reset()
    with torch._dynamo.config.patch(suppress_errors=False):
        yield names


def all_gradients(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])


@pytest.mark.parametrize("neck", ["CMTMAEDecoder", "PromptingDecoder"])
def test_no_compiled_region_breaks_its_graph_and_the_names_stay(clip, operators, neck):
    changes = dict(
        stage=2,
        neck=DECODER | dict(type=neck),
        head=dict(visible_weight=0.7),
        masker=dict(masks_per_image=2, predicted=0.5),
    )
    compiled = make_model(clip, compile_blocks=True, **changes)
    eager = make_model(clip, **changes)
    _, inputs = random_batch(eager)
    with compiled.fixed_masks():
        losses = compiled.loss(inputs)
    with eager.fixed_masks():
        assert_close(losses, eager.loss(inputs))
    for operator in ("scaled_dot_product_attention", "clamp_min", "index_select"):
        assert any(operator in name for name in operators)
    assert pickle.loads(pickle.dumps(compiled)).state_dict().keys() == eager.state_dict().keys()


@pytest.mark.parametrize("compiled", [False, True])
def test_bf16_comes_near_the_gradients_of_fp32(clip, operators, compiled):
    """The tokens pass from block to block in bf16."""
    changes = dict(stage=2, masker=dict(strategy="random"))
    exact = make_model(clip, **changes)
    rough = make_model(clip, compile_blocks=compiled, **changes)
    _, inputs = random_batch(exact, 8)
    with exact.fixed_masks():
        sum(exact.loss(inputs).values()).backward()
    with torch.autocast("cpu", torch.bfloat16), rough.fixed_masks():
        total = sum(rough.loss(inputs).values())
        assert rough.backbone._embed(inputs).dtype == torch.bfloat16
    total.backward()
    expected = all_gradients(exact)
    assert (all_gradients(rough) - expected).norm() < 0.03 * expected.norm()
    assert any("_addmm_activation" in name for name in operators) == compiled
