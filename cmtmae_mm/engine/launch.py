"""Runs a saved config, in this process or in several."""

import os
import sys
from pathlib import Path
from uuid import uuid4

from mmengine.config import Config
from mmengine.registry import RUNNERS
from mmengine.runner import Runner
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher import LaunchConfig, elastic_launch

from cmtmae_mm.compat.installs import require
from cmtmae_mm.engine.config import load_config
from cmtmae_mm.engine.micro_batches import LIMIT_FILE, read_limit
from cmtmae_mm.errors import Interrupted, UserError
from cmtmae_mm.runtime.devices import cores
from cmtmae_mm.runtime.signals import keeping_handlers, under_nohup

SECONDS_TO_SAVE = 300  # after a signal


def build_runner(config: Config) -> Runner:
    require(config.get("default_scope"))
    return RUNNERS.build(config)


def train(config: Path, processes: int = 1, options: dict[str, int] | None = None) -> None:
    if processes == 1:
        build_runner(load_config(config, options)).train()
    else:
        launch(config, processes, options)


def launch(config: Path, processes: int, options: dict[str, int] | None = None) -> None:
    """Trains in new processes, as `tools/dist_train.sh` does on one node.

    If they stop for lack of memory, they are started again with smaller micro-batches.
    """
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(SECONDS_TO_SAVE))
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores() // processes)))
    command = ["-m", "cmtmae_mm", "train", str(config), "--launcher", "pytorch"]
    command += [f"--cfg-options={key}={value}" for key, value in (options or {}).items()]
    limit_file = Path(load_config(config).work_dir, LIMIT_FILE)
    while True:
        limit_before = read_limit(limit_file)
        try:
            with keeping_handlers():  # the launcher leaves its own behind
                elastic_launch(_one_node(processes), sys.executable)(*command)
            return
        except SignalException as error:
            raise Interrupted(error.sigval) from None
        except ChildFailedError:
            if read_limit(limit_file) >= limit_before:
                raise UserError("A training process stopped; its reason is above.") from None
        print("Starting again with smaller micro-batches.", flush=True)


def _one_node(processes: int) -> LaunchConfig:
    settings = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=processes,
        run_id=uuid4().hex,
        rdzv_backend="c10d",
        rdzv_endpoint="localhost:0",
        local_addr="localhost",
        max_restarts=0,
    )
    if under_nohup():  # which the launcher would undo
        settings.signals_to_handle = "SIGTERM,SIGINT,SIGQUIT"
    return settings
