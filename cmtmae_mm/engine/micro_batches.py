"""Runs an optimiser step in micro-batches, which shrink when memory runs out."""

import math
from pathlib import Path

import torch
from torch import Tensor

from cmtmae_mm.engine.batches import Batch, rows_in, split
from cmtmae_mm.engine.pretrain_runner import PretrainRunner
from cmtmae_mm.errors import UserError, first_line
from cmtmae_mm.runtime.console import warn

LIMIT_FILE = "micro_batch.txt"


STATE_COPIES = 3  # of the trained weights: AdamW's two averages, and DDP's buckets


HEADROOM = 0.05  # of the card, for NCCL's buffers and for fragmentation


def read_limit(file: Path) -> float:
    """Another rank may be writing it, so anything but a number is no limit."""
    text = file.read_bytes().strip() if file.is_file() else b""
    return max(1, int(text)) if text.isdigit() else math.inf


class MicroBatches:
    """A size that had to be lowered is kept in the work folder, for the run's next start.

    A plain process repeats the step that failed. DDP cannot take up a half-reduced step again, so
    under a launcher a size is tried before the first step.
    """

    def __init__(self, runner: PretrainRunner, size: int, accumulation: int) -> None:
        self.runner, self.rows = runner, size * accumulation
        self.file = Path(runner.work_dir, LIMIT_FILE)
        self.size, self._tried = size, not runner.distributed

    def start(self) -> None:
        if (most := min(self.runner.ranks.gather(read_limit(self.file)))) < self.size:
            self._limit(int(most))
            warn(f"Micro-batches of {self.size} images; delete {self.file} to try larger ones.")
        self._count_from_here(self.rows // self.size)

    def train_on(self, batch: Batch, seed: int) -> dict[str, Tensor]:
        runner, wrapper = self.runner, self.runner.optim_wrapper
        while not self._tried:
            failure = self._failure_of_trial(batch)
            torch.cuda.empty_cache()  # NCCL cannot use what torch has freed and keeps
            failures = list(filter(None, runner.ranks.gather(failure)))
            self._tried = not failures
            if failures:
                self._halve(failures[0])
            torch.manual_seed(seed)
        while True:
            self._count_from_here(count := min(self.rows // self.size, rows_in(batch)))
            try:
                outputs = [runner.model.train_step(part, wrapper) for part in split(batch, count)]
                break
            except torch.OutOfMemoryError as error:
                if wrapper.inner_count == (runner.iter + 1) * count:  # within the optimiser
                    raise
                cause = first_line(error)
            wrapper.zero_grad()
            self._halve(cause)
            if runner.distributed:
                raise UserError(f"{cause}.\nRun the command again to go on with less at a time.")
            torch.manual_seed(seed)
        return {
            name: torch.stack([each[name].detach() for each in outputs]).mean()
            for name in outputs[0]
        }

    def _failure_of_trial(self, batch: Batch) -> str | None:
        """Forwards and backwards without the other ranks, beside what later steps will hold."""
        model, wrapper = self.runner.bare_model, self.runner.optim_wrapper
        part = split(batch, min(self.rows // self.size, rows_in(batch)))[0]
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        copies = 1 if wrapper.optimizer.state else STATE_COPIES
        size, device = copies * sum(p.nbytes for p in trained), trained[0].device
        if device.type == "cuda":
            size += int(HEADROOM * torch.cuda.get_device_properties(device).total_memory)
        try:
            ballast = torch.empty(size, dtype=torch.uint8, device=device)
            with wrapper.optim_context(model):
                losses = model(**model.data_preprocessor(part, True), mode="loss")
            torch.stack(list(losses.values())).sum().backward()
            del ballast
        except torch.OutOfMemoryError as error:
            return first_line(error)
        finally:
            wrapper.zero_grad()
        return None

    def _halve(self, cause: str) -> None:
        if self.size == 1:
            self.file.unlink(missing_ok=True)
            raise UserError(
                f"{cause}.\nNot even one image fits. Free the device, or choose a smaller model."
            )
        self._limit(self.size // 2)
        if self.runner.bare_model.is_compiled:  # each size counts against its limit of variants
            torch.compiler.reset()
        self.file.write_text(f"{self.size}\n")
        warn(f"Memory ran out. The same steps go on in micro-batches of {self.size} images.")

    def _limit(self, most: int) -> None:
        """Equal parts keep every image's weight in the loss."""
        self.size = next(size for size in range(most, 0, -1) if self.rows % size == 0)

    def _count_from_here(self, count: int) -> None:
        """Sets mmengine's counters as if every step so far had had `count` micro-batches."""
        wrapper = self.runner.optim_wrapper
        wrapper._accumulative_counts, wrapper._inner_count = count, self.runner.iter * count
        wrapper._max_counts, wrapper._remainder_counts = self.runner.max_iters * count, 0
