"""The arguments of `pretrain` and `finetune`, in the form that their work folders record."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

import torch
from mmengine.utils import to_2tuple

from cmtmae_mm.auto.sizes import RECIPES, SIZES
from cmtmae_mm.data.sources.gather import Images, as_paths, gather
from cmtmae_mm.downstream.tiling.windows import checked_tile
from cmtmae_mm.errors import UserError, check_choice
from cmtmae_mm.runtime.devices import cores, has_bf16
from cmtmae_mm.runtime.gpus import check_gpus
from cmtmae_mm.weights.downloads import is_url
from cmtmae_mm.weights.public import public_name
from cmtmae_mm.weights.spec import ImageLoadOptions

R = TypeVar("R", bound="Request")
LIMITS = {"epochs": (1e-5, 1_000_000), "batch_size": (1, 65_536)}
MOST_CPU_PROCESSES = 8  # or one for each core


@dataclass(kw_only=True)
class Request:
    """What both commands take. None leaves the choice to `plan`."""

    val: str | None = None
    epochs: Any = None
    batch_size: int | None = None
    image_size: list[int] | None = None
    devices: int = 1
    seed: int = 0
    exclude: list[str] | None = None
    bands: list[int] | str | None = None
    range: list[float] | None = None

    @classmethod
    def of(cls: type[R], arguments: dict[str, Any]) -> R:
        """From those of the Python function. Paths become absolute, and sequences lists."""
        given = {field.name: arguments[field.name] for field in fields(cls)}
        formed = {k: form(given[k]) for k, form in _FORMS.items() if given.get(k) is not None}
        return cls(**given | formed)

    @property
    def reading(self) -> ImageLoadOptions:
        return ImageLoadOptions.of(vars(self))

    def check(self) -> None:
        check_devices(self.devices)
        for name, (least, most) in LIMITS.items():
            if (value := getattr(self, name)) is not None and not least <= value <= most:
                raise UserError(
                    f"--{name.replace('_', '-')} is {value}; it must be above zero, from {least:g} "
                    f"to {most:,}."
                )
        ImageLoadOptions.of(vars(self))
        if not 0 <= self.seed < 2**32:
            raise UserError(f"--seed is {self.seed}; it must lie between 0 and {2**32 - 1}.")
        if self.batch_size and self.batch_size % self.devices:
            raise UserError(
                "--batch-size counts all devices, so it must be a multiple of --devices."
            )


@dataclass(kw_only=True)
class FinetuneRequest(Request):
    task: str
    encoder: str
    train: str
    flip: bool = True
    multi_label: bool = False
    tile: list[int] | str | None = None
    unlabelled: str | list[str] | None = None
    teacher: str | None = None

    def __post_init__(self) -> None:
        self.teacher = self.teacher and as_source(self.teacher)

    @property
    def kind(self) -> str:
        """Its name in `KINDS`."""
        return "multi-label" if self.multi_label else self.task

    def check(self) -> None:
        check_choice("The task", self.task, ("classify", "segment", "detect"))
        checked_tile(self.tile, self.task != "classify")
        if self.multi_label and self.task != "classify":
            raise UserError("--multi-label is for `classify`.")
        if self.teacher and not self.unlabelled:
            raise UserError("--teacher labels photos for the student. Give them as --unlabelled.")
        super().check()


@dataclass(kw_only=True)
class PretrainRequest(Request):
    images: str | list[str] | None = None
    model: str | None = None
    recipe: str | None = None
    teacher: str | None = None
    init: str | None = None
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
        super().check()
        if self.val:
            gather(self.val)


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


def _as_images(images: Images) -> str | list[str]:
    sources = list(map(absolute, as_paths(images)))
    return sources if len(sources) > 1 else sources[0]


def _as_list(values: Any) -> list | None:
    return [values] if isinstance(values, str) else list(values) or None


_FORMS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("exclude", "range"), _as_list),
    "bands": lambda bands: bands if isinstance(bands, str) else _as_list(bands),
    "tile": lambda tile: tile if isinstance(tile, str) else list(to_2tuple(tile)),
    "unlabelled": _as_images,
    **{"train": absolute, "val": absolute, "encoder": as_source, "init": as_source},
    "images": _as_images,
    "image_size": lambda size: list(to_2tuple(size)),
    "precision": lambda name: None if name == "auto" else name,
}
