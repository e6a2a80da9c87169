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


@cache
def mkl_is_slow() -> bool:
    """True on AMD's CPUs with AVX-512, which torch's MKL leaves unused and its oneDNN uses."""
    description = Path("/proc/cpuinfo")
    is_amd = description.is_file() and "AuthenticAMD" in description.read_text()
    return is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _is_traced(x: Tensor) -> bool:
    """Compilers and exporters get the standard operators."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or type(x) is not Tensor


def _avoids_mkl(x: Tensor) -> bool:
    return not _is_traced(x) and x.is_cpu and mkl_is_slow() and bool(torch.backends.mkldnn.enabled)


def _takes_onednn(x: Tensor, weight: Tensor) -> bool:
    """torch itself hands bf16 products to oneDNN, but copies the bias into the result first."""
    if not _avoids_mkl(x) or not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        return False
    is_fp32 = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    is_frozen_bf16 = x.dtype == weight.dtype == torch.bfloat16 and not torch.is_grad_enabled()
    return (is_fp32 or is_frozen_bf16) and x.ndim > 1 and x.numel() >= FEWEST_ROWS * x.shape[-1] > 0


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`."""
    if not _takes_onednn(x, weight):
        return F.linear(x, weight, bias)
    # For more dimensions the operator returns a view, which autograd forbids changing in place.
    return _OneDnnLinear.apply(x.flatten(0, -2), weight, bias).unflatten(0, x.shape[:-1])


def autocasts_to_bf16(x: Tensor) -> bool:
    device = x.device.type
    return torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.bfloat16


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor, approximate: str) -> Tensor:
    """A linear layer and GELU, without gradients.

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
    """`torch.bmm`, for a few large matrices."""
    if not _takes_onednn(left[0], right):
        return torch.bmm(left, right)
    return torch.stack([linear(a, b.T) for a, b in zip(left, right, strict=True)])


class _OneDnnLinear(torch.autograd.Function):
    """oneDNN's linear layer has no derivative in torch, but its gradients are linear layers too."""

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
        context.save_for_backward(x if context.needs_input_grad[1] else None, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight = context.saved_tensors
        for_input, for_weight, for_bias = context.needs_input_grad
        gradient = gradient.contiguous()
        return (
            linear(gradient, weight.T) if for_input else None,
            _weight_gradient(gradient, x) if for_weight else None,
            gradient.sum(0) if for_bias else None,
        )


def _weight_gradient(gradient: Tensor, x: Tensor) -> Tensor:
    """gradient.T @ x. It is quickest with the narrower of the two in the weight's place."""
    if gradient.shape[1] >= x.shape[1]:
        return linear(gradient.T, x.T)
    return linear(x.T, gradient.T).T.contiguous()


def flop_formulas() -> dict[Any, Callable]:
    """What torch's `FlopCounterMode` needs to count the same work on every CPU."""

    def of_linear(x: torch.Size, weight: torch.Size, *args: Any, **kwargs: Any) -> int:
        return 2 * x.numel() * weight[0]

    operator = getattr(torch.ops.mkldnn, "_linear_pointwise", None)
    return {operator: of_linear} if operator else {}


class Linear(nn.Linear):
    """`nn.Linear` on the device's fastest kernel."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def use_fast_linears(network: nn.Module) -> None:
    """Turns another library's plain linear layers into `Linear`, in place."""
    for layer in network.modules():
        is_mmcv_wrapper = type(layer).__module__ == "mmcv.cnn.bricks.wrappers"
        if type(layer) is nn.Linear or (is_mmcv_wrapper and isinstance(layer, nn.Linear)):
            layer.__class__ = Linear


def attend(q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
    """Attention from queries, keys and values (B, T, H, d) to (B, queries, H, d)."""
    q, k, v = (part.transpose(1, 2) for part in (q, k, v))
    if q.dtype != torch.bfloat16 or not _avoids_mkl(q):
        return F.scaled_dot_product_attention(q, k, v, scale=scale).transpose(1, 2)
    # The fused kernel takes its bf16 products from MKL.
    with torch.autocast("cpu", enabled=False):
        if q.shape[:-1].numel() * k.shape[2] > MOST_LOGITS:
            mixed = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), scale=scale)
        else:
            logits = (q * (scale or q.shape[-1] ** -0.5)) @ k.mT
            mixed = logits.softmax(-1) @ v
    return mixed.to(q.dtype).transpose(1, 2)
