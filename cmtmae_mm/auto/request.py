"""The arguments of `cmtmae pretrain`, checked, and what `finetune` shares with them."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from cmtmae_mm.auto.sizes import RECIPES, SIZES
from cmtmae_mm.data.sources.folders import find_images
from cmtmae_mm.errors import UserError, check_choice
from cmtmae_mm.weights.downloads import is_url
from cmtmae_mm.weights.public import public_name

POSITIONAL = ("images", "task", "encoder")


@dataclass(frozen=True)
class Request:
    """The user's wishes; None leaves the choice to `plan`. Paths are absolute."""

    images: str | None
    model: str | None
    recipe: str | None
    teacher: str | None
    epochs: float | None
    batch_size: int | None
    image_size: list[int] | None
    val: str | None
    init: str | None
    devices: int
    seed: int

    def check(self) -> None:
        check_choice("--model", self.model or "mini", SIZES)
        check_choice("--recipe", self.recipe or "fast", RECIPES)
        if self.recipe == "adapt" and not self.init:
            raise UserError("--recipe adapt continues from trained weights. Add --init ENCODER.")
        check_numbers(self)
        if self.val:
            find_images(self.val)


def check_numbers(request: Any) -> None:
    """Those that `pretrain` and `finetune` share."""
    for name in ("epochs", "batch_size", "devices"):
        if (value := getattr(request, name)) is not None and not 0 < value < math.inf:
            raise UserError(f"--{name.replace('_', '-')} is {value}; it must be above zero.")
    if not 0 <= request.seed < 2**32:
        raise UserError(f"--seed is {request.seed}; it must lie between 0 and {2**32 - 1}.")
    if 0 < (gpus := torch.cuda.device_count()) < request.devices:
        raise UserError(f"--devices is {request.devices}, but there are {gpus} GPUs.")
    if request.batch_size and request.batch_size % request.devices:
        raise UserError("--batch-size counts all devices, so it must be a multiple of --devices.")


def as_source(encoder: str | Path) -> str:
    """A hub name or a URL stays as it is."""
    name = public_name(encoder)
    remote = is_url(encoder) or (name and not Path(name).exists())
    return str(encoder) if remote else absolute(str(encoder).removeprefix("local-dir:"))


def absolute(path: str | Path) -> str:
    return str(Path(path).expanduser().resolve())


def as_flags(request: dict) -> dict:
    """Under the names that the command's help has."""
    return {
        name.upper() if name in POSITIONAL else f"--{name.replace('_', '-')}": value
        for name, value in request.items()
    }


def read_record(path: Path) -> dict[str, Any]:
    """A JSON file of a work folder."""
    try:
        return json.loads(path.read_bytes())
    except ValueError:
        raise UserError(f"{path} is damaged. Restore it, or choose another --work-dir.") from None
