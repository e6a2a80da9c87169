"""From a config to a part of `CMTMAE`, and from a part back to what a file records of it."""

import inspect
from typing import Any

import numpy as np
from mmpretrain.registry import MODELS

from cmtmae_mm.errors import UserError
from cmtmae_mm.models.preprocessor import BatchPreprocessor, StockPreprocessor
from cmtmae_mm.weights.spec import ONLY_FINETUNE, EncoderSpec

DEFAULT_TYPES = {
    "backbone": "CMTMAEViT",
    "neck": "CMTMAEDecoder",
    "head": "CMTMAEHead",
    "masker": "CollaborativeMasker",
    "target_generator": "CLIPTeacher",
    "momentum_encoder": "MomentumEncoder",
    "data_preprocessor": "BatchPreprocessor",
}


def build_part(slot: str, config: dict | None, **supplied: Any) -> Any:
    """Builds the part at `model.<slot>` in mmpretrain's scope, whatever the caller's is."""
    config = {"type": DEFAULT_TYPES[slot], **(config or {})}
    with MODELS.switch_scope_and_registry("mmpretrain") as registry:
        part_class = class_in(config)
        if part_class and _is_stock(part_class) and slot != "data_preprocessor":
            raise UserError(
                f"model.{slot} is mmpretrain's {part_class.__name__}, which does not fit CMTMAE. "
                f"Use {DEFAULT_TYPES[slot]}; to replace a whole inherited model, add _delete_=True."
            )
        return registry.build({**config, **supplied})


def build_preprocessor(config: dict | None, channels: int) -> BatchPreprocessor:
    preprocessor = build_part("data_preprocessor", config)
    if not isinstance(preprocessor, BatchPreprocessor):
        preprocessor = StockPreprocessor(preprocessor, channels)
    normalised_channels = len(preprocessor.statistics.mean)
    if normalised_channels != channels:
        raise UserError(
            f"The backbone takes {channels} channels, and model.data_preprocessor has a mean and "
            f"a std for {normalised_channels}. Give it one of each for every channel."
        )
    return preprocessor


def class_in(config: dict) -> Any:
    """Returns the class that a config's `type` is or names, or None for an unknown name."""
    return MODELS.get(config["type"]) if isinstance(config["type"], str) else config["type"]


def student_options(spec: EncoderSpec, source: object) -> dict[str, Any]:
    """Returns the config of the student that a file describes."""
    if spec.is_timm:
        raise UserError(f"The backbone of {source} is no ViT. {ONLY_FINETUNE}")
    name = spec.student["type"] if spec.student else DEFAULT_TYPES["backbone"]
    parameters = inspect.signature(registered_class(name, source).__init__).parameters
    options = spec.backbone_options() | {"type": name}
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return options
    fixed_by_class = {"arch", "patch_size", "in_channels"} - parameters.keys()
    return {key: value for key, value in options.items() if key not in fixed_by_class}


def registered_class(name: str, source: object) -> Any:
    """Returns the class of a part that a file names. A registry would import and call any name."""
    part_class = MODELS.module_dict.get(str(name).removeprefix("mmpretrain."))
    if part_class is None or _is_stock(part_class):
        raise UserError(
            f"{source} names {name}, which is not registered as a part of CMTMAE. Import the "
            "module that defines it, or add --custom-imports MODULE."
        )
    return part_class


def registered_name(part: object) -> str:
    """Returns the name under which a config would ask for this part."""
    for name, part_class in MODELS.module_dict.items():
        if part_class is type(part):
            return name
    return type(part).__name__


def is_ours(part: object) -> bool:
    """Returns whether this package defines the part's class, and not a user."""
    return type(part).__module__.startswith("cmtmae_mm.")


def _is_stock(part_class: Any) -> bool:
    return getattr(part_class, "__module__", "").startswith("mmpretrain.")


class KeepsArguments:
    """Notes what a part was built with, so that files can record a user's own options."""

    arguments: dict[str, Any]

    def __new__(cls, *args: Any, **options: Any) -> Any:
        names = list(inspect.signature(cls.__init__).parameters)[1:]  # after `self`
        arguments = dict(zip(names, args, strict=False)) | options
        for name, value in arguments.items():
            if isinstance(value, np.generic):
                arguments[name] = value.item()
        part = super().__new__(cls)
        vars(part)["arguments"] = plain(arguments)
        return part


def plain(value: Any) -> Any:
    """Returns a config as data that `torch.load(weights_only=True)` opens."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if value is None or type(value) in (bool, int, float, str):
        return value
    return getattr(value, "__name__", str(value))
