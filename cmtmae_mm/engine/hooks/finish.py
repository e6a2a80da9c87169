"""The end of a stage."""

import shutil
from pathlib import Path
from typing import Any

from mmengine.hooks import EMAHook, Hook

from cmtmae_mm.data.reduced import REDUCED_FOLDER
from cmtmae_mm.weights.encoder_file import ENCODER_FILE, write_encoder


class FinishHook(Hook):
    """Writes the last checkpoint if no other hook has, and the encoder file."""

    priority = "VERY_LOW"

    def after_train(self, runner: Any) -> None:
        runner.save_step(runner.iter)
        if runner.rank == 0:
            shutil.rmtree(Path(runner.work_dir, REDUCED_FOLDER), ignore_errors=True)
            averages = (hook.ema_model.module for hook in runner.hooks if isinstance(hook, EMAHook))
            weights = runner.bare_model.encoder_weights()
            if average := next(averages, None):  # as in the checkpoints that it writes
                weights = weights._replace(state=average.backbone.state_dict())
            path = Path(runner.work_dir, ENCODER_FILE)
            write_encoder(path, weights)
            runner.logger.info(f"Finished at step {runner.iter}. The encoder is {path}")
