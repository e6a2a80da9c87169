"""Building the parts of a `CMTMAE` from their configs."""

from typing import Any

from mmpretrain.registry import MODELS

from cmtmae_mm.errors import UserError
from cmtmae_mm.models.preprocessor import BatchPreprocessor, StockPreprocessor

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


def build_preprocessor(config: dict | None) -> BatchPreprocessor:
    built = build_part("data_preprocessor", config)
    return built if isinstance(built, BatchPreprocessor) else StockPreprocessor(built)


def plain(value: Any) -> Any:
    """A config as data that `torch.load(weights_only=True)` opens."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if value is None or type(value) in (bool, int, float, str):
        return value
    return getattr(value, "__name__", str(value))
