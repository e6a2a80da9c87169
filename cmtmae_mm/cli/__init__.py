"""The `cmtmae` command: argument parsing and printing."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

import torch

from cmtmae_mm.cli import configs, davis, encoder, start
from cmtmae_mm.errors import Interrupted, UserError, first_line


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"Error: {message}\nSee `{self.prog} --help`.\n")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser(prog="cmtmae", description="Pre-train ViTs with CMT-MAE, and use them.")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for group in (start, encoder, davis, configs):
        group.add_commands(commands)
    options = vars(parser.parse_args(arguments))
    for stream in (sys.stdout, sys.stderr):  # file names need not be valid text
        getattr(stream, "reconfigure", lambda errors: None)(errors="backslashreplace")
    try:
        return options.pop("run")(**options) or 0
    except Interrupted as stop:
        print(stop, file=sys.stderr)
        return stop.exit_code
    except KeyboardInterrupt:
        return 130
    except torch.OutOfMemoryError as error:
        message = f"{first_line(error)}.\nLower the batch size, or the image size."
    except TypeError as error:
        if "unexpected keyword argument" not in str(error):
            raise
        message = f"{error}. Check the spelling of that config key."
    except (UserError, OSError) as error:
        message = str(error)
    print(f"Error: {message}", file=sys.stderr)
    return 2
