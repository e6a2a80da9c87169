"""Starting, resuming and saving a pre-training stage."""

from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mmengine.dist import broadcast
from mmengine.logging import MMLogger
from mmpretrain.registry import RUNNERS
from torch import nn

from cmtmae_mm.engine.runner import StrictRunner
from cmtmae_mm.engine.settings import check_unchanged, run_settings
from cmtmae_mm.errors import UserError
from cmtmae_mm.runtime.console import Console
from cmtmae_mm.runtime.locks import locked
from cmtmae_mm.weights.checkpoints import (
    FORMAT_VERSION,
    Checkpoint,
    checkpoints_in,
    read_checkpoint,
)


@RUNNERS.register_module()
class PretrainRunner(StrictRunner):
    """Reads one config key of its own: `stage1_from`, stage 1's checkpoint or work folder."""

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        logger = super().build_logger(*args, **kwargs)
        self._console = Console(is_main=self.rank == 0)
        self._console.replace_stream_of(logger)
        return logger

    def build_model(self, model: Any) -> nn.Module:
        if self.cfg.get("compile"):
            raise UserError("`compile` would trace the whole step. Set model.compile_blocks=True.")
        if self.cfg.model.get("stage") == 2 and not self._continues:
            self._stage1_source()  # refuse before a teacher is fetched
        return super().build_model(model)

    def build_optim_wrapper(self, optim_wrapper: Any) -> Any:
        built = super().build_optim_wrapper(optim_wrapper)
        self.bare_model.set_teacher_precision(built.bf16)
        return built

    def dump_config(self) -> None:
        """Waits until the run is accepted, so that a refused one leaves the saved config alone."""

    def train(self) -> nn.Module:
        self._console.started()
        with locked(Path(self.work_dir)) if self.rank == 0 else nullcontext():
            try:
                return super().train()
            finally:
                self.call_hook("after_stop")  # unlike `after_run`, however the run ends

    @property
    def _continues(self) -> bool:
        return bool(self._load_from or checkpoints_in(Path(self.work_dir)))

    def _init_model_weights(self) -> None:
        if self._continues:
            return
        model = self.bare_model
        model.init_weights()
        self._check_normalisation(model.data_preprocessor.normalise, peak=1)
        if model.stage == 2:
            self._start_from_stage1(read_checkpoint(self._stage1_source()))
        for tensor in model.state_dict().values():
            broadcast(tensor)

    def _stage1_source(self) -> Path:
        source = self.cfg.get("stage1_from")
        if not source or not Path(source).exists():
            raise UserError(
                f"Stage 2 starts from stage 1, and there is nothing at stage1_from={source}.\n"
                "Run stage 1 first, or add --cfg-options stage1_from=CHECKPOINT_OR_WORK_FOLDER."
            )
        return Path(source)

    def _start_from_stage1(self, checkpoint: Checkpoint) -> None:
        model, run, step = self.bare_model, checkpoint.run, checkpoint.content["meta"]["iter"]
        if run["model"].get("stage", 1) != 1:
            raise UserError(f"stage1_from leads to {checkpoint.path}, a checkpoint of stage 2.")
        self.logger.info(model.start_from_stage1(checkpoint.content["state_dict"], checkpoint.path))
        self.train_loop.history = run["history"]
        if step < run["steps"]:
            self.logger.warning(f"Stage 1 stopped at step {step} of {run['steps']}.")
        if (
            run["teacher"]
            and model.target_generator
            and (run["teacher"]["fingerprint"] != model.target_generator.fingerprint)
        ):
            self.logger.warning(f"Stage 1 had another teacher, {run['teacher']['name']}.")

    def load_or_resume(self) -> None:
        if self._has_loaded:
            return
        folder, given = Path(self.work_dir).resolve(), self._load_from
        if checkpoints_in(folder):
            if not self._resume:
                raise UserError(
                    f"{folder} holds an earlier run. Add --resume, or choose another --work-dir."
                )
            # A file from elsewhere only starts a folder; its own progress comes first.
            self.resume(given if given and Path(given).resolve().parent == folder else str(folder))
        elif given:
            (self.resume if self._resume else self.load_checkpoint)(given)
        super().dump_config()

    def _read_checkpoint(self, path: Path) -> dict:
        checkpoint = read_checkpoint(path)
        if self._resume:
            check_unchanged(checkpoint.run["settings"], run_settings(self), checkpoint.path)
            self.train_loop.history = checkpoint.run["history"]
            self.train_loop.damaged = checkpoint.run["damaged"]
        return checkpoint.content

    def save_step(self, step: int) -> None:
        """Writes the state after `step` optimiser steps; docs/formats.md lists the entries."""
        model, loop = self.bare_model, self.train_loop
        teacher = model.target_generator
        run = {
            "format_version": FORMAT_VERSION,
            "encoder": asdict(model.encoder_weights().spec),
            "model": self.cfg.to_dict()["model"],
            "teacher": teacher and {"name": teacher.name, "fingerprint": teacher.fingerprint},
            "settings": run_settings(self),
            "steps": loop.max_iters,
            "history": loop.history,
            "damaged": loop.damaged,
        }
        meta = {"iter": step, "epoch": step // loop.sampler.steps_per_epoch, "cmtmae": run}
        self.save_checkpoint(self.work_dir, f"step_{step}.pth", meta=meta)
