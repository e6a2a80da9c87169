"""The card's state, and tensors that are on it by name and in host memory in fact."""

import weakref
from dataclasses import dataclass, field

import torch

CUDA = torch.device("cuda", 0)


@dataclass
class Card:
    """The simulated card. A test may change its `memory` and its `capability`."""

    memory: int = 80 * 2**30
    capability: tuple[int, int] = (9, 0)
    allocated: int = 0
    peak: int = 0
    reserved: int = 0  # as in torch's cache, freed memory stays here until it is emptied
    forbids_waits: bool = False
    random_state: torch.Tensor = field(default_factory=lambda: torch.Generator().get_state())

    def allocate(self, size):
        if self.allocated + size > self.memory:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes")
        self.allocated += size
        self.peak = max(self.peak, self.allocated)
        self.reserved = max(self.reserved, self.allocated)

    def free(self, size):
        self.allocated -= size

    def wait(self, reason):
        if self.forbids_waits:
            raise RuntimeError(f"called a synchronizing CUDA operation ({reason})")


CARD = Card()


def device_storage(host):
    size = host.nbytes()
    CARD.allocate(size)
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), CUDA, size)
    storage.host = host
    weakref.finalize(host, CARD.free, size).atexit = False
    return storage


def identity(host_storage):
    return host_storage._cdata, host_storage.data_ptr()


def on_host(tensor):
    """A CPU tensor that shares the memory."""
    if not tensor.is_cuda:
        return tensor
    storage = getattr(tensor.untyped_storage(), "host", None)
    if storage is None:  # an empty one, made in C++
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(storage, *place)


def on_device(tensor, storages):
    """A CUDA tensor that shares the memory. `storages` has those on the card, by `identity`."""
    host = tensor.untyped_storage()
    if identity(host) not in storages:
        storages[identity(host)] = device_storage(host)
    facts = dict(nbytes=host.nbytes(), data_ptr=host.data_ptr(), device=CUDA, dtype=tensor.dtype)
    facts |= dict(size=tensor.shape, stride=tensor.stride(), storage_offset=tensor.storage_offset())
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(
        facts, storages[identity(host)]
    )
