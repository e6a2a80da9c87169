"""The arguments of `pretrain`, in the form that its work folder records."""

import math
from dataclasses import dataclass

import torch

from cmtmae_mm.data.sources.gather import gather
from cmtmae_mm.engine.request import Request
from cmtmae_mm.errors import UserError, check_choice
from cmtmae_mm.runtime.devices import has_bf16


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
        """Checks what a resumed run may change too."""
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
