"""What the commands share."""

import json
import os
import re
import sys
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from cmtmae_mm.models.encoder import Encoder, load_encoder
from cmtmae_mm.runtime.devices import best_device

ENCODER_HELP = "an encoder file, a checkpoint, a work folder, or a public ViT's hub name or folder"


def add_command(commands: Any, run: Callable[..., int | None]) -> ArgumentParser:
    """The function gives the command its name and help, and is called with its arguments."""
    name = run.__name__.replace("_", "-")
    parser = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
    parser.set_defaults(run=run)
    return parser


def add_json_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--json", dest="as_json", action="store_true", help="print one JSON object")


def add_image_size(parser: ArgumentParser, default: str) -> None:
    parser.add_argument(
        "--image-size", type=_image_size, metavar="H[xW]", help=f"default: {default}"
    )


def _image_size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)(?:[xX](\d+))?", text)):
        raise ArgumentTypeError(f"{text!r} is not a size like 224 or 192x256")
    return int(match[1]), int(match[2] or match[1])


@contextmanager
def output_to_stderr() -> Iterator[None]:
    """Libraries log to standard output, and so do the processes of several devices."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def print_result(
    compute: Callable[[], dict], as_json: bool, describe: Callable[[dict], str]
) -> None:
    with output_to_stderr():
        result = compute()
    print(json.dumps(result) if as_json else describe(result))


def encoder_on_device(path: str, image_size: tuple[int, int] | None = None) -> Encoder:
    return load_encoder(path, image_size).to(best_device())
