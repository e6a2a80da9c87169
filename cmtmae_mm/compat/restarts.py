"""Let the ranks find each other again after torchrun restarts them.

The launcher's store outlives a restart, so they would read the dead processes' addresses and hang.
Can go when torch gives each start its own keys.
"""

import os
import time
from typing import Any
from uuid import uuid4

import torch.distributed as dist


def fresh_store_options() -> dict[str, Any]:
    """For `init_process_group`. Empty unless torchrun may restart this process."""
    if dist.is_initialized() or not int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)):
        return {}
    store, rank, world_size = next(dist.rendezvous("env://"))
    prefix = _agree_on_prefix(store, rank, world_size)
    return {"store": dist.PrefixStore(prefix, store), "rank": rank, "world_size": world_size}


def _agree_on_prefix(store: Any, rank: int, world_size: int) -> str:
    """Rank 0's. The restart count will not do, since each node keeps its own."""
    own = uuid4().hex
    if rank:
        store.set(f"asking/{rank}", own)
        prefix = store.get(f"answer/{own}").decode()
        store.add(f"joined/{prefix}", 1)
        return prefix
    while store.add(f"joined/{own}", 0) < world_size - 1:
        for other in range(1, world_size):  # an answer to a dead process does no harm
            store.set(f"answer/{store.get(f'asking/{other}').decode()}", own)
        time.sleep(0.1)
    return own
