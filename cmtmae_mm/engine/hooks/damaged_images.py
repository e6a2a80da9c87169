"""Names the images that could not be read, and stops the run if there are too many."""

from typing import Any

from mmengine.hooks import Hook
from mmpretrain.registry import HOOKS

from cmtmae_mm.errors import UserError
from cmtmae_mm.runtime.log import warn

ALWAYS_TOLERATED = 5


@HOOKS.register_module()
class DamagedImagesHook(Hook):
    """The run stops once more than `max_share` of the files, and more than five, are damaged."""

    def __init__(self, max_share: float = 0.1) -> None:
        self.max_share = max_share

    def after_train_iter(self, runner: Any, data_batch: dict, **kwargs: Any) -> None:
        loop = runner.train_loop
        if not loop.ranks.largest(bool(data_batch["damaged"].keys() - loop.damaged.keys())):
            return
        for found in loop.ranks.gather(data_batch["damaged"]):
            for image in sorted(found.keys() - loop.damaged.keys()):
                warn(f"Skipped: {found[image]}")
                loop.damaged[image] = found[image]
        files = loop.dataset.files
        if len(loop.damaged) > max(ALWAYS_TOLERATED, self.max_share * len(files)):
            raise UserError(
                f"{len(loop.damaged):,} of the {len(files):,} images in {files.root} cannot be "
                f"read, more than {self.max_share:.0%}. They are named above.\n"
                "Replace them and run again, or remove them and start in a new --work-dir."
            )
