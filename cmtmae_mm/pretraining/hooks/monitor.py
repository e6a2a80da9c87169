"""Is it working? Measurements between steps, and the report."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmpretrain.registry import HOOKS
from torch import Tensor

from cmtmae_mm.data.fits import CentreCrops, NoReadableImage
from cmtmae_mm.data.sources.files import sample_photos
from cmtmae_mm.data.sources.photos import gather_photos
from cmtmae_mm.engine.pretrain_runner import PretrainHook, PretrainRunner
from cmtmae_mm.evaluation import health
from cmtmae_mm.labels.class_folders import has_class_folders
from cmtmae_mm.viz.page import REPORT_FILE
from cmtmae_mm.viz.panels import draw_panels
from cmtmae_mm.viz.report import Report, write_report

PICTURES = 4  # images in the report
MEASURED = "feature_spread"  # a key of each row of the history that this hook wrote


@HOOKS.register_module()
class MonitorHook(PretrainHook):
    """Measures before the first step and `times` more in the stage, on rank 0.

    Args:
        val_root: Held-out images. Class folders add k-NN.
        images: How many images the feature statistics and the held-out loss use.
        knn_images: How many k-NN uses.
        report: Where to write; by default `report.html` in the work folder.
        exclude: Patterns of held-out images to leave out.
    """

    priority = "LOW"

    def __init__(
        self,
        val_root: str | None = None,
        times: int = 10,
        images: int = 256,
        knn_images: int = 5000,
        report: str | None = None,
        exclude: Sequence[str] | None = None,
    ) -> None:
        self.val = gather_photos(val_root, exclude) if val_root else None
        self.has_labels = self.val is not None and has_class_folders(self.val)
        self.times = times
        self.images = images
        self.knn_images = knn_images
        self.report = report

    def before_train(self, runner: PretrainRunner) -> None:
        # A data set that holds arrays has no files of its own.
        files = runner.train_loop.dataloader.files or self.val or sample_photos()
        self._train_crops = CentreCrops(files)
        self._val_crops = CentreCrops(self.val.read_with(files.reading)) if self.val else None
        if runner.iter == 0 or self._was_skipped_for_a_signal(runner):
            self._monitor(runner, runner.iter)

    def after_train_iter(self, runner: PretrainRunner, *args: Any, **kwargs: Any) -> None:
        step = runner.iter + 1
        if self._is_due(step, runner.max_iters) and not runner.train_loop.sync.signal_number:
            self._monitor(runner, step)

    def after_interrupt(self, runner: PretrainRunner) -> None:
        """Only writes the report, since there is little time left."""
        self._monitor(runner, runner.iter, measure=False)

    def _is_due(self, step: int, steps: int) -> bool:
        """Whether this step completes another of the stage's `times` equal parts."""
        return step * self.times // steps > (step - 1) * self.times // steps

    def _was_skipped_for_a_signal(self, runner: PretrainRunner) -> bool:
        """Whether the run resumes at a step whose measurement is missing."""
        history = runner.train_loop.history
        measured = {(row["stage"], row["step"]) for row in history if MEASURED in row}
        is_missing = (runner.bare_model.stage, runner.iter) not in measured
        return is_missing and self._is_due(runner.iter, runner.max_iters)

    def _monitor(self, runner: PretrainRunner, step: int, measure: bool = True) -> None:
        runner.check_finite()
        if runner.rank == 0:
            model = runner.bare_model.eval()
            # If the images go during the run, the loop saves and says so.
            if_images_are_gone = suppress(NoReadableImage) if step else nullcontext()
            with torch.no_grad(), torch.compiler.set_stance("force_eager"), if_images_are_gone:
                warning = self._measure(runner, step) if measure else None
                keeps_stage1s_report = (
                    step == 0 and model.stage == 2 and self._report_file(runner).exists()
                )
                if not keeps_stage1s_report:
                    self._write_report(runner, step, warning)
            model.train()
        runner.train_loop.ranks.wait()

    def _measure(self, runner: PretrainRunner, step: int) -> str | None:
        """Records the measurements, and returns a warning if they call for one."""
        model, loop = runner.bare_model, runner.train_loop
        values = health.feature_health(model, self._train_crops, self.images)
        if self._val_crops:
            values["val_loss"] = health.held_out_loss(model, self._val_crops, self.images)
            if self.has_labels:
                values |= health.held_out_knn(model, self._val_crops, self.knn_images)
        loop.record(step, values)
        figures = ", ".join(f"{name} {value:.3g}" for name, value in values.items())
        runner.logger.info(f"Step {step}: {figures}")

        has_enough_images = min(len(loop.dataset), self.images) >= health.FEWEST_FOR_COLLAPSE
        if step and has_enough_images and health.collapsed(values):
            runner.logger.warning(health.COLLAPSE_WARNING)
            return health.COLLAPSE_WARNING
        return None

    def _write_report(self, runner: PretrainRunner, step: int, warning: str | None) -> None:
        model, loop = runner.bare_model, runner.train_loop
        names, images = self._pictured_images(model.input_size)
        picture = draw_panels(model, images)
        runner.visualizer.add_image("panels", np.asarray(picture), step)
        spec = model.encoder_weights().spec
        height, width = spec.image_size
        facts = {
            "Progress": f"stage {model.stage}, step {step:,} of {loop.max_iters:,}",
            "Images": loop.dataloader.summary(),
            "Held out": self.val.summary() if self.val else "none",
            "Encoder": f"{spec.depth} blocks of width {spec.width}, patches of {spec.patch_size} "
            f"at {height} x {width} px",
            "Teacher": model.teacher_names(),
            "Images per step": f"{loop.sampler.step_size:,}",
        }
        report = Report(
            facts=facts,
            history=loop.history,
            picture=picture,
            picture_names=names,
            skipped=list(loop.damaged.values()),
            warning=warning,
        )
        write_report(self._report_file(runner), report)

    def _pictured_images(self, size: tuple[int, int]) -> tuple[list[str], Tensor]:
        """Returns the names and pixels of a few images: held-out ones, if there are any."""
        crops = self._val_crops or self._train_crops
        batch = crops.batches(4 * PICTURES, size)[0]  # more than are shown, as some may be damaged
        stride = max(1, len(batch.names) // PICTURES)
        shown = slice(0, stride * PICTURES, stride)
        return batch.names[shown], batch.tiles[shown]

    def _report_file(self, runner: PretrainRunner) -> Path:
        return Path(self.report or Path(runner.work_dir, REPORT_FILE))
