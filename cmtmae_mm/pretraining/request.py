"""The arguments of `pretrain`, in the form that its work folder records."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch

from cmtmae_mm.data.sources.gather import gather
from cmtmae_mm.engine.request import Request
from cmtmae_mm.errors import UserError, check_choice
from cmtmae_mm.runtime.devices import has_bf16
from cmtmae_mm.runtime.files import absolute


@dataclass(kw_only=True)
class PretrainRequest(Request):
    """What the user asked of `pretrain`. None leaves the choice to the recipe."""

    images: str | list[str] | None = None  # None takes the sample photos
    model: str | None = None
    recipe: str | None = None
    teacher: str | None = None
    init: str | None = None
    precision: str | None = None
    store_gib: float | None = None

    def __post_init__(self) -> None:
        self.teacher = recorded_teacher(self.teacher)
        # A resumed run may change this, and so it is checked here.
        if self.store_gib is not None and not 0 < self.store_gib < math.inf:
            raise UserError(f"--store-gib is {self.store_gib}; it must be a number above zero.")

    def check(self) -> None:
        """Refuses what no recipe could run on this machine."""
        check_choice("--precision", self.precision or "auto", ("auto", "fp32", "bf16"))
        if self.precision == "bf16" and torch.cuda.is_available() and not has_bf16():
            raise UserError("This GPU has no bf16. Without --precision, it trains in fp16.")
        super().check()
        if self.val:
            gather(self.val)  # which refuses a folder without images


def recorded_teacher(teacher: str | None) -> str | None:
    """Makes a path absolute. Any other name, such as `ViT-B-16:openai`, stays as it is."""
    is_path = teacher and Path(teacher).expanduser().exists()
    return absolute(str(teacher)) if is_path else teacher
