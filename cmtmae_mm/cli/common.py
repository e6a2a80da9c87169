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
from cmtmae_mm.weights.spec import FITS

IMAGES_HELP = "folders, image files, text files of paths, or tar shards"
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


def add_reading(parser: ArgumentParser, fit: bool = False) -> None:
    """The options of every command that reads images. An encoder records the last three."""
    add = parser.add_argument
    add("--exclude", action="append", metavar="GLOB", help="leave these files or folders out")
    add("--bands", type=_bands, metavar="R,G,B", help="three bands or one, counted from 1")
    add("--range", type=_range, metavar="LOW:HIGH", help="black and white in files over 8 bits")
    if fit:
        add("--fit", choices=FITS, help="default: the encoder's, or crop, and tiles beyond 2:1")


def _bands(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\d+( *, *\d+)*", text):
        raise ArgumentTypeError(f"{text!r} is not a list of bands like 4,3,2")
    return tuple(map(int, text.split(",")))


def _range(text: str) -> tuple[float, float]:
    try:
        low, high = map(float, text.split(":"))
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a range like 0:4095") from None
    return low, high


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
