"""Resume iteration-based training without loading every earlier batch again.

Can go when mmengine's `IterBasedTrainLoop` skips sampler indices instead of batches.
"""

from itertools import islice

from mmengine.runner import IterBasedTrainLoop
from mmpretrain.registry import LOOPS
from torch import nn


@LOOPS.register_module()
class QuickResumeLoop(IterBasedTrainLoop):
    """For use with `InfiniteSampler`, whose stream of indices is advanced on resuming."""

    def run(self) -> nn.Module:
        runner, loader = self.runner, self.dataloader
        runner.call_hook("before_train")
        runner.call_hook("before_train_epoch")
        if self._iter:
            sampler = loader.batch_sampler.sampler
            seen = self._iter * loader.batch_sampler.batch_size
            # The stream starts anew, since workers have already read ahead in the present one.
            sampler.indices = islice(sampler._indices_of_rank(), seen, None)
            self.dataloader_iterator = iter(loader)
        while self._iter < self._max_iters and not self.stop_training:
            runner.model.train()
            self.run_iter(next(self.dataloader_iterator))
            due = self._iter % self.val_interval == 0 or self._iter == self._max_iters
            if runner.val_loop and due and self._iter >= self.val_begin:
                runner.val_loop.run()
        runner.call_hook("after_train_epoch")
        runner.call_hook("after_train")
        return runner.model
