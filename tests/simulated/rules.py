"""What CUDA's kernels refuse, and which of them make the host wait."""

import torch

from tests.simulated.card import CARD

WAITING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "histc", "nms"),
    *("_unique2", "unique_dim", "unique_consecutive", "_linalg_check_errors", "_linalg_svd"),
}
PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "mv", "dot", "convolution", "convolution_backward"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
RESAMPLING = {"upsample_bilinear2d", "upsample_bicubic2d"}
FLOAT_ONLY = PRODUCTS | RESAMPLING | {f"_{name}_aa" for name in RESAMPLING}
ONE_DTYPE = PRODUCTS | {"native_layer_norm", "native_group_norm", "roi_align"}


def check(operator, args, kwargs, tensors, gives_cuda):
    """For an operator with some tensor or result on the card."""
    name = operator._opname
    if any(isinstance(value, torch.Generator) for value in (*args, *kwargs.values())):
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    if name in ("copy_", "_to_copy"):
        source = args[1] if name == "copy_" else args[0]
        in_background = kwargs.get("non_blocking") or any(args[2:])
        if source.is_cuda != gives_cuda and source.numel() and not in_background:
            CARD.wait("a copy")
    elif name in INDEXING and args[0].is_cuda:
        _check_indexing(operator, *args[:3])
    elif any(not t.is_cuda and not _may_be_on_host(t, name, args) for t in tensors):
        _mixed(operator)
    if name in WAITING or (name == "repeat_interleave" and not kwargs.get("output_size")):
        CARD.wait(name)
    if name in FLOAT_ONLY and not tensors[0].is_floating_point():
        raise RuntimeError(f'"{name}_cuda" not implemented for {tensors[0].dtype}')
    if name in ONE_DTYPE and len({tensor.dtype for tensor in tensors}) > 1:
        raise RuntimeError(f"{operator} expects one dtype, and got {[t.dtype for t in tensors]}")


def _check_indexing(operator, tensor, indices, values=None):
    indices = [index for index in indices if index is not None]
    if values is not None and not values.is_cuda and values.ndim:
        _mixed(operator)
    fills = values is not None and not values.is_cuda and len(indices) == 1  # as `masked_fill_`
    if any(not i.is_cuda or (i.dtype == torch.bool and not fills) for i in indices):
        CARD.wait("indexing")


def _may_be_on_host(tensor, name, args):
    """A scalar may, and so may a tensor that only lends its shape."""
    if name.endswith("_like") or name.startswith(("new_", "_has_compatible")):
        return True
    is_written = tensor is args[0] and name.endswith("_")
    return not (tensor.ndim or is_written or name in ("cat", "stack") or "_fused" in name)


def _mixed(operator):
    raise RuntimeError(
        f"Expected all tensors to be on the same device, but found cuda:0 and cpu ({operator})"
    )
