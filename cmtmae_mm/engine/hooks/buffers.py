"""Makes validation score the model that the checkpoint holds."""

from typing import Any

from mmengine.dist import broadcast
from mmengine.hooks import Hook


class ShareBuffersHook(Hook):
    """Unsynchronised BatchNorm leaves each rank its own statistics, and only rank 0's are saved."""

    def before_val(self, runner: Any) -> None:
        for buffer in runner.model.buffers():
            broadcast(buffer)
