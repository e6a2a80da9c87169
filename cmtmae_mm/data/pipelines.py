"""What the pipelines in a data set's config do to colours."""

from collections.abc import Iterator
from typing import Any

from mmengine.registry import TRANSFORMS

from cmtmae_mm.errors import UserError

BGR_LOADERS = ("LoadImageFromFile", "LoadAsDisplayed")
RESCALING = (
    *("Normalize", "torchvision/Normalize", "torchvision/ToTensor"),
    "torchvision/ConvertImageDtype",
)
KNOWN_PACKAGES = ("mmcv", "mmpretrain", "mmdet", "mmseg", "torchvision", "cmtmae_mm", "functools")


def sections(value: Any) -> Iterator[dict]:
    """Every dict in a config, outermost first."""
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from sections(item)


def type_name(section: Any) -> str:
    kind = section.get("type", "") if isinstance(section, dict) else ""
    return getattr(kind, "__name__", str(kind)).rpartition(".")[2]


def channel_orders(dataset: dict) -> set[str]:
    """`BGR`, `RGB` or `unknown` for each data set within it."""
    orders = {"BGR" for section in sections(dataset) if type_name(section) == "ImageCrops"}
    return orders | {_order(s["pipeline"]) for s in sections(dataset) if s.get("pipeline")}


def check_orders_agree(orders: set[str]) -> None:
    if orders >= {"BGR", "RGB"}:
        raise UserError("One pipeline gives RGB and another BGR. Make them agree.")


def _order(pipeline: Any) -> str:
    steps = list(sections(pipeline))
    names = [type_name(step) for step in steps if "type" in step]
    if rescaling := [name for name in names if name in RESCALING]:
        raise UserError(
            f"The pipeline has {rescaling[0]}, but model.data_preprocessor normalises, from values "
            "between 0 and 255. Remove that transform."
        )
    with TRANSFORMS.switch_scope_and_registry(None) as registry:  # that of the config's scope
        modules = [getattr(registry.get(name), "__module__", "mmcv") for name in names]
    if not {*names} & {*BGR_LOADERS} or not all(m.startswith(KNOWN_PACKAGES) for m in modules):
        return "unknown"
    swaps = sum(bool(step.get("to_rgb") or step.get("to_bgr")) for step in steps)
    return "RGB" if swaps % 2 else "BGR"
