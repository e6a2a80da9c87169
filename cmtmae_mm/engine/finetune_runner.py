"""The runner of `cmtmae finetune`."""

from typing import Any

from mmengine.config import Config
from mmpretrain.registry import RUNNERS

from cmtmae_mm.engine.runner import StrictRunner
from cmtmae_mm.weights.checkpoints import Checkpoint


@RUNNERS.register_module()
class FinetuneRunner(StrictRunner):
    checks_labels = False  # `finetune` has
    has_console = owns_folder = True

    @classmethod
    def complete(cls, config: Config) -> None:
        """The saved config has no `resume`, since a test script would apply it to the weights."""
        super().complete(config)
        if not config.get("load_from"):
            config.setdefault("resume", True)

    def check_checkpoint(self, checkpoint: Checkpoint) -> None:
        """A run that a release began without loader workers was sound, and keeps its draws."""
        super().check_checkpoint(checkpoint)
        began_earlier = self._resume and not checkpoint.meta.get("seeds_steps")
        if began_earlier and not self.train_dataloader.num_workers:
            self.seeding.seed_only_epochs(self.train_dataloader)

    def save_checkpoint(self, out_dir: str, filename: str, *args: Any, **kwargs: Any) -> None:
        kwargs["meta"] = {**(kwargs.get("meta") or {}), "seeds_steps": self.seeding.seeds_steps}
        super().save_checkpoint(out_dir, filename, *args, **kwargs)

    def save_config(self) -> None:
        """`finetune` has saved it."""
