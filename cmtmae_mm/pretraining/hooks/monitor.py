"""Is it working? Measurements between steps, and the report."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmpretrain.registry import HOOKS

from cmtmae_mm.data.fits import CentreCrops, Unreadable
from cmtmae_mm.data.sources.files import ImageFiles
from cmtmae_mm.data.sources.photos import gather_photos
from cmtmae_mm.data.sources.samples import sample_photos
from cmtmae_mm.engine.loop import PretrainLoop
from cmtmae_mm.engine.pretrain_runner import PretrainHook, PretrainRunner
from cmtmae_mm.evaluation import health
from cmtmae_mm.labels.class_folders import has_class_folders
from cmtmae_mm.viz.panels import draw_panels
from cmtmae_mm.viz.report import Report, write_report

PICTURES = 4
MEASURED = "feature_spread"  # in every row of measurements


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
        self.labelled = self.val is not None and has_class_folders(self.val)
        self.times, self.images, self.knn_images, self.report = times, images, knn_images, report

    def before_train(self, runner: PretrainRunner) -> None:
        files = self._files(runner.train_loop)
        self._train = CentreCrops(files)
        self._shown = CentreCrops(self.val.read_with(files.reading)) if self.val else self._train
        measured = {(r["stage"], r["step"]) for r in runner.train_loop.history if MEASURED in r}
        missed = (runner.bare_model.stage, runner.iter) not in measured  # for a signal
        if runner.iter == 0 or (missed and self._is_due(runner.iter, runner.max_iters)):
            self._monitor(runner, runner.iter)

    def after_train_iter(self, runner: PretrainRunner, *args: Any, **kwargs: Any) -> None:
        step = runner.iter + 1
        if self._is_due(step, runner.max_iters) and not runner.train_loop.sync.signal_number:
            self._monitor(runner, step)

    def after_interrupt(self, runner: PretrainRunner) -> None:
        """The checkpoint is written, and there is little time."""
        self._monitor(runner, runner.iter, measure=False)

    def _is_due(self, step: int, steps: int) -> bool:
        return step * self.times // steps > (step - 1) * self.times // steps

    def _monitor(self, runner: PretrainRunner, step: int, measure: bool = True) -> None:
        runner.check_finite()
        if runner.rank == 0:
            model = runner.bare_model.eval()
            # If the images have gone, the loop saves and says so.
            gone = suppress(Unreadable) if step else nullcontext()
            with torch.no_grad(), torch.compiler.set_stance("force_eager"), gone:
                warning = self._measure(runner, step) if measure else None
                shows_stage1 = model.stage == 2 and self._report_file(runner).exists()
                if step or not shows_stage1:
                    self._write_report(runner, step, warning)
            model.train()
        runner.train_loop.ranks.wait()

    def _files(self, loop: PretrainLoop) -> ImageFiles:
        """A data set that holds arrays has none of its own."""
        return loop.dataloader.files or self.val or sample_photos()

    def _measure(self, runner: PretrainRunner, step: int) -> str | None:
        """Records the measurements, and returns a warning if they call for one."""
        model, loop = runner.bare_model, runner.train_loop
        values = health.feature_health(model, self._train, self.images)
        if self.val:
            values["val_loss"] = health.held_out_loss(model, self._shown, self.images)
        if self.val and self.labelled:
            values |= health.held_out_knn(model, self._shown, self.knn_images)
        loop.record(step, values)
        runner.logger.info(f"Step {step}: " + ", ".join(f"{k} {v:.3g}" for k, v in values.items()))
        enough = min(len(loop.dataset), self.images) >= health.FEWEST_FOR_COLLAPSE
        if step and enough and health.collapsed(values):
            runner.logger.warning(health.COLLAPSE_WARNING)
            return health.COLLAPSE_WARNING
        return None

    def _write_report(self, runner: PretrainRunner, step: int, warning: str | None) -> None:
        model, loop = runner.bare_model, runner.train_loop
        # It asks for more, since some may be damaged.
        names, images, *_ = self._shown.batches(4 * PICTURES, model.input_size)[0]
        chosen = slice(None, None, max(1, len(names) // PICTURES))
        names, images = names[chosen][:PICTURES], images[chosen][:PICTURES]
        picture = draw_panels(model, images)
        runner.visualizer.add_image("panels", np.asarray(picture), step)
        spec = model.encoder_weights().spec
        facts = {
            "Progress": f"stage {model.stage}, step {step:,} of {loop.max_iters:,}",
            "Images": loop.dataloader.summary(),
            "Held out": self.val.summary() if self.val else "none",
            "Encoder": f"{spec.depth} blocks of width {spec.width}, patches of {spec.patch_size} "
            f"at {spec.image_size[0]} x {spec.image_size[1]} px",
            "Teacher": model.teacher_names(),
            "Images per step": f"{loop.sampler.step_size:,}",
        }
        report = Report(facts, loop.history, picture, names, list(loop.damaged.values()), warning)
        write_report(self._report_file(runner), report)

    def _report_file(self, runner: PretrainRunner) -> Path:
        return Path(self.report or Path(runner.work_dir, "report.html"))
