"""Runs each operator on the card's tensors: checks it, and hands it to a CPU kernel."""

import os
from contextlib import contextmanager, nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.simulated import kernels, nccl, rules
from tests.simulated.card import CARD, identity, on_device, on_host


class Dispatch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.process = os.getpid()

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = operator._opname
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        target = kwargs.get("device") and kwargs["device"].type
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        if operator.namespace == "c10d":
            return nccl.collective(operator, args, kwargs, tensors)
        if target != "cuda" and not any(tensor.is_cuda for tensor in tensors):
            return operator(*args, **kwargs)
        if os.getpid() != self.process:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
        if name == "record_stream":
            return None
        if name == "set_" and len(args) > 1:
            return _set(*args)
        if target == "meta":
            return operator(*tree_map_only(torch.Tensor, on_host, args), **kwargs)
        is_download = name == "copy_" and not args[0].is_cuda
        gives_cuda = target == "cuda" if target else not is_download
        rules.check(operator, args, kwargs, tensors, gives_cuda)
        return _run(operator, args, kwargs | ({"device": "cpu"} if target else {}), gives_cuda)


def _run(operator, args, kwargs, gives_cuda):
    originals = {}  # by the id of each host tensor: itself, its tensor on the card and its address
    storages = {}
    writes = operator._schema.is_mutable

    def lower(tensor):
        host = on_host(tensor)
        if tensor.is_cuda:
            originals[id(host)] = host, tensor, host.data_ptr()
            storages[identity(host.untyped_storage())] = tensor.untyped_storage()
        return host

    def lift(host):
        if writes and id(host) in originals:
            return originals[id(host)][1]
        return on_device(host, storages) if gives_cuda else host

    with (
        _cards_generator() if torch.Tag.nondeterministic_seeded in operator.tags else nullcontext()
    ):
        result = kernels.run(operator, *tree_map_only(torch.Tensor, lower, (args, kwargs)))
    for host, tensor, address in originals.values() if writes else ():  # `resize_`, `out=`
        if (host.shape, host.stride(), host.data_ptr()) != (tensor.shape, tensor.stride(), address):
            _rebind(tensor, on_device(host, storages))
    return tree_map_only(torch.Tensor, lift, result)


@contextmanager
def _cards_generator():
    hosts_state = torch.get_rng_state()
    torch.set_rng_state(CARD.random_state)
    yield
    CARD.random_state = torch.get_rng_state()
    torch.set_rng_state(hosts_state)


def _set(tensor, source, *place):
    if not isinstance(source, torch.Tensor):
        host = torch.empty(0, dtype=tensor.dtype).set_(source.host, *place)
        source = on_device(host, {identity(source.host): source})
    return _rebind(tensor, source)


def _rebind(tensor, source):
    with torch.no_grad(), torch.autograd._unsafe_preserve_version_counter(tensor):
        tensor.data = source
    return tensor
