"""The arguments of `cmtmae pretrain`, checked."""

import math
from dataclasses import dataclass

import torch

from cmtmae_mm.auto.sizes import RECIPES, SIZES
from cmtmae_mm.data.sources.folders import find_images
from cmtmae_mm.errors import UserError, check_choice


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
        for name in ("epochs", "batch_size", "devices"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise UserError(f"--{name.replace('_', '-')} is {value}; it must be above zero.")
        if not 0 <= self.seed < 2**32:
            raise UserError(f"--seed is {self.seed}; it must lie between 0 and {2**32 - 1}.")
        if 0 < torch.cuda.device_count() < self.devices:
            raise UserError(
                f"--devices is {self.devices}, but there are {torch.cuda.device_count()} GPUs."
            )
        if self.batch_size and self.batch_size % self.devices:
            raise UserError(
                "--batch-size counts all devices, so it must be a multiple of --devices."
            )
        if self.val:
            find_images(self.val)
