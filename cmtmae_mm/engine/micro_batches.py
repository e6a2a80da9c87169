"""Runs an optimiser step in micro-batches, which shrink when memory runs out."""

import math
from pathlib import Path

import torch
from torch import Tensor

from cmtmae_mm.engine.batches import Batch, rows_in, split
from cmtmae_mm.engine.settings import largest_divisor
from cmtmae_mm.engine.step_runner import StepRunner
from cmtmae_mm.errors import UserError, first_line
from cmtmae_mm.runtime.console import warn

LIMIT_FILE = "micro_batch.txt"
STATE_COPIES = 3  # of the trained weights: AdamW's two averages, and DDP's buckets
HEADROOM = 0.05  # of the card, for NCCL's buffers and for fragmentation


class MicroBatches:
    """Splits each step into equal parts, which keeps every image's weight in the loss.

    A plain process repeats the step that ran out of memory. DDP cannot take up a half-reduced step
    again, so under a launcher a size is tried before the first step. A size that had to be lowered
    is kept in the work folder, for the run's next start.
    """

    def __init__(self, runner: StepRunner, size: int, accumulation: int) -> None:
        self.runner = runner
        self.size = size
        self.rows = size * accumulation  # of a whole step, on this rank
        self.limit_file = Path(runner.work_dir, LIMIT_FILE)
        self._needs_trial = runner.distributed

    def start(self) -> None:
        limit = min(self.runner.ranks.gather(read_limit(self.limit_file)))
        if limit < self.size:
            self.size = largest_divisor(self.rows, at_most=int(limit))
            warn(
                f"Micro-batches of {self.size} images; delete {self.limit_file} to try larger ones."
            )
        self._set_accumulation(self.rows // self.size)

    def train_on(self, batch: Batch, seed: int) -> dict[str, Tensor]:
        """Takes one optimiser step, and returns its losses. Each new attempt starts from `seed`."""
        if self._needs_trial:
            self._find_size(batch)
            self._needs_trial = False
            torch.manual_seed(seed)
        while True:
            try:
                return self._step(batch)
            except torch.OutOfMemoryError as error:
                if self._was_in_optimiser(batch):
                    raise
                cause = first_line(error)
            # Outside the handler, the traceback no longer holds the failed pass's activations.
            self.runner.optim_wrapper.zero_grad()
            self._halve(cause)
            if self.runner.distributed:
                raise UserError(f"{cause}.\nRun the command again to go on with less at a time.")
            torch.manual_seed(seed)

    def _step(self, batch: Batch) -> dict[str, Tensor]:
        count = self._count_in(batch)
        self._set_accumulation(count)
        model, wrapper = self.runner.model, self.runner.optim_wrapper
        outputs = [model.train_step(part, wrapper) for part in split(batch, count)]
        return {
            name: torch.stack([losses[name].detach() for losses in outputs]).mean()
            for name in outputs[0]
        }

    def _count_in(self, batch: Batch) -> int:
        """Returns how many micro-batches it makes. An epoch's last batch may be short."""
        return min(self.rows // self.size, rows_in(batch))

    def _was_in_optimiser(self, batch: Batch) -> bool:
        """Whether every backward pass of this step is done, so that smaller ones would not help."""
        passes = (self.runner.iter + 1) * self._count_in(batch)
        return self.runner.optim_wrapper.inner_count == passes

    def _set_accumulation(self, count: int) -> None:
        """Sets mmengine's counters as if every step so far had had `count` micro-batches."""
        wrapper = self.runner.optim_wrapper
        wrapper._accumulative_counts = count
        wrapper._inner_count = self.runner.iter * count
        wrapper._max_counts = self.runner.max_iters * count
        wrapper._remainder_counts = 0

    def _find_size(self, batch: Batch) -> None:
        """Halves the size until a micro-batch fits on every rank."""
        while True:
            failure = self._failure_of_trial(batch)
            torch.cuda.empty_cache()  # NCCL cannot use what torch has freed and keeps
            failures = list(filter(None, self.runner.ranks.gather(failure)))
            if not failures:
                return
            self._halve(failures[0])

    def _failure_of_trial(self, batch: Batch) -> str | None:
        """Runs one micro-batch without the other ranks. Returns the error if memory ran out."""
        model, wrapper = self.runner.bare_model, self.runner.optim_wrapper
        micro_batch = split(batch, self._count_in(batch))[0]
        try:
            ballast = self._ballast()
            with wrapper.optim_context(model):
                losses = model(**model.data_preprocessor(micro_batch, True), mode="loss")
            torch.stack(list(losses.values())).sum().backward()
            del ballast
        except torch.OutOfMemoryError as error:
            return first_line(error)
        finally:
            wrapper.zero_grad()
        return None

    def _ballast(self) -> Tensor:
        """Takes up the memory that later steps will hold, and that a trial does not."""
        parameters = self.runner.bare_model.parameters()
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        copies = 1 if self.runner.optim_wrapper.optimizer.state else STATE_COPIES
        size = copies * sum(parameter.nbytes for parameter in trained)
        device = trained[0].device
        if device.type == "cuda":
            size += int(HEADROOM * torch.cuda.get_device_properties(device).total_memory)
        return torch.empty(size, dtype=torch.uint8, device=device)

    def _halve(self, cause: str) -> None:
        if self.size == 1:
            self.limit_file.unlink(missing_ok=True)
            raise UserError(
                f"{cause}.\nNot even one image fits. Free the device, or choose a smaller model."
            )
        self.size = largest_divisor(self.rows, at_most=self.size // 2)
        if self.runner.bare_model.is_compiled:  # each size counts against its limit of variants
            torch.compiler.reset()
        self.limit_file.write_text(f"{self.size}\n")
        warn(f"Memory ran out. The same steps go on in micro-batches of {self.size} images.")


def read_limit(file: Path) -> float:
    """Returns the saved size. Another rank may be writing it, so only a number is a limit."""
    text = file.read_bytes().strip() if file.is_file() else b""
    return max(1, int(text)) if text.isdigit() else math.inf
