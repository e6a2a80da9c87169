"""What mmengine's runner needs to run on CPUs, on current torch and in containers."""

import re
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from mmengine.dist import broadcast
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import nn

from cmtmae_mm.compat import distributed
from cmtmae_mm.compat.box_precision import keep_boxes_in_fp32
from cmtmae_mm.compat.mps import keep_off_mps
from cmtmae_mm.compat.pickles import PlainCheckpointHook
from cmtmae_mm.data.pipelines import sections
from cmtmae_mm.errors import UserError
from cmtmae_mm.runtime.devices import tf32_matmuls
from cmtmae_mm.runtime.gpus import check_gpus
from cmtmae_mm.runtime.ranks import explaining_ranks
from cmtmae_mm.runtime.workers import (
    BATCH_TIMEOUT,
    explaining_workers,
    loader_workers,
    local_processes,
    workers_that_fit,
)

# Guesses at a sample of a stock pipeline: a classifier's, and one with masks at 1024 px.
SAMPLE_BYTES = 2**18
DENSE_SAMPLE_BYTES = 2**23


class PortableRunner(Runner):
    """Fits the ranks and the loaders to the machine, and explains their failures."""

    def train(self) -> nn.Module:
        uses_tf32 = self.cfg.get("env_cfg", {}).get("tf32") and not distributed.on_cpu()
        matmuls = tf32_matmuls() if uses_tf32 else nullcontext()
        with explaining_ranks(), explaining_workers(), matmuls:
            return super().train()

    def test(self) -> dict:
        with explaining_ranks(), explaining_workers():
            return super().test()

    def setup_env(self, env_cfg: dict) -> None:
        keep_off_mps()
        check_gpus(local_processes() if self.distributed else 1)
        store_options = distributed.fresh_store_options() if self.launcher == "pytorch" else {}
        if self.distributed and distributed.on_cpu():
            distributed.join_gloo_group(self.launcher, **store_options)
        dist_cfg = {**env_cfg.get("dist_cfg", {}), **store_options}
        super().setup_env({**env_cfg, "dist_cfg": dist_cfg})

    def build_model(self, model: Any) -> nn.Module:
        built = super().build_model(model)
        keep_boxes_in_fp32(built)
        return built

    def wrap_model(self, model_wrapper_cfg: dict | None, model: nn.Module) -> nn.Module:
        if self.distributed and distributed.on_cpu():
            default = {"find_unused_parameters": self.cfg.get("find_unused_parameters", False)}
            return distributed.wrap_on_cpu(model, model_wrapper_cfg or default)
        return super().wrap_model(model_wrapper_cfg, model)

    @staticmethod
    def build_dataloader(dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(dataloader, dict):
            _check_paths(dataloader.get("dataset"))
            dataloader = _with_workers_that_fit(dataloader)
        loader = Runner.build_dataloader(dataloader, *args, **kwargs)
        if loader.drop_last and not len(loader):
            raise UserError(
                f"The {len(loader.dataset)} training images do not fill one batch of "
                f"{loader.batch_size} in each process. Lower train_dataloader.batch_size."
            )
        return loader

    def build_evaluator(self, evaluator: Any) -> Any:
        """By default mmengine gathers results through `./.dist_test`, which nodes may not share."""
        built = super().build_evaluator(evaluator)
        says_how_to_gather = any(
            metric.keys() & {"collect_device", "collect_dir"} for metric in sections(evaluator)
        )
        if isinstance(evaluator, dict | list) and not says_how_to_gather:
            for metric in getattr(built, "metrics", ()):
                metric.collect_device = "gpu"  # through the process group, on CPUs too
        return built

    def register_hooks(self, *args: Any, **kwargs: Any) -> None:
        super().register_hooks(*args, **kwargs)
        self.register_hook(_ShareBuffersHook())
        self.register_hook(PlainCheckpointHook(), "LOWEST")


def _check_paths(dataset: Any) -> None:
    """Refuses a path that does not exist, which mmseg would take for an empty data set."""
    if not isinstance(dataset, dict) or not dataset.get("data_root"):
        return
    prefixes = dict(dataset.get("data_prefix", {})).values()
    for relative_path in (dataset.get("ann_file", ""), *prefixes):
        path = Path(dataset["data_root"], relative_path)
        if not path.exists():
            raise UserError(f"There is no {path}. Set --cfg-options data_root=FOLDER.")


def _with_workers_that_fit(loader: dict) -> dict:
    """Returns the loader's config with no more workers than the shared memory can serve."""
    wanted = loader.get("num_workers", 0)
    if wanted is None:
        wanted = loader_workers()
    is_dense = re.search("Pack(Det|Seg)Inputs", str(loader.get("dataset")))
    sample_bytes = DENSE_SAMPLE_BYTES if is_dense else SAMPLE_BYTES
    workers = workers_that_fit(wanted, loader.get("batch_size", 1) * sample_bytes)

    fitted = {**loader, "num_workers": workers}
    if workers:
        fitted.setdefault("timeout", BATCH_TIMEOUT)
    else:  # torch refuses these then, and mmpretrain's train.py always sets the first
        for key in ("persistent_workers", "prefetch_factor", "timeout"):
            fitted.pop(key, None)
    return fitted


class _ShareBuffersHook(Hook):
    """Unsynchronised BatchNorm leaves each rank its own statistics, and only rank 0's are saved."""

    def before_val(self, runner: Runner) -> None:
        for buffer in runner.model.buffers():
            broadcast(buffer)
