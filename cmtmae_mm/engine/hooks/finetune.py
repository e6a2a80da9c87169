"""What `cmtmae finetune` adds to a stock training loop."""

import io
import json
import math
import sys
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Any

from mmengine.hooks import Hook
from mmpretrain.registry import HOOKS

from cmtmae_mm.engine.runner import StrictRunner
from cmtmae_mm.errors import UserError
from cmtmae_mm.runtime.progress import Progress
from cmtmae_mm.weights.atomic import write_text
from cmtmae_mm.weights.model_file import write_model

LAST_FILE, HISTORY_FILE = "last.safetensors", "history.json"


@HOOKS.register_module()
class FinetuneHook(Hook):
    """Shows the progress, and keeps the history and the latest model in the work folder.

    Validation only draws the curve. To choose an epoch by it would flatter the model's scores.

    Args:
        metric: The key of validation's results that is shown.
        name, factor: What the metric is called, and what makes it a percentage.
    """

    priority = "BELOW_NORMAL"

    def __init__(self, metric: str, name: str, factor: float = 1) -> None:
        self.metric, self.name, self.factor = metric, name, factor
        self._training, self._validating = ExitStack(), ExitStack()

    def before_train(self, runner: StrictRunner) -> None:
        self._file, loop = Path(runner.work_dir, HISTORY_FILE), runner.train_loop
        saved = json.loads(self._file.read_bytes()) if self._file.exists() and runner.epoch else []
        self.history: list[dict] = [row for row in saved if row["epoch"] <= runner.epoch]
        # A checkpoint is written before its epoch's validation.
        due = runner.epoch % loop.val_interval == 0 or runner.epoch == runner.max_epochs
        if self.history and due and runner.val_loop and "score" not in self.history[-1]:
            runner.val_loop.run()
        bar = Progress(
            desc="Training", total=runner.max_iters, initial=runner.iter, disable=runner.rank > 0
        )
        self._bar = self._training.enter_context(bar)

    def before_train_epoch(self, runner: StrictRunner) -> None:
        self._losses: list[float] = []

    def after_train_iter(
        self, runner: StrictRunner, *args: Any, outputs: dict, **kwargs: Any
    ) -> None:
        self._losses.append(loss := float(outputs["loss"].detach()))
        if not math.isfinite(loss):
            raise UserError(
                "The loss is not finite. Lower optim_wrapper.optimizer.lr in config.py."
            )
        self._bar.set_postfix_str(f"epoch {runner.epoch + 1}, loss {loss:.3f}", refresh=False)
        self._bar.update()

    def after_train_epoch(self, runner: StrictRunner) -> None:
        loss = sum(self._losses) / len(self._losses)
        self.history.append({"epoch": runner.epoch + 1, "loss": loss})
        self._save_history(runner)

    def before_val_epoch(self, runner: StrictRunner) -> None:
        self._validating.enter_context(redirect_stdout(io.StringIO()))  # pycocotools prints

    def after_val_epoch(self, runner: StrictRunner, metrics: dict) -> None:
        self._validating.close()
        score = self.factor * float(metrics.get(self.metric, 0))  # absent if nothing is detected
        self._save_model(runner)
        self.history[-1]["score"] = score
        self._save_history(runner)
        if runner.rank == 0:
            Progress.write(
                f"Epoch {runner.epoch}/{runner.max_epochs}: loss {self.history[-1]['loss']:.3f}, "
                f"{self.name} {score:.1f}"
            )
            sys.stdout.flush()

    def after_train(self, runner: StrictRunner) -> None:
        self._save_model(runner)

    def after_stop(self, runner: StrictRunner) -> None:
        self._validating.close()
        self._training.close()

    def _save_model(self, runner: StrictRunner) -> None:
        if runner.rank == 0:
            metainfo = runner.train_dataloader.dataset.metainfo
            state = runner.bare_model.state_dict()
            write_model(Path(runner.work_dir, LAST_FILE), runner.cfg.to_dict(), metainfo, state)

    def _save_history(self, runner: StrictRunner) -> None:
        if runner.rank == 0:
            write_text(self._file, json.dumps(self.history))
