"""The kernels of AMD's CPUs, forced on any CPU that has oneDNN."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from cmtmae_mm.errors import Interrupted
from cmtmae_mm.models import CMTMAEViT
from cmtmae_mm.runtime import kernels
from tests.support import ARCH, assert_same_bits, final_state, perturb, run_config, stop_at, train

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
ONEDNN, FUSED = "_linear_pointwise", "_scaled_dot_product_flash_attention_for_cpu"
mkl_is_slow = kernels.mkl_is_slow.__wrapped__


@pytest.fixture(scope="module", autouse=True)
def amd():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "mkl_is_slow", lambda: True)
        patch.setattr(kernels, "FEWEST_ROWS", 1)
        patch.setattr(kernels, "MANY_ROWS", 30)
        yield


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.overloadpacket.__name__)
        return function(*args, **kwargs or {})


def in_float64(tensors):
    return [tensor.detach().double().requires_grad_() for tensor in tensors]


def gradients(output, inputs):
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    return torch.autograd.grad((output * weights).sum(), inputs)


@given(st.integers(1, 5), st.integers(1, 40), st.sampled_from([1, 7, 64, 1024]), st.data())
def test_the_linear_layer_and_its_gradients_equal_the_equation(images, tokens, width, data):
    outputs, step = data.draw(st.sampled_from([1, 9, 1024])), data.draw(st.integers(1, 2))
    shapes = (images, tokens, width), (outputs, width), (outputs,)
    inputs = [torch.randn(*s[:-1], step * s[-1])[..., ::step].requires_grad_() for s in shapes]
    x, weight, bias = exact = in_float64(inputs)
    with Operators() as operators:
        output = kernels.linear(*inputs)
        results = [output, *gradients(output, inputs)]
    expected = x @ weight.T + bias
    assert_close(
        [result.double() for result in results],
        [expected, *gradients(expected, exact)],
        atol=1e-3,
        rtol=1e-4,
    )
    assert operators.names.count(ONEDNN) == 3


@torch.no_grad()
def test_a_frozen_linear_layer_in_bf16_equals_the_equation():
    x, weight, bias = (torch.randn(shape).bfloat16() for shape in ((2, 9, 64), (7, 64), (7,)))
    with Operators() as operators:
        found = kernels.linear(x, weight, bias)
    expected = x.double() @ weight.double().T + bias.double()
    assert_close(found.double(), expected, atol=0, rtol=2**-8)
    assert ONEDNN in operators.names


def test_the_linear_layer_has_second_derivatives():
    x, weight = torch.randn(6, 4, requires_grad=True), torch.randn(3, 4, requires_grad=True)
    (first,) = torch.autograd.grad(kernels.linear(x, weight).square().sum(), x, create_graph=True)
    assert_close(gradients(first, weight), gradients(2 * x @ weight.T @ weight, weight))


@pytest.mark.parametrize("most_logits", [kernels.MOST_LOGITS, 0], ids=["unfused", "long"])
@pytest.mark.parametrize("scale", [None, 0.5])
def test_attention_in_bf16_equals_the_equation(monkeypatch, most_logits, scale):
    monkeypatch.setattr(kernels, "MOST_LOGITS", most_logits)
    qkv = [torch.randn(2, count, 3, 16).bfloat16().requires_grad_() for count in (5, 9, 9)]
    q, k, v = exact = in_float64(qkv)
    with Operators() as operators, torch.autocast("cpu", torch.bfloat16):
        found = kernels.attend(*qkv, scale)
    weights = (torch.einsum("bqhd,bkhd->bhqk", q, k) * (scale or 1 / 4)).softmax(-1)
    expected = torch.einsum("bhqk,bkhd->bqhd", weights, v)
    pairs = [found, *gradients(found, qkv)], [expected, *gradients(expected, exact)]
    for ours, right in zip(*pairs, strict=True):
        assert (ours - right).norm() < 0.02 * right.norm()
    assert (FUSED in operators.names) == (most_logits == 0)


def test_exports_get_the_standard_operators():
    vit, images = perturb(CMTMAEViT(ARCH, 32, 8)).eval(), torch.randn(2, 3, 32, 32)
    with Operators() as operators:
        expected = vit(images)
    assert operators.names.count(ONEDNN) == 8
    for strict in (False, True):
        program = torch.export.export(vit, (images,), strict=strict)
        assert "mkldnn" not in str(program.graph)
        assert_close(program.module()(images), expected)
    assert "OneDnn" not in str(torch.jit.trace(vit, images).inlined_graph)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_stopped_run_resumes_bit_for_bit(clip, photos, tmp_path, precision):
    options = {"optim_wrapper.precision": precision, "optim_wrapper.optimizer.type": "MuonAdamW"}
    train(run_config(clip, photos, tmp_path / "whole", options=options))
    with pytest.raises(Interrupted):
        train(run_config(clip, photos, tmp_path, options=options), stop_at(3))
    train(run_config(clip, photos, tmp_path, options=options))
    assert_same_bits(final_state(tmp_path), final_state(tmp_path / "whole"))


@pytest.mark.parametrize(
    ("vendor", "features", "expected"),
    [
        ("AuthenticAMD", "AVX512", True),
        ("AuthenticAMD", "AVX2", False),
        ("GenuineIntel", "AVX512", False),
    ],
)
def test_the_choice_follows_the_cpus_make_and_features(monkeypatch, vendor, features, expected):
    monkeypatch.setattr(kernels.Path, "read_text", lambda path: f"vendor_id\t: {vendor}\n")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: features)
    assert mkl_is_slow() == expected


def test_a_linear_layers_output_may_be_changed_in_place():
    x, weight = torch.randn(2, 6, 4), torch.randn(3, 4, requires_grad=True)
    found, expected = kernels.linear(x, weight).relu_(), (x @ weight.T).relu()
    assert_close(gradients(found, weight), gradients(expected, weight))


def test_its_flops_are_counted_as_on_any_cpu():
    with FlopCounterMode(display=False, custom_mapping=kernels.flop_formulas()) as counter:
        kernels.linear(torch.randn(2, 6, 4), torch.randn(3, 4))
    assert counter.get_total_flops() == 2 * 12 * 4 * 3
