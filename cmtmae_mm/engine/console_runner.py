"""What a run shows and leaves for people to read: its console, log, pictures and config."""

from pathlib import Path
from typing import Any, ClassVar
from uuid import uuid4

from mmengine.dist import master_only
from mmengine.hooks import Hook
from mmengine.logging import MMLogger
from mmengine.runner import Runner
from mmengine.visualization import Visualizer

from cmtmae_mm.compat.text_files import config_text, save_images_with_pillow
from cmtmae_mm.runtime.console import Console
from cmtmae_mm.runtime.files import write_text


class ConsoleRunner(Runner):
    """Has a logger and a visualiser of its own, and saves its config once training begins."""

    # The terminal gets warnings and plain lines, and mmengine's own lines go to the log file.
    has_console: ClassVar[bool] = False

    def __init__(self, *args: Any, experiment_name: str | None = None, **kwargs: Any) -> None:
        # mmengine shares loggers and visualisers between runs of one name and second.
        name = experiment_name or f"cmtmae_{uuid4().hex[:6]}"
        super().__init__(*args, experiment_name=name, **kwargs)

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        logger = super().build_logger(*args, **kwargs)
        if self.has_console:
            self.console = Console(self.rank == 0, self.cfg.get("log_level", "INFO"))
            self.console.replace_stream_of(logger)
        return logger

    def build_visualizer(self, visualizer: Any = None) -> Visualizer:
        built = super().build_visualizer(visualizer)
        save_images_with_pillow(built)
        return built

    def register_hooks(self, *args: Any, **kwargs: Any) -> None:
        super().register_hooks(*args, **kwargs)
        self.register_hook(_SaveConfigHook())

    def dump_config(self) -> None:
        """Does nothing, so that a test or a refused run leaves the saved config as it is."""

    @master_only
    def save_config(self) -> None:
        """Writes the config into the work folder."""
        name = Path(self.cfg.filename or f"{self.timestamp}.py").name
        file = Path(self.work_dir, name)
        if file.suffix == ".py":
            write_text(file, config_text(self.cfg))
        else:
            self.cfg.dump(file)


class _SaveConfigHook(Hook):
    def before_train(self, runner: ConsoleRunner) -> None:
        runner.save_config()
