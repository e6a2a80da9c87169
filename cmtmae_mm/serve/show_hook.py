"""`test --show-dir`, alike for all three tasks."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.hooks import Hook
from mmengine.runner import Runner

from cmtmae_mm.data.decode import read_image
from cmtmae_mm.runtime.files import encoded
from cmtmae_mm.runtime.outputs import Outputs, output_folder
from cmtmae_mm.tasks import TASKS
from cmtmae_mm.tasks.base import Prediction
from cmtmae_mm.weights.model_file import reading_in


class ShowHook(Hook):
    def __init__(self, folder: Path) -> None:
        self.folder, self._count = folder, 0
        self._open = ExitStack()

    def before_test(self, runner: Runner) -> None:
        task = next(task for task in TASKS.values() if task.scope == runner.cfg.default_scope)
        self._reading = reading_in(runner.cfg.get("test_pipeline", []))
        self._task = task(list(runner.test_dataloader.dataset.metainfo["classes"]))
        outputs = Outputs("test", f".cmtmae.shown-{runner.rank}", names=())
        self._output = self._open.enter_context(output_folder(self.folder, outputs))

    def after_test(self, runner: Runner) -> None:
        self._open.close()

    def after_test_iter(self, runner: Runner, *args: Any, outputs: list, **kwargs: Any) -> None:
        for sample in outputs:
            photo = read_image(path := Path(sample.img_path), self._reading)
            number = self._count * runner.world_size + runner.rank  # names may repeat
            with self._output.write(f"{number:05}_{path.stem}.jpg") as partial:
                prediction = Prediction(number, photo.size, np.array(photo), sample.cpu())
                partial.write_bytes(encoded(self._task.draw(prediction), "JPEG", quality=90))
            self._count += 1
