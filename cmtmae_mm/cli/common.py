"""What the commands share."""

import json
import os
import sys
from argparse import ArgumentParser
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from mmengine.config import DictAction

from cmtmae_mm.models.encoder import Encoder, load_encoder
from cmtmae_mm.runtime.devices import best_device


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


def overrides(cfg_options: list[str] | None) -> dict[str, Any]:
    parser = ArgumentParser()
    parser.add_argument("overrides", nargs="*", action=DictAction)  # mmengine's reading of values
    return parser.parse_args(cfg_options or []).overrides
