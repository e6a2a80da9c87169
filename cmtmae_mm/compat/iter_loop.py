"""Resumes iteration-based training without loading every earlier batch again.

Can go when mmengine's `IterBasedTrainLoop` skips sampler indices instead of batches.
"""

from itertools import islice

from mmengine.runner import IterBasedTrainLoop
from mmpretrain.registry import LOOPS
from torch import nn


@LOOPS.register_module()
class QuickResumeLoop(IterBasedTrainLoop):
    """A loop that resumes by advancing the indices of its `InfiniteSampler`."""

    def run(self) -> nn.Module:
        runner = self.runner
        runner.call_hook("before_train")
        runner.call_hook("before_train_epoch")
        if self._iter:
            self._skip_seen_indices()
        while self._iter < self._max_iters and not self.stop_training:
            runner.model.train()
            self.run_iter(next(self.dataloader_iterator))
            if runner.val_loop and self._is_validation_due():
                runner.val_loop.run()
        runner.call_hook("after_train_epoch")
        runner.call_hook("after_train")
        return runner.model

    def _skip_seen_indices(self) -> None:
        batch_sampler = self.dataloader.batch_sampler
        sampler = batch_sampler.sampler
        samples_seen = self._iter * batch_sampler.batch_size
        # The stream starts anew, since workers have already read ahead in the present one.
        sampler.indices = islice(sampler._indices_of_rank(), samples_seen, None)
        self.dataloader_iterator = iter(self.dataloader)

    def _is_validation_due(self) -> bool:
        if self._iter < self.val_begin:
            return False
        return self._iter % self.val_interval == 0 or self._iter == self._max_iters
