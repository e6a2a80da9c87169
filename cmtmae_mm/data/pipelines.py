"""Finds the pipelines in a data set's config, and the order of the colours that they give."""

from collections.abc import Iterator
from typing import Any

from mmengine.registry import TRANSFORMS

from cmtmae_mm.errors import UserError

BGR_LOADERS = ("LoadImageFromFile", "LoadAsDisplayed")
RESCALING_TRANSFORMS = (
    "Normalize",
    "torchvision/Normalize",
    "torchvision/ToTensor",
    "torchvision/ConvertImageDtype",
)
# Their transforms swap colours only when asked by `to_rgb` or `to_bgr`. mmpretrain registers
# torchvision's through `functools.partial`.
KNOWN_PACKAGES = ("mmcv", "mmpretrain", "mmdet", "mmseg", "torchvision", "cmtmae_mm", "functools")


def channel_orders(dataset: dict) -> set[str]:
    """Returns `BGR`, `RGB` or `unknown` for each data set within this one."""
    orders = set()
    for section in sections(dataset):
        if type_name(section) == "ImageCrops":
            orders.add("BGR")
        if section.get("pipeline"):
            orders.add(_channel_order(section["pipeline"]))
    return orders


def check_orders_agree(orders: set[str]) -> None:
    if orders >= {"BGR", "RGB"}:
        raise UserError("One pipeline gives RGB and another BGR. Make them agree.")


def _channel_order(pipeline: Any) -> str:
    transforms = list(sections(pipeline))
    names = [type_name(transform) for transform in transforms if "type" in transform]
    _check_does_not_rescale(names)
    loads_bgr = any(name in BGR_LOADERS for name in names)
    if not loads_bgr or not _are_all_known(names):
        return "unknown"
    swaps = [
        transform for transform in transforms if transform.get("to_rgb") or transform.get("to_bgr")
    ]
    return "RGB" if len(swaps) % 2 else "BGR"


def _check_does_not_rescale(names: list[str]) -> None:
    for name in names:
        if name in RESCALING_TRANSFORMS:
            raise UserError(
                f"The pipeline has {name}, but model.data_preprocessor normalises, from values "
                "between 0 and 255. Remove that transform."
            )


def _are_all_known(names: list[str]) -> bool:
    """Whether no transform comes from a user's package. A name that is none counts as known."""
    with TRANSFORMS.switch_scope_and_registry(None) as registry:  # that of the config's scope
        modules = [getattr(registry.get(name), "__module__", "mmcv") for name in names]
    return all(module.startswith(KNOWN_PACKAGES) for module in modules)


def sections(value: Any) -> Iterator[dict]:
    """Yields every dict in a config, outermost first."""
    if isinstance(value, dict):
        yield value
        yield from sections(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from sections(item)


def type_name(section: Any) -> str:
    """Returns the name of a section's `type` without its scope, or "" if it has none."""
    if not isinstance(section, dict):
        return ""
    class_or_name = section.get("type", "")
    name = getattr(class_or_name, "__name__", str(class_or_name))
    return name.rpartition(".")[2]
