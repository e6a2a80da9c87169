"""The runner of `cmtmae finetune`."""

from mmengine.config import Config
from mmpretrain.registry import RUNNERS

from cmtmae_mm.engine.runner import StrictRunner


@RUNNERS.register_module()
class FinetuneRunner(StrictRunner):
    checks_labels = False  # `finetune` has
    has_console = owns_folder = True

    @classmethod
    def complete(cls, config: Config) -> None:
        """The saved config has no `resume`, since a test script would apply it to the weights."""
        super().complete(config)
        config.setdefault("resume", not config.get("load_from"))

    def dump_config(self) -> None:
        """`finetune` has saved it."""
