"""The `cmtmae` command: argument parsing and printing."""

import gc
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from uuid import uuid4

import torch
from mmengine.logging import MMLogger

from cmtmae_mm.cli import configs, davis, doctor, encoder, training
from cmtmae_mm.cli.arguments import parse
from cmtmae_mm.errors import Interrupted, UserError, first_line
from cmtmae_mm.runtime.console import Console
from cmtmae_mm.runtime.devices import keep_freed_memory

COMMANDS: dict[str, Callable[..., None]] = {
    command.__name__: command
    for command in (
        *(training.demo, training.pretrain, doctor.doctor, training.finetune),
        *(training.evaluate, training.predict, training.transfer),
        *(encoder.select, encoder.probe, encoder.embed, encoder.show, encoder.export),
        *(davis.davis, davis.davis_score, configs.train, configs.test),
    )
}


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)
    if arguments is None:  # the process is ours, and what it has imported stays to the end
        gc.freeze()
    for stream in (sys.stdout, sys.stderr):  # file names need not be valid text
        getattr(stream, "reconfigure", lambda errors: None)(errors="backslashreplace")
    keep_freed_memory()
    for name in ("mmengine", f"cmtmae_{uuid4().hex[:6]}"):  # the newest logger is the current one
        Console(is_main=True).replace_stream_of(MMLogger.get_instance(name))
    try:
        _import(options.pop("custom_imports", None) or [])
        COMMANDS[options.pop("command")](**options)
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
    except (TypeError, KeyError) as error:  # how mmengine passes on a misspelt config
        if not re.search("unexpected keyword argument|is not in the .* registry", str(error)):
            raise
        message = f"{error.args[0].partition('. Please')[0]}. Check its spelling in the config.\n"
        message += "If it is left over from an inherited dict, add _delete_=True to yours."
    except (UserError, OSError) as error:
        message = str(error)
    print(f"Error: {message}", file=sys.stderr)
    return 2


def _import(modules: list[str]) -> None:
    for module in modules:
        try:
            import_module(module)
        except (ImportError, TypeError, ValueError) as error:
            raise UserError(
                f"Could not import {module}: {first_line(error)}.\n"
                "Give a dotted name such as examples.edge_masker, and its folder in PYTHONPATH."
            ) from error
