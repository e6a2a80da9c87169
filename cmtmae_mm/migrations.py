"""From what format versions 2 and 3 stored to today's form. `compat/format1.py` comes before it."""

from typing import Any

# Runs record the defaults that they began with since version 4. These have changed since version 3.
DEFAULTS_OF_VERSION_3 = {
    "CMTMAE": {"centre_teacher": False, "scale_teacher": False, "suit_mini": False}
}


def upgraded_from_version_3(record: dict[str, Any]) -> dict[str, Any]:
    """A pre-training record with the defaults that its run had."""
    if not record.get("model"):
        return record
    model = DEFAULTS_OF_VERSION_3["CMTMAE"] | record["model"]
    return record | {"model": model, "defaults": dict(DEFAULTS_OF_VERSION_3)}


def has_version_3_neck(model: dict[str, Any]) -> bool:
    """Whether this config of a segmenter or detector is from before `finetune`'s normed FPN."""
    return "norm_cfg" not in (model.get("neck") or {})


def with_network_of(config: Any, earlier: Any) -> None:
    """Gives a new run of `finetune` the model, inputs and optimiser of an earlier one."""
    for key in ("model", "optim_wrapper", "test_pipeline"):
        config[key] = earlier[key]
    for loader in ("train_dataloader", "val_dataloader", "test_dataloader"):
        if config.get(loader):
            config[loader].dataset.pipeline = earlier[loader].dataset.pipeline
