"""What the commands share."""

import json
import sys
from argparse import ArgumentParser
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

from cmtmae_mm.models.encoder import Encoder, load_encoder
from cmtmae_mm.runtime.devices import best_device

ENCODER_HELP = "an encoder file, a checkpoint or a work folder"


def add_command(commands: Any, run: Callable[..., int | None]) -> ArgumentParser:
    """The function gives the command its name and help, and is called with its arguments."""
    name = run.__name__.replace("_", "-")
    parser = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
    parser.set_defaults(run=run)
    return parser


def add_json_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--json", dest="as_json", action="store_true", help="print one JSON object")


def print_result(
    compute: Callable[[], dict], as_json: bool, describe: Callable[[dict], str]
) -> None:
    with redirect_stdout(sys.stderr):  # libraries log to standard output
        result = compute()
    print(json.dumps(result) if as_json else describe(result))


def encoder_on_device(path: str) -> Encoder:
    return load_encoder(path).to(best_device())
