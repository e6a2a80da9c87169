"""Ranks that torchrun restarts meet each other, and not the keys of their earlier attempt."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch.distributed as dist

from cmtmae_mm.compat.distributed import fresh_store_options


def test_each_attempt_gets_a_store_of_its_own(monkeypatch):
    torchruns_store = dist.HashStore()
    torchruns_store.set_timeout(timedelta(seconds=10))
    monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", "1")
    for _ in range(2):
        arrivals = iter([(torchruns_store, rank, 2) for rank in (0, 1)])
        monkeypatch.setattr(dist, "rendezvous", lambda url, arrivals=arrivals: arrivals)
        with ThreadPoolExecutor(2) as threads:
            ranks = [threads.submit(fresh_store_options) for _ in range(2)]
        first, second = (rank.result()["store"] for rank in ranks)
        assert first.add("arrived", 1) == 1
        assert second.add("arrived", 1) == 2
