"""Process groups that are called nccl and refuse CPU tensors, while gloo does the work."""

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from tests.simulated.card import on_host

NCCL_GROUPS = set()


def install():
    init, new = dist.init_process_group, dist.new_group

    def init_process_group(backend="nccl", **options):
        init("gloo", **options)
        if backend == "nccl":
            NCCL_GROUPS.add(dist.group.WORLD.group_name)

    def new_group(ranks=None, backend=None, **options):
        group = new(ranks, backend="gloo", **options)
        if (backend or get_backend()) == "nccl":
            NCCL_GROUPS.add(group.group_name)
        return group

    def get_backend(group=None):
        return "nccl" if (group or dist.group.WORLD).group_name in NCCL_GROUPS else "gloo"

    def device_for_objects(group=None):
        return "cuda" if get_backend(group) == "nccl" else "cpu"

    vars(dist).update(
        init_process_group=init_process_group, new_group=new_group, get_backend=get_backend
    )
    dist.distributed_c10d._get_object_coll_device = device_for_objects
    dist.Reducer.prepare_for_forward = lambda reducer: None  # it only starts CUDA timers


def collective(operator, args, kwargs, tensors):
    group = dist.ProcessGroup.unbox(next(a for a in args if isinstance(a, torch.ScriptObject)))
    if group.group_name not in NCCL_GROUPS or operator._opname == "barrier":
        return operator(*args, **kwargs)
    if not all(tensor.is_cuda for tensor in tensors):
        raise RuntimeError(f"No backend type associated with device type cpu ({operator})")
    if not all(map(torch.ops.aten.is_non_overlapping_and_dense, tensors)):
        raise ValueError(f"Tensors must be contiguous ({operator})")
    hosts = tree_map_only(torch.Tensor, on_host, args)
    if operator._opname == "_allgather_base_":  # NCCL looks at the sizes alone
        hosts = hosts[0].view(-1), hosts[1].reshape(-1), *hosts[2:]
    result = operator(*hosts, **kwargs)
    dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
    future = torch.futures.Future()
    future.set_result(args[0])  # DDP reads its bucket there
    work = torch._C._distributed_c10d._create_work_from_future(future).boxed()
    return (args[0], work) if isinstance(result, tuple) else work
