"""Answers what torch and mmengine would ask the driver."""

import ctypes
from contextlib import nullcontext
from types import SimpleNamespace

import mmengine.device.utils
import torch
import torch._dynamo.trace_rules

from tests.simulated import kernels, nccl
from tests.simulated.card import CARD, device_storage
from tests.simulated.dispatch import Dispatch

NAME = "Simulated card"
KERNELS = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]  # as in torch for CUDA 13
KEPT = []  # what C++ points at


def prepare():
    """Has dynamo list torch's functions before they are replaced. Forks inherit the list."""
    torch._dynamo.trace_rules.get_torch_obj_rule_map()


def install():
    """Gives this process the card, for the rest of its life."""
    prepare()
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)
    torch.autograd.set_multithreading_enabled(False)
    torch.backends.cudnn.enabled = False
    mmengine.device.utils.DEVICE = "cuda"
    _deny_context()
    _replace_cuda_functions()
    _replace_tensor_methods()
    library = torch.library.Library("aten", "IMPL")
    KEPT.append(library)
    library.impl("scaled_dot_product_attention", kernels.attention, "AutogradCUDA")
    nccl.install()
    Dispatch().__enter__()


def _nothing(*args, **kwargs):
    pass


def _always(value):
    return lambda *args, **kwargs: value


def _reading(name):
    return lambda *args, **kwargs: getattr(CARD, name)


class Stream(torch.Stream):
    def __new__(cls, *args, **kwargs):
        return super().__new__(cls, stream_id=0, device_index=0, device_type=1)

    wait_stream = wait_event = synchronize = record_event = _nothing


def _replace_cuda_functions():
    def properties(device=None):
        major, minor = CARD.capability
        return SimpleNamespace(name=NAME, total_memory=CARD.memory, major=major, minor=minor)

    def seed(value):
        CARD.random_state = torch.Generator().manual_seed(value + 1).get_state()

    functions = {
        **dict.fromkeys(("is_available", "is_initialized"), _always(True)),
        **dict.fromkeys(
            ("current_device", "_exchange_device", "_maybe_exchange_device"), _always(0)
        ),
        **dict.fromkeys(("_lazy_init", "init", "set_device"), _nothing),
        **dict.fromkeys(("Stream", "current_stream"), Stream),
        **dict.fromkeys(("manual_seed", "manual_seed_all"), seed),
        "device_count": _always(1),
        "get_arch_list": _always(KERNELS),
        "get_device_properties": properties,
        "is_bf16_supported": lambda including_emulation=True: (
            including_emulation or CARD.capability >= (8, 0)
        ),
        **dict.fromkeys(("_is_in_bad_fork", "is_current_stream_capturing"), _always(False)),
        "stream": _always(nullcontext()),
        "synchronize": lambda device=None: CARD.wait("synchronize"),
        "set_sync_debug_mode": lambda mode: setattr(CARD, "forbids_waits", mode == "error"),
        "get_rng_state": _reading("random_state"),
        "set_rng_state": lambda state, device=None: setattr(CARD, "random_state", state),
        "memory_allocated": _reading("allocated"),
        "max_memory_allocated": _reading("peak"),
        "memory_reserved": _reading("reserved"),
        "reset_peak_memory_stats": lambda device=None: setattr(CARD, "peak", CARD.allocated),
        "empty_cache": lambda: setattr(CARD, "reserved", CARD.allocated),
    }
    for module in (torch.cuda, torch.cuda.random, torch.cuda.memory):
        vars(module).update(functions)
    vars(torch.accelerator).update(
        {name: functions[name] for name in ("is_available", "device_count", "current_stream")},
        current_accelerator=_always(torch.device("cuda")),
        current_device_index=_always(0),
        set_device_index=_nothing,
    )


def _replace_tensor_methods():
    """Those that reach the card without passing the dispatcher."""
    tensor, storage = torch.Tensor, torch.UntypedStorage
    text, clone, cpu = tensor.__repr__, storage.clone, storage.cpu

    def pin(self, device=None):
        if self.is_cuda:
            raise RuntimeError("cannot pin a CUDA tensor; only dense CPU tensors can be pinned")
        pinned = self if self.is_pinned() else self.clone()
        pinned.untyped_storage().pinned = True
        return pinned

    def through_host(make):
        def made(data, *args, device=None, requires_grad=None, **kwargs):
            is_cuda = device is not None and torch.device(device).type == "cuda"
            result = make(data, *args, device=None if is_cuda else device, **kwargs)
            result = result.to(device) if is_cuda else result
            return result.requires_grad_() if requires_grad else result

        return made

    tensor.pin_memory = pin
    tensor.is_pinned = lambda self, device=None: hasattr(self.untyped_storage(), "pinned")
    tensor.__repr__ = lambda t, **kwargs: (
        f"cuda {text(t.cpu())}" if t.is_cuda else text(t, **kwargs)
    )
    torch.tensor, torch.as_tensor = through_host(torch.tensor), through_host(torch.as_tensor)
    tensor.new_tensor = lambda self, data, **kwargs: torch.tensor(
        data, **{"dtype": self.dtype, "device": self.device} | kwargs
    )
    storage.cpu = lambda s: s.host.clone() if hasattr(s, "host") else cpu(s)
    storage.clone = lambda s: device_storage(s.host.clone()) if hasattr(s, "host") else clone(s)


def _deny_context():
    """`backward` asks `CUDAHooks::hasPrimaryContext`, so a copy of its method table says no."""
    header, method, length = 2, 4, 96  # in pointers
    find = ctypes.CDLL(f"{torch.__path__[0]}/lib/libtorch_cpu.so")._ZN2at6detail12getCUDAHooksEv
    find.restype = ctypes.POINTER(ctypes.c_void_p)
    hooks = find()
    no = ctypes.CFUNCTYPE(ctypes.c_bool)(lambda: False)
    original = ctypes.string_at(hooks[0] - 8 * header, 8 * length)
    table = (ctypes.c_void_p * length).from_buffer_copy(original)
    table[header + method] = ctypes.cast(no, ctypes.c_void_p)
    hooks[0] = ctypes.addressof(table) + 8 * header
    KEPT.extend([no, table])
