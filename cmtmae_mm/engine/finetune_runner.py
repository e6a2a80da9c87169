"""The runner of `cmtmae finetune`: the stock loops, with a quiet console."""

from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.logging import MMLogger
from mmpretrain.registry import RUNNERS

from cmtmae_mm.engine.runner import StrictRunner
from cmtmae_mm.runtime.console import Console
from cmtmae_mm.weights.checkpoints import checkpoints_in, read_checkpoint


@RUNNERS.register_module()
class FinetuneRunner(StrictRunner):
    """mmengine's lines go to the log file alone. It resumes from the newest whole checkpoint."""

    checks_labels = False  # `finetune` has

    @classmethod
    def complete(cls, config: Config) -> None:
        """The saved config has no `resume`, since a test script would apply it to the weights."""
        super().complete(config)
        config.setdefault("resume", not config.get("load_from"))

    def dump_config(self) -> None:
        """`finetune` has saved it."""

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        logger = super().build_logger(*args, **kwargs)
        Console(is_main=self.rank == 0).replace_stream_of(logger)
        return logger

    @property
    def _continues(self) -> bool:
        return bool(self._load_from or (self._resume and checkpoints_in(Path(self.work_dir))))

    def load_or_resume(self) -> None:
        if self._load_from:
            super().load_or_resume()
        elif self._continues and not self._has_loaded:
            self.resume(str(read_checkpoint(Path(self.work_dir), resumable=True).path))

    def train(self) -> Any:
        try:
            return super().train()
        finally:
            self.call_hook("after_stop")  # unlike `after_run`, however the run ends
