"""The `cmtmae` command: argument parsing and printing."""

import argparse
import re
import sys
from collections.abc import Sequence
from typing import Any, NoReturn
from uuid import uuid4

import torch
from mmengine.logging import MMLogger

from cmtmae_mm.cli import configs, davis, encoder, finetune, pretrain
from cmtmae_mm.errors import Interrupted, UserError, first_line
from cmtmae_mm.runtime.console import Console
from cmtmae_mm.runtime.devices import keep_freed_memory


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # so that `--range -1:88` is a value

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"Error: {message}\nSee `{self.prog} --help`.\n")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser(prog="cmtmae", description="Pre-train ViTs with CMT-MAE, and use them.")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for group in (pretrain, finetune, encoder, davis, configs):
        group.add_commands(commands)
    options = vars(parser.parse_args(arguments))
    for stream in (sys.stdout, sys.stderr):  # file names need not be valid text
        getattr(stream, "reconfigure", lambda errors: None)(errors="backslashreplace")
    keep_freed_memory()
    for name in ("mmengine", f"cmtmae_{uuid4().hex[:6]}"):  # the newest logger is the current one
        Console(is_main=True).replace_stream_of(MMLogger.get_instance(name))
    try:
        return options.pop("run")(**options) or 0
    except Interrupted as stop:
        print(stop, file=sys.stderr)
        return stop.exit_code
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `cmtmae ... | head`
        return 141
    except torch.OutOfMemoryError as error:
        message = (
            f"{first_line(error)}.\nHalve train_dataloader.batch_size and double "
            "optim_wrapper.accumulative_counts in the config, or in a work folder's two."
        )
    except (TypeError, KeyError) as error:  # how mmengine passes on a misspelt config
        if not re.search("unexpected keyword argument|is not in the .* registry", str(error)):
            raise
        message = f"{error.args[0].partition('. Please')[0]}. Check its spelling in the config.\n"
        message += "If it is left over from an inherited dict, add _delete_=True to yours."
    except (UserError, OSError) as error:
        message = str(error)
    print(f"Error: {message}", file=sys.stderr)
    return 2
