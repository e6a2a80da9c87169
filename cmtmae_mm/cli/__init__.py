"""The `cmtmae` command: it parses the arguments, runs one command and reports mistakes."""

import gc
import io
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from uuid import uuid4

import torch
from mmengine.logging import MMLogger

from cmtmae_mm.cli.arguments import parse
from cmtmae_mm.cli.commands import COMMANDS
from cmtmae_mm.errors import Interrupted, UserError, first_line
from cmtmae_mm.runtime.console import Console
from cmtmae_mm.runtime.devices import keep_freed_memory

# How mmengine passes on a misspelt config.
MISSPELT = re.compile("unexpected keyword argument|is not in the .* registry")


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command, by default that of `sys.argv`, and returns its exit code."""
    options = parse(arguments)
    if arguments is None:  # the process is ours, and what it has imported stays to the end
        gc.freeze()
    keep_freed_memory()
    _prepare_console()
    try:
        for module in options.pop("custom_imports", None) or []:
            _import(module)
        command = COMMANDS[options.pop("command")]
        command(**options)
        return 0
    except Interrupted as stop:
        with suppress(OSError):  # after a hang-up
            print(stop, file=sys.stderr)
        return stop.exit_code
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `cmtmae ... | head`
        return 141
    except torch.OutOfMemoryError as error:
        message = f"{first_line(error)}.\nFree the device, or lower the batch or the image size."
    except (TypeError, KeyError) as error:
        if not MISSPELT.search(str(error)):
            raise
        message = (
            f"{error.args[0].partition('. Please')[0]}. Check its spelling in the config.\n"
            "If it is left over from an inherited dict, add _delete_=True to yours."
        )
    except (UserError, OSError) as error:
        message = str(error)
    print(f"Error: {message}", file=sys.stderr)
    return 2


def _prepare_console() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a notebook's is none
            stream.reconfigure(errors="backslashreplace")  # file names need not be valid text
    for name in ("mmengine", f"cmtmae_{uuid4().hex[:6]}"):  # the newest logger is the current one
        Console(is_main=True).replace_stream_of(MMLogger.get_instance(name))


def _import(module: str) -> None:
    try:
        import_module(module)
    except (ImportError, TypeError, ValueError) as error:
        raise UserError(
            f"Could not import {module}: {first_line(error)}.\n"
            "Give a dotted name such as examples.edge_masker, and its folder in PYTHONPATH."
        ) from error
