"""CPU stand-ins for the kernels that only CUDA has."""

import torch
from torch.utils._pytree import tree_map_only

from tests.simulated.rules import PRODUCTS


def run(operator, args, kwargs):
    """Runs an operator of the card on host tensors."""
    name = operator._opname
    if name in SYNC_BATCH_NORM:
        return SYNC_BATCH_NORM[name](*args)
    if name in ("_softmax", "_log_softmax") and args[2]:  # from half to float
        return operator(args[0].float(), args[1], False)
    if name.endswith("softmax_backward_data"):
        return operator(*args[:3], args[0].dtype).to(args[3])
    is_slow_in_half = name in PRODUCTS or "_aa" in name or "roi_align" in name
    if is_slow_in_half and args[0].dtype.itemsize == 2:
        wide = operator(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs)
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(args[0].dtype), wide)
    return operator(*args, **kwargs)


def attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, **_):
    """torch would ask the driver which kernel to take."""
    if not q.dtype == k.dtype == v.dtype:
        raise RuntimeError("Expected query, key, and value to have the same dtype")
    if attn_mask is not None:  # flash attention gives it no gradient
        if attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(q.dtype)
        kernel = torch.ops.aten._scaled_dot_product_attention_math
        return kernel(q, k, v, attn_mask, dropout_p, is_causal, scale=scale)[0]
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return kernel(q, k, v, dropout_p, is_causal, scale=scale)[0]


def _by_channel(values, x):
    return values.float().view(1, -1, *[1] * (x.ndim - 2))


def _other_dimensions(x):
    return [0, *range(2, x.ndim)]


def _statistics(x, eps):
    variance, mean = torch.var_mean(x.float(), _other_dimensions(x), correction=0)
    return mean, (variance + eps).rsqrt()


def _merge(x, means, inverses, running_mean, running_var, momentum, eps, counts):
    count = counts.sum()
    shares = (counts / count)[:, None]
    mean = (shares * means).sum(0)
    variance = (shares * (inverses**-2 - eps + (means - mean) ** 2)).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * count / (count - 1), momentum)
    return mean, (variance + eps).rsqrt()


def _normalise(x, weight, bias, mean, inverse, eps):
    scale = inverse if weight is None else inverse * weight
    y = (x - _by_channel(mean, x)) * _by_channel(scale, x)
    return (y if bias is None else y + _by_channel(bias, x)).to(x.dtype)


def _gradient_sums(dy, x, mean, inverse, *_):
    total = dy.float().sum(_other_dimensions(x))
    centred = (dy * (x - _by_channel(mean, x))).sum(_other_dimensions(x))
    return total, centred, centred * inverse, total.clone()


def _gradient(dy, x, mean, inverse, weight, total, centred, counts):
    count = counts.sum()
    scale = inverse if weight is None else inverse * weight
    slope = _by_channel(centred / count * inverse**2, x)
    dx = dy - _by_channel(total / count, x) - (x - _by_channel(mean, x)) * slope
    return (dx * _by_channel(scale, x)).to(x.dtype)


SYNC_BATCH_NORM = {
    "batch_norm_stats": _statistics,
    "batch_norm_gather_stats_with_counts": _merge,
    "batch_norm_elemt": _normalise,
    "batch_norm_backward_reduce": _gradient_sums,
    "batch_norm_backward_elemt": _gradient,
}
