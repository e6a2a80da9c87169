"""Optimiser groups for pre-training and every downstream task."""

from collections import defaultdict
from typing import Any

from mmengine.model import is_model_wrapper
from mmengine.optim import OptimWrapper
from mmengine.registry import OPTIM_WRAPPERS, OPTIMIZERS
from mmpretrain.registry import OPTIM_WRAPPER_CONSTRUCTORS
from torch import nn

from cmtmae_mm.errors import check_keys

NO_WEIGHT_DECAY = ("cls_token", "mask_token", "pos_embed", "rel_pos")


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class LayerDecayConstructor:
    """One group for each rate and weight decay, which lets a fused optimiser work in bulk.

    With `paramwise_cfg=dict(layer_decay=d)`, block i of n learns at d^(n - i) of the rate, the
    embeddings at d^(n + 1), and all after the blocks at the full rate. Biases, norms, tokens and
    positions get no weight decay.
    """

    def __init__(self, optim_wrapper_cfg: dict, paramwise_cfg: dict | None = None) -> None:
        options = paramwise_cfg or {}
        check_keys("paramwise_cfg", options, ["layer_decay"])
        self.config, self.layer_decay = optim_wrapper_cfg, options.get("layer_decay", 1.0)

    def __call__(self, model: nn.Module) -> OptimWrapper:
        groups = defaultdict(list)
        inner: Any = model.module if is_model_wrapper(model) else model
        for name, parameter in inner.named_parameters():
            if parameter.requires_grad:
                depth, depths = inner.backbone.get_layer_depth(name, "backbone.")
                decays = parameter.ndim > 1 and not any(word in name for word in NO_WEIGHT_DECAY)
                groups[self.layer_decay ** (depths - 1 - depth), decays].append(parameter)

        wrapper = {"type": "OptimWrapper", **self.config}
        optimizer = dict(wrapper["optimizer"])
        optimizer["params"] = [
            {
                "params": parameters,
                "lr": optimizer["lr"] * scale,
                "weight_decay": optimizer.get("weight_decay", 0.0) if decays else 0.0,
                "lars_exclude": not decays,  # read by LARS alone
            }
            for (scale, decays), parameters in groups.items()
        ]
        return OPTIM_WRAPPERS.build({**wrapper, "optimizer": OPTIMIZERS.build(optimizer)})
