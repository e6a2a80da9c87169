"""The fastest matrix product and attention for each device.

The choice follows the CPU's make and features and the tensors' shapes. It never follows a timing,
so a resumed run rounds as it did before.
"""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

FEWEST_ROWS = 32  # below this, oneDNN's packing of the weight costs more than it saves
MANY_ROWS = 6000  # above this, oneDNN is a quarter faster with the weight transposed in memory
ALIASING_WIDTH = 1024  # rows that are a multiple of this apart evict each other from the cache
MOST_LOGITS = 2**26  # that unfused attention may hold at once


class Linear(nn.Linear):
    """An `nn.Linear` that runs on the device's fastest kernel."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def use_fast_linears(network: nn.Module) -> None:
    """Turns another library's plain linear layers into `Linear`, in place."""
    for layer in network.modules():
        is_mmcv_wrapper = type(layer).__module__ == "mmcv.cnn.bricks.wrappers"
        if type(layer) is nn.Linear or (is_mmcv_wrapper and isinstance(layer, nn.Linear)):
            layer.__class__ = Linear


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes `F.linear` on the device's fastest kernel."""
    if not _suits_onednn(x, weight):
        return F.linear(x, weight, bias)
    # For more dimensions the operator returns a view, which autograd forbids changing in place.
    rows = x.flatten(0, -2)
    return _OneDnnLinear.apply(rows, weight, bias).unflatten(0, x.shape[:-1])


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor, approximate: str) -> Tensor:
    """Computes a linear layer and GELU, without gradients.

    Compiled in bf16 they are one kernel on a GPU. That has GELU's tanh form, which differs by at
    most 0.0005.
    """
    if torch.compiler.is_compiling() and (x.dtype == torch.bfloat16 or autocasts_to_bf16(x)):
        rows = x.flatten(0, -2).bfloat16()
        result = torch._addmm_activation(bias.bfloat16(), rows, weight.T.bfloat16(), use_gelu=True)
        return result.unflatten(0, x.shape[:-1])
    gelu = F.gelu if _is_traced(x) else torch.ops.aten.gelu_
    return gelu(linear(x, weight, bias), approximate=approximate)


def batched_product(left: Tensor, right: Tensor) -> Tensor:
    """Computes `torch.bmm` for a few large matrices, without gradients."""
    if not _suits_onednn(left[0], right):
        return torch.bmm(left, right)
    pairs = zip(left, right, strict=True)
    return torch.stack([_OneDnnLinear.forward(a, b.T, bias=None) for a, b in pairs])


def attend(q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
    """Computes attention from queries, keys and values (B, T, H, d) to (B, queries, H, d)."""
    q, k, v = (part.transpose(1, 2) for part in (q, k, v))
    if q.dtype == torch.bfloat16 and _avoids_mkl(q):
        mixed = _attend_without_mkl_bf16(q, k, v, scale)
    else:
        mixed = F.scaled_dot_product_attention(q, k, v, scale=scale)
    return mixed.transpose(1, 2)


def _attend_without_mkl_bf16(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    """Attends unfused, or else in fp32, since the fused kernel takes its bf16 products from MKL."""
    logit_count = q.shape[:-1].numel() * k.shape[2]
    with torch.autocast("cpu", enabled=False):
        if logit_count > MOST_LOGITS:
            mixed = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), scale=scale)
        else:
            scale = scale or q.shape[-1] ** -0.5
            logits = (q * scale) @ k.mT
            mixed = logits.softmax(-1) @ v
    return mixed.to(q.dtype)


def flop_formulas() -> dict[Any, Callable]:
    """Returns what torch's `FlopCounterMode` needs to count the same work on every CPU."""

    def linear_flops(x: torch.Size, weight: torch.Size, *args: Any, **kwargs: Any) -> int:
        return 2 * x.numel() * weight[0]

    return {torch.ops.mkldnn._linear_pointwise: linear_flops} if _has_onednn_linear() else {}


# Choosing a kernel.


@cache
def mkl_is_slow() -> bool:
    """Whether this is an AMD CPU with AVX-512, which torch's oneDNN uses and its MKL does not."""
    cpu_info = Path("/proc/cpuinfo")
    is_amd = cpu_info.is_file() and "AuthenticAMD" in cpu_info.read_text()
    return is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512"


def autocasts_to_bf16(x: Tensor) -> bool:
    device = x.device.type
    return torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.bfloat16


def _is_traced(x: Tensor) -> bool:
    """Whether a compiler or an exporter is at work, which needs the standard operators."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or type(x) is not Tensor


def _avoids_mkl(x: Tensor) -> bool:
    return not _is_traced(x) and x.is_cpu and mkl_is_slow() and bool(torch.backends.mkldnn.enabled)


def _has_onednn_linear() -> bool:
    return hasattr(torch.ops.mkldnn, "_linear_pointwise")


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    """Whether a linear layer is faster if we hand it to oneDNN ourselves."""
    if not _avoids_mkl(x) or not _has_onednn_linear():
        return False
    is_fp32 = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    # torch hands bf16 products to oneDNN too, but copies the bias into the result first.
    is_frozen_bf16 = x.dtype == weight.dtype == torch.bfloat16 and not torch.is_grad_enabled()
    has_enough_rows = x.ndim > 1 and x.numel() >= FEWEST_ROWS * x.shape[-1] > 0
    return (is_fp32 or is_frozen_bf16) and has_enough_rows


# oneDNN's linear layer.


class _OneDnnLinear(torch.autograd.Function):
    """Gives oneDNN's linear layer the derivative that torch lacks, as two more linear layers."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # oneDNN is fast for a dense matrix and for its transpose, and for no other strides.
        suits_transposing = len(weight) % ALIASING_WIDTH != 0
        if suits_transposing and (weight.T.is_contiguous() or len(x) > MANY_ROWS):
            weight = weight.T.contiguous().T
        else:
            weight = weight.contiguous()
        bias = None if bias is None else bias.contiguous()
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")

    @staticmethod
    def setup_context(context: Any, inputs: tuple, output: Tensor) -> None:
        x, weight, _ = inputs
        _, needs_weight, _ = context.needs_input_grad
        context.save_for_backward(x if needs_weight else None, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight = context.saved_tensors
        needs_x, needs_weight, needs_bias = context.needs_input_grad
        gradient = gradient.contiguous()
        return (
            linear(gradient, weight.T) if needs_x else None,
            _weight_gradient(gradient, x) if needs_weight else None,
            gradient.sum(0) if needs_bias else None,
        )


def _weight_gradient(gradient: Tensor, x: Tensor) -> Tensor:
    """Returns `gradient.T @ x`, which is quickest with the narrower one in the weight's place."""
    if gradient.shape[1] >= x.shape[1]:
        return linear(gradient.T, x.T)
    return linear(x.T, gradient.T).T.contiguous()
