"""The progress bar and the log lines."""

import sys
from typing import Any

from mmpretrain.registry import HOOKS
from tqdm import tqdm

from cmtmae_mm.engine.optim.wrapper import precision_of
from cmtmae_mm.engine.pretrain_runner import PretrainHook, PretrainRunner

BAR = "{desc} {percentage:3.0f}% {bar} {n}/{total}{postfix}"


@HOOKS.register_module()
class ProgressHook(PretrainHook):
    """A bar in a terminal, and plain lines elsewhere and in the log file.

    Args:
        later_steps: Those of the stage that follows, for the time left in all.
    """

    priority = "BELOW_NORMAL"

    def __init__(self, later_steps: int = 0) -> None:
        self.later_steps = later_steps
        self._bar = tqdm(disable=True)

    def before_train(self, runner: PretrainRunner) -> None:
        loop, model = runner.train_loop, runner.bare_model
        runner.logger.info(loop.dataloader.summary())
        runner.logger.info(
            f"Stage {model.stage}: {loop.max_iters:,} steps in "
            f"{precision_of(runner.optim_wrapper)}, "
            f"teacher {model.teacher_names()}"
        )
        if loop.store:
            runner.logger.info(loop.store.summary())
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

    def after_train_iter(self, runner: PretrainRunner, *args: Any, **kwargs: Any) -> None:
        loop, step = runner.train_loop, runner.iter + 1
        if means := loop.means:
            speed = means["images_per_second"]
            left = (loop.max_iters - step) * loop.sampler.step_size / speed
            terms = [f"{k[5:]} {v:.3f}" for k, v in means.items() if k.startswith("loss_")]
            parts = f" ({', '.join(terms)})" if len(terms) > 1 else ""
            waiting = f" on rank {loop.slowest_rank}" if loop.ranks.several else ""
            status = (
                f"loss {means['loss']:.3f}{parts}, "
                f"{speed:,.0f} img/s, data {means['data_wait']:.0%}{waiting}, "
                f"{tqdm.format_interval(left)} left"
            )
            if self.later_steps:  # which are slower, for the momentum encoder
                in_all = left + self.later_steps * loop.sampler.step_size / speed
                status += f", over {tqdm.format_interval(in_all)} in all"
            line = f"{self._label} step {step}/{loop.max_iters}, lr {means['lr']:.2e}, {status}"
            if len(terms) > 1:
                shares = (means[f"gradient_share_{term.name}"] for term in runner.bare_model.terms)
                line += f", gradient shares {' '.join(f'{share:.0%}' for share in shares)}"
            line += "".join(f", {name} {value:.4g}" for name, value in loop.user_scalars.items())
            runner.logger.info(line, extra={"on_bar": not self._bar.disable})
            self._bar.set_postfix_str(status, refresh=False)
        self._bar.update()
        if step == loop.max_iters:
            self._bar.close()

    def after_stop(self, runner: PretrainRunner) -> None:
        self._bar.close()
        runner.visualizer.close()
