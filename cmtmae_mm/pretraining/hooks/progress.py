"""The progress bar and the log lines."""

import sys
from typing import Any

from mmpretrain.registry import HOOKS
from tqdm import tqdm

from cmtmae_mm.engine.loop import PretrainLoop
from cmtmae_mm.engine.optim.wrapper import precision_of
from cmtmae_mm.engine.pretrain_runner import PretrainHook, PretrainRunner

BAR = "{desc} {percentage:3.0f}% {bar} {n}/{total}{postfix}"


@HOOKS.register_module()
class ProgressHook(PretrainHook):
    """Shows a bar in a terminal, and writes plain lines elsewhere and to the log file.

    Args:
        later_steps: The steps of the stage that follows, for the time left in all.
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
        self._bar = tqdm(
            desc=f"Stage {model.stage}",
            initial=loop.iter,
            total=loop.max_iters,
            bar_format=BAR,
            dynamic_ncols=True,
            file=sys.stdout,
            disable=runner.rank != 0 or not sys.stdout.isatty(),
        )

    def after_train_iter(self, runner: PretrainRunner, *args: Any, **kwargs: Any) -> None:
        loop, step = runner.train_loop, runner.iter + 1
        if loop.means:
            status = self._status(loop, loop.means, step)
            line = _log_line(runner, loop.means, step, status)
            runner.logger.info(line, extra={"on_bar": not self._bar.disable})
            self._bar.set_postfix_str(status, refresh=False)
        self._bar.update()
        if step == loop.max_iters:
            self._bar.close()

    def after_stop(self, runner: PretrainRunner) -> None:
        self._bar.close()
        runner.visualizer.close()

    def _status(self, loop: PretrainLoop, means: dict[str, float], step: int) -> str:
        """Words the loss, the speed and the time left."""
        loss = f"loss {means['loss']:.3f}"
        terms = _term_losses(means)
        if len(terms) > 1:
            by_term = ", ".join(f"{name} {value:.3f}" for name, value in terms.items())
            loss += f" ({by_term})"
        data_wait = f"data {means['data_wait']:.0%}"
        if loop.ranks.several:
            data_wait += f" on rank {loop.slowest_rank}"
        speed = means["images_per_second"]
        step_seconds = loop.sampler.step_size / speed
        steps_left = loop.max_iters - step
        time_left = f"{tqdm.format_interval(steps_left * step_seconds)} left"
        if self.later_steps:  # which are slower, for the momentum encoder
            seconds_in_all = (steps_left + self.later_steps) * step_seconds
            time_left += f", over {tqdm.format_interval(seconds_in_all)} in all"
        return f"{loss}, {speed:,.0f} img/s, {data_wait}, {time_left}"


def _log_line(runner: PretrainRunner, means: dict[str, float], step: int, status: str) -> str:
    loop, model = runner.train_loop, runner.bare_model
    parts = [f"Stage {model.stage} step {step}/{loop.max_iters}", f"lr {means['lr']:.2e}", status]
    if len(_term_losses(means)) > 1:
        shares = [means[f"gradient_share_{term.name}"] for term in model.terms]
        parts.append("gradient shares " + " ".join(f"{share:.0%}" for share in shares))
    parts += [f"{name} {value:.4g}" for name, value in loop.user_scalars.items()]
    return ", ".join(parts)


def _term_losses(means: dict[str, float]) -> dict[str, float]:
    return {
        key.removeprefix("loss_"): value for key, value in means.items() if key.startswith("loss_")
    }
