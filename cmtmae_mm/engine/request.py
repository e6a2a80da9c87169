"""The arguments of `pretrain` and `finetune`, in the form that their work folders record."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

from mmengine.utils import to_2tuple

from cmtmae_mm.data.sources.gather import Images, as_paths
from cmtmae_mm.errors import UserError
from cmtmae_mm.image_options import ImageOptions
from cmtmae_mm.runtime.devices import check_devices
from cmtmae_mm.runtime.files import absolute
from cmtmae_mm.weights.downloads import is_url
from cmtmae_mm.weights.public import public_name

R = TypeVar("R", bound="Request")
LIMITS = {"epochs": (1e-5, 1_000_000), "batch_size": (1, 65_536)}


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
    def reading(self) -> ImageOptions:
        return ImageOptions.of(vars(self))

    def check(self) -> None:
        check_devices(self.devices)
        for name, (least, most) in LIMITS.items():
            if (value := getattr(self, name)) is not None and not least <= value <= most:
                raise UserError(
                    f"--{name.replace('_', '-')} is {value}; it must be above zero, from {least:g} "
                    f"to {most:,}."
                )
        ImageOptions.of(vars(self))
        if not 0 <= self.seed < 2**32:
            raise UserError(f"--seed is {self.seed}; it must lie between 0 and {2**32 - 1}.")
        if self.batch_size and self.batch_size % self.devices:
            raise UserError(
                "--batch-size counts all devices, so it must be a multiple of --devices."
            )


def as_source(encoder: str | Path) -> str:
    """A hub name or a URL stays as it is."""
    name = public_name(encoder)
    remote = is_url(encoder) or (name and not Path(name).exists())
    return str(encoder) if remote else absolute(str(encoder).removeprefix("local-dir:"))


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
