"""`test --show-dir`, alike for all tasks."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.hooks import Hook
from mmengine.runner import Runner

from cmtmae_mm.data.decode import read_image
from cmtmae_mm.runtime.outputs import Outputs, output_folder
from cmtmae_mm.serve.predict import write_drawing
from cmtmae_mm.tasks import TASKS, task_of
from cmtmae_mm.tasks.predictions import Prediction
from cmtmae_mm.weights.model_file import reading_in


class ShowHook(Hook):
    """Draws each prediction of a test on its photo."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._count = 0
        self._open = ExitStack()

    def before_test(self, runner: Runner) -> None:
        config = runner.cfg
        # Any other model of a library is drawn as that library's first task has it.
        in_scope = (task for task in TASKS.values() if task.scope == config.default_scope)
        task_class = task_of(config.model) or next(in_scope)
        self._task = task_class(list(runner.test_dataloader.dataset.metainfo["classes"]))
        self._reading = reading_in(config.get("test_pipeline", []))
        outputs = Outputs("test", f".cmtmae.shown-{runner.rank}", names=())
        self._output = self._open.enter_context(output_folder(self.folder, outputs))

    def after_test_iter(self, runner: Runner, *args: Any, outputs: list, **kwargs: Any) -> None:
        for data_sample in outputs:
            path = Path(data_sample.img_path)
            photo = read_image(path, self._reading)
            number = self._count * runner.world_size + runner.rank  # names may repeat
            prediction = Prediction(number, photo.size, np.array(photo), data_sample.cpu())
            write_drawing(self._task.draw(prediction), self._output, f"{number:05}_{path.stem}.jpg")
            self._count += 1

    def after_test(self, runner: Runner) -> None:
        self._open.close()
