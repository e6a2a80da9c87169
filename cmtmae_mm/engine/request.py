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

EPOCH_LIMITS = (1e-5, 1_000_000)
BATCH_LIMITS = (1, 65_536)
LARGEST_SEED = 2**32 - 1

AnyRequest = TypeVar("AnyRequest", bound="Request")


@dataclass(kw_only=True)
class Request:
    """What both commands take. None leaves the choice to the command's plan."""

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
    def of(cls: type[AnyRequest], arguments: dict[str, Any]) -> AnyRequest:
        """Takes the Python function's arguments. Paths become absolute, and sequences lists."""
        values = {field.name: arguments[field.name] for field in fields(cls)}
        for name, to_recorded_form in _RECORDED_FORMS.items():
            if values.get(name) is not None:
                values[name] = to_recorded_form(values[name])
        return cls(**values)

    @property
    def reading(self) -> ImageOptions:
        return ImageOptions(self.bands, self.range)

    def passed_on(self) -> dict[str, Any]:
        """Returns the fields that a run within this run shares with it."""
        return {name: getattr(self, name) for name in ("devices", "seed", "bands", "range")}

    def check(self) -> None:
        check_devices(self.devices)
        _check_within("--epochs", self.epochs, *EPOCH_LIMITS)
        _check_within("--batch-size", self.batch_size, *BATCH_LIMITS)
        _ = self.reading  # which checks itself
        if not 0 <= self.seed <= LARGEST_SEED:
            raise UserError(f"--seed is {self.seed}; it must lie between 0 and {LARGEST_SEED}.")
        if self.batch_size and self.batch_size % self.devices:
            raise UserError(
                "--batch-size counts all devices, so it must be a multiple of --devices."
            )


def _check_within(flag: str, value: float | None, least: float, most: float) -> None:
    if value is not None and not least <= value <= most:
        raise UserError(f"{flag} is {value}; it must be above zero, from {least:g} to {most:,}.")


def recorded_weights(source: str | Path) -> str:
    """Returns the name under which weights are recorded: a hub name, a URL or an absolute path."""
    name = public_name(source)
    if is_url(source) or (name and not Path(name).exists()):
        return str(source)
    return absolute(str(source).removeprefix("local-dir:"))


def _recorded_images(images: Images) -> str | list[str]:
    sources = [absolute(path) for path in as_paths(images)]
    return sources if len(sources) > 1 else sources[0]


def _recorded_list(values: Any) -> list | None:
    if isinstance(values, str):
        return [values]
    return list(values) or None


def _recorded_size(size: Any) -> list[int]:
    return list(to_2tuple(size))


_RECORDED_FORMS: dict[str, Callable[[Any], Any]] = {
    "val": absolute,
    "image_size": _recorded_size,
    "exclude": _recorded_list,
    "bands": lambda bands: bands if isinstance(bands, str) else _recorded_list(bands),
    "range": _recorded_list,
    # Of `pretrain`.
    "images": _recorded_images,
    "init": recorded_weights,
    "precision": lambda name: None if name == "auto" else name,
    # Of `finetune`.
    "encoder": recorded_weights,
    "train": absolute,
    "tile": lambda tile: tile if isinstance(tile, str) else _recorded_size(tile),
    "unlabelled": _recorded_images,
}
