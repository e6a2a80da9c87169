"""torch's FLOP counter, with the operators that it lacks. Its formulas take tensors' shapes."""

from functools import cache
from typing import Any

import torch
from torch.utils import flop_counter

from cmtmae_mm.runtime.kernels import flop_formulas


def flop_counter_mode() -> flop_counter.FlopCounterMode:
    formulas = {
        torch.ops.aten._addmm_activation: _product_with_activation,
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention,
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: _attention_backward,
    }
    return flop_counter.FlopCounterMode(display=False, custom_mapping=formulas | flop_formulas())


def flops_of(operator: Any, args: Any, kwargs: Any, result: Any) -> int:
    """Returns the FLOPs of one call. Only products, convolutions and attention have any."""
    formula = _all_formulas().get(operator)
    return formula(*args, **kwargs, out_val=result) if formula else 0


@cache
def _all_formulas() -> dict:
    return flop_counter_mode().flop_registry


def _product_with_activation(bias: Any, left: Any, right: Any, *args: Any, **kwargs: Any) -> int:
    return 2 * left.numel() * right[1]


def _attention(q: Any, k: Any, v: Any, *args: Any, **kwargs: Any) -> int:
    return flop_counter.sdpa_flop_count(q, k, v)


def _attention_backward(gradient: Any, q: Any, k: Any, v: Any, *args: Any, **kwargs: Any) -> int:
    return flop_counter.sdpa_backward_flop_count(gradient, q, k, v)
