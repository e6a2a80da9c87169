"""Optimiser groups for pre-training and every downstream task."""

from collections import defaultdict
from typing import Any

from mmengine.optim import OptimWrapper
from mmengine.registry import OPTIM_WRAPPERS, OPTIMIZERS
from mmpretrain.registry import OPTIM_WRAPPER_CONSTRUCTORS
from torch import nn

from cmtmae_mm.data.pipelines import type_name
from cmtmae_mm.errors import UserError, check_keys, some
from cmtmae_mm.runtime.devices import unwrapped

NO_WEIGHT_DECAY = ("cls_token", "reg_token", "mask_token", "pos_embed", "rel_pos")
BLOCKS = (".backbone.layers.", ".neck.decoder_blocks.")
STOCK_OPTIONS = (
    *("custom_keys", "bias_lr_mult", "bias_decay_mult", "norm_decay_mult", "flat_decay_mult"),
    *("dwconv_decay_mult", "dcn_offset_lr_mult", "bypass_duplicate"),
)


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class LayerDecayConstructor:
    """One group for each learning rate and weight decay, so a fused optimiser works in bulk.

    With `paramwise_cfg=dict(layer_decay=d)`, block i of n learns at d^(n - i) of the learning
    rate, the embeddings at d^(n + 1), and all after the blocks at the whole. Biases, norms, tokens
    and positions get no weight decay.

    `custom_keys` is mmengine's: the longest key within a parameter's name gives its `lr_mult` and
    `decay_mult`. Without a `decay_mult`, the rule above holds. `muon` says whether `MuonAdamW`
    orthogonalises the key's matrices and kernels, which by default holds for the blocks' alone.
    """

    def __init__(self, optim_wrapper_cfg: dict, paramwise_cfg: dict | None = None) -> None:
        options = paramwise_cfg or {}
        check_keys("LayerDecayConstructor's paramwise_cfg", options, ["layer_decay", "custom_keys"])
        self.config, self.layer_decay = optim_wrapper_cfg, options.get("layer_decay", 1.0)
        self.custom_keys = options.get("custom_keys", {})
        for key, multipliers in self.custom_keys.items():
            check_keys(f"custom_keys[{key!r}]", multipliers, ["lr_mult", "decay_mult", "muon"])

    def __call__(self, model: nn.Module) -> OptimWrapper:
        groups, inner = defaultdict(list), unwrapped(model)
        named = {f".{name}": parameter for name, parameter in inner.named_parameters()}
        backbone = getattr(inner, "backbone", None)  # vis_scheduler.py's stand-in model has none
        if backbone is not None:
            _check_matched(self.custom_keys, inner)
        wrapper = {"type": "OptimWrapper", **self.config}
        optimizer = dict(wrapper["optimizer"])
        takes_muon = type_name(optimizer) == "MuonAdamW"
        for key in (key for key, custom in self.custom_keys.items() if custom.get("muon")):
            has_matrix = any(key in name and each.ndim > 1 for name, each in named.items())
            if not takes_muon or (backbone is not None and not has_matrix):
                raise UserError(f"muon=True for {key} needs MuonAdamW and a matrix.")
        for name, parameter in named.items():
            if parameter.requires_grad:
                depth, depths = _layer_depth(backbone, name[1:])
                decays = parameter.ndim > 1 and not any(word in name for word in NO_WEIGHT_DECAY)
                matching = sorted(key for key in self.custom_keys if key in name)
                custom = self.custom_keys[max(matching, key=len)] if matching else {}
                lr_mult = self.layer_decay ** (depths - 1 - depth) * custom.get("lr_mult", 1)
                is_block_matrix = parameter.ndim == 2 and any(b in name for b in BLOCKS)
                asks_muon = custom.get("muon", is_block_matrix or backbone is None)
                muon = takes_muon and asks_muon and (parameter.ndim > 1 or backbone is None)
                groups[lr_mult, custom.get("decay_mult", float(decays)), muon].append(parameter)

        optimizer["params"] = [
            {
                "params": parameters,
                "lr": optimizer["lr"] * lr_mult,
                "weight_decay": optimizer.get("weight_decay", 0.0) * decay_mult,
                "lars_exclude": not decay_mult,  # read by LARS alone
                **({"muon": True} if muon else {}),
            }
            for (lr_mult, decay_mult, muon), parameters in groups.items()
        ]
        return OPTIM_WRAPPERS.build({**wrapper, "optimizer": OPTIMIZERS.build(optimizer)})


def _layer_depth(backbone: Any, name: str) -> tuple[int, int]:
    return (0, 1) if backbone is None else backbone.get_layer_depth(name, "backbone.")


def check_stock_groups(wrapper: dict, model: nn.Module) -> None:
    """mmengine's constructor ignores what it does not know."""
    if "DefaultOptimWrapperConstructor" in wrapper.get(
        "constructor", "DefaultOptimWrapperConstructor"
    ):
        options = wrapper.get("paramwise_cfg") or {}
        check_keys("DefaultOptimWrapperConstructor's paramwise_cfg", options, STOCK_OPTIONS)
        _check_matched(options.get("custom_keys", {}), model)


def _check_matched(custom_keys: dict, model: nn.Module) -> None:
    names = [f".{name}" for name, _ in model.named_parameters()]
    if unused := [key for key in custom_keys if not any(key in name for name in names)]:
        raise UserError(f"custom_keys has {some(unused)}, which is in no parameter's name.")
