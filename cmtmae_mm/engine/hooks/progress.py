"""The progress bar and the log lines."""

import sys
from typing import Any

from mmengine.hooks import Hook
from mmpretrain.registry import HOOKS
from tqdm import tqdm

BAR = "{desc} {percentage:3.0f}% {bar} {n}/{total}{postfix}"


@HOOKS.register_module()
class ProgressHook(Hook):
    """A bar in a terminal, and plain lines elsewhere and in the log file."""

    priority = "BELOW_NORMAL"

    def __init__(self) -> None:
        self._bar = tqdm(disable=True)

    def before_train(self, runner: Any) -> None:
        loop, model = runner.train_loop, runner.bare_model
        teacher = model.target_generator
        runner.logger.info(loop.dataset.files.summary())
        runner.logger.info(
            f"Stage {model.stage}: {loop.max_iters:,} steps in "
            f"{'bf16' if runner.optim_wrapper.bf16 else 'fp32'}, "
            f"teacher {teacher.name if teacher else 'none'}"
        )
        self._label = f"Stage {model.stage}"
        self._bar = tqdm(
            desc=self._label,
            initial=loop.iter,
            total=loop.max_iters,
            bar_format=BAR,
            dynamic_ncols=True,
            file=sys.stdout,
            disable=runner.rank != 0 or not sys.stdout.isatty(),
        )

    def after_train_iter(self, runner: Any, outputs: dict | None = None, **kwargs: Any) -> None:
        loop, step = runner.train_loop, runner.iter + 1
        if outputs:
            loop.record(step, outputs)
            speed = outputs["images_per_second"]
            left = (loop.max_iters - step) * loop.sampler.step_size / speed
            terms = [f"{k[5:]} {v:.3f}" for k, v in outputs.items() if k.startswith("loss_")]
            parts = f" ({', '.join(terms)})" if len(terms) > 1 else ""
            status = (
                f"loss {outputs['loss']:.3f}{parts}, "
                f"{speed:,.0f} img/s, data {outputs['data_wait']:.0%}, "
                f"{tqdm.format_interval(left)} left"
            )
            line = f"{self._label} step {step}/{loop.max_iters}, lr {outputs['lr']:.2e}, {status}"
            runner.logger.info(line, extra={"on_bar": not self._bar.disable})
            self._bar.set_postfix_str(status, refresh=False)
        self._bar.update()
        if step == loop.max_iters:
            self._bar.close()

    def after_stop(self, runner: Any) -> None:
        self._bar.close()
        runner.visualizer.close()
