"""Building the parts of a `CMTMAE` from their configs."""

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


class KeepsArguments:
    """Notes what a part was built with, so that files can record a user's own options."""

    arguments: dict[str, Any]

    def __new__(cls, *args: Any, **options: Any) -> Any:
        part = super().__new__(cls)
        names = list(inspect.signature(cls.__init__).parameters)[1:]
        given = (dict(zip(names, args, strict=False)) | options).items()
        numbers = {k: v.item() if isinstance(v, np.generic) else v for k, v in given}
        part.__dict__["arguments"] = plain(numbers)
        return part


def is_ours(part: object) -> bool:
    return type(part).__module__.startswith("cmtmae_mm.")


def registered(name: str, source: object) -> Any:
    """The class of a part that a file names. A registry would import and call any name."""
    kind = MODELS.module_dict.get(str(name).removeprefix("mmpretrain."))
    if kind is None or kind.__module__.startswith("mmpretrain."):
        raise UserError(
            f"{source} names {name}, which is not registered as a part of CMTMAE. Import the "
            "module that defines it, or add --custom-imports MODULE."
        )
    return kind


def registered_name(part: object) -> str:
    names = (name for name, kind in MODELS.module_dict.items() if kind is type(part))
    return next(names, type(part).__name__)


def student_options(spec: EncoderSpec, source: object) -> dict[str, Any]:
    """With its `type`, and without the sizes that a user's class fixes by itself."""
    if spec.is_timm:
        raise UserError(f"The backbone of {source} is no ViT. {ONLY_FINETUNE}")
    name = spec.student["type"] if spec.student else "CMTMAEViT"
    taken = inspect.signature(registered(name, source).__init__).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in taken.values())
    fixed = () if takes_any else {"arch", "patch_size", "in_channels"} - taken.keys()
    return {k: v for k, v in spec.backbone_options().items() if k not in fixed} | {"type": name}


def build_part(slot: str, config: dict | None, **supplied: Any) -> Any:
    """Builds in mmpretrain's scope, whatever the caller's is."""
    config = {"type": DEFAULT_TYPES[slot], **(config or {})}
    with MODELS.switch_scope_and_registry("mmpretrain") as registry:
        kind = registry.get(config["type"]) if isinstance(config["type"], str) else config["type"]
        is_stock = getattr(kind, "__module__", "").startswith("mmpretrain.")
        if is_stock and slot != "data_preprocessor":
            raise UserError(
                f"model.{slot} is mmpretrain's {kind.__name__}, which does not fit CMTMAE. "
                f"Use {DEFAULT_TYPES[slot]}; to replace a whole inherited model, add _delete_=True."
            )
        return registry.build({**config, **supplied})


def build_preprocessor(config: dict | None, channels: int) -> BatchPreprocessor:
    built = build_part("data_preprocessor", config)
    built = built if isinstance(built, BatchPreprocessor) else StockPreprocessor(built, channels)
    if (count := len(built.statistics[0])) != channels:
        raise UserError(
            f"The backbone takes {channels} channels, and model.data_preprocessor has a mean and "
            f"a std for {count}. Give it one of each for every channel."
        )
    return built


def plain(value: Any) -> Any:
    """A config as data that `torch.load(weights_only=True)` opens."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if value is None or type(value) in (bool, int, float, str):
        return value
    return getattr(value, "__name__", str(value))
