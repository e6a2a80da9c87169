"""The arguments of `cmtmae pretrain`, checked, and what `finetune` shares with them."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from cmtmae_mm.auto.sizes import RECIPES, SIZES
from cmtmae_mm.data.sources.gather import gather
from cmtmae_mm.errors import UserError, check_choice
from cmtmae_mm.runtime.devices import cores, has_bf16
from cmtmae_mm.runtime.gpus import check_gpus
from cmtmae_mm.weights.downloads import is_url
from cmtmae_mm.weights.public import public_name
from cmtmae_mm.weights.spec import Reading

POSITIONAL = ("images", "task", "encoder")
LIMITS = {"epochs": (1e-5, 1_000_000), "batch_size": (1, 65_536)}
MOST_CPU_PROCESSES = 8  # or one for each core


@dataclass(frozen=True)
class Request:
    """The user's wishes; None leaves the choice to `plan`. Paths are absolute."""

    images: str | list[str] | None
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
    exclude: list[str] | None = None
    bands: list[int] | None = None
    range: list[float] | None = None
    precision: str | None = None
    store_gib: float | None = None

    def check(self) -> None:
        check_choice("--model", self.model or "mini", SIZES)
        check_choice("--recipe", self.recipe or "fast", RECIPES)
        check_choice("--precision", self.precision or "auto", ("auto", "fp32", "bf16"))
        if self.store_gib is not None and not 0 < self.store_gib < math.inf:
            raise UserError(f"--store-gib is {self.store_gib}; it must be a number above zero.")
        if self.precision == "bf16" and torch.cuda.is_available() and not has_bf16():
            raise UserError("This GPU has no bf16. Without --precision, it trains in fp16.")
        if self.recipe == "adapt" and not self.init:
            raise UserError("--recipe adapt continues from trained weights. Add --init ENCODER.")
        check_numbers(self)
        if self.val:
            gather(self.val)


def check_numbers(request: Any) -> None:
    """Those that `pretrain` and `finetune` share."""
    check_devices(request.devices)
    for name, (least, most) in LIMITS.items():
        if (value := getattr(request, name)) is not None and not least <= value <= most:
            raise UserError(
                f"--{name.replace('_', '-')} is {value}; it must be above zero, from {least:g} "
                f"to {most:,}."
            )
    Reading.of(vars(request))
    if not 0 <= request.seed < 2**32:
        raise UserError(f"--seed is {request.seed}; it must lie between 0 and {2**32 - 1}.")
    if request.batch_size and request.batch_size % request.devices:
        raise UserError("--batch-size counts all devices, so it must be a multiple of --devices.")


def check_devices(devices: int) -> None:
    if 0 < (gpus := torch.cuda.device_count()) < devices:
        raise UserError(f"--devices is {devices}, but there are {gpus} GPUs.")
    most = max(MOST_CPU_PROCESSES, cores(), gpus)
    if not 1 <= devices <= most:
        raise UserError(f"--devices is {devices}; it must be above zero, from 1 to {most:,}.")
    check_gpus()


def as_source(encoder: str | Path) -> str:
    """A hub name or a URL stays as it is."""
    name = public_name(encoder)
    remote = is_url(encoder) or (name and not Path(name).exists())
    return str(encoder) if remote else absolute(str(encoder).removeprefix("local-dir:"))


def absolute(path: str | Path) -> str:
    return str(Path(path).expanduser().resolve())


def as_list(values: Any) -> Any:
    """As JSON gives it back."""
    return [values] if isinstance(values, str) else list(values) if values else None


def as_flags(request: dict) -> dict:
    """Under the names that the command's help has."""
    return {
        name.upper() if name in POSITIONAL else f"--{name.replace('_', '-')}": value
        for name, value in request.items()
    }


def read_record(path: Path) -> dict[str, Any]:
    """A JSON file of a work folder."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise UserError(f"{path} is damaged. Restore it, or choose another --work-dir.") from None
