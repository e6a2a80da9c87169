"""Optimiser groups for pre-training and every downstream task."""

from collections import defaultdict
from typing import Any, NamedTuple

from mmengine.optim import OptimWrapper
from mmengine.registry import OPTIM_WRAPPERS, OPTIMIZERS
from mmpretrain.registry import OPTIM_WRAPPER_CONSTRUCTORS
from torch import nn

from cmtmae_mm.data.pipelines import type_name
from cmtmae_mm.errors import UserError, check_keys, some
from cmtmae_mm.runtime.devices import unwrapped

NO_WEIGHT_DECAY = ("cls_token", "reg_token", "mask_token", "pos_embed", "rel_pos")
BLOCK_PREFIXES = (".backbone.layers.", ".neck.decoder_blocks.")
STOCK_CONSTRUCTOR = "DefaultOptimWrapperConstructor"
STOCK_OPTIONS = (
    "custom_keys",
    "bias_lr_mult",
    "bias_decay_mult",
    "norm_decay_mult",
    "flat_decay_mult",
    "dwconv_decay_mult",
    "dcn_offset_lr_mult",
    "bypass_duplicate",
)


class _Treatment(NamedTuple):
    """What the parameters of one group share."""

    lr_mult: float
    decay_mult: float
    muon: bool


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class LayerDecayConstructor:
    """Makes one group for each learning rate and weight decay, so a fused optimiser works in bulk.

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
        self.config = {"type": "OptimWrapper", **optim_wrapper_cfg}
        self.has_muon = type_name(self.config["optimizer"]) == "MuonAdamW"
        self.layer_decay = options.get("layer_decay", 1.0)
        self.custom_keys = options.get("custom_keys", {})
        for key, custom in self.custom_keys.items():
            check_keys(f"custom_keys[{key!r}]", custom, ["lr_mult", "decay_mult", "muon"])

    def __call__(self, model: nn.Module) -> OptimWrapper:
        bare_model = unwrapped(model)
        parameters = _dotted_parameters(bare_model)
        backbone = getattr(bare_model, "backbone", None)  # vis_scheduler.py's stand-in has none
        if backbone is not None:
            _check_matched(self.custom_keys, parameters)
            self._check_muon_keys(parameters)
        groups = defaultdict(list)
        for name, parameter in parameters.items():
            if parameter.requires_grad:
                groups[self._treatment(name, parameter, backbone)].append(parameter)
        return self._build(groups)

    def _check_muon_keys(self, parameters: dict[str, nn.Parameter]) -> None:
        matrices = [name for name, parameter in parameters.items() if parameter.ndim > 1]
        for key, custom in self.custom_keys.items():
            has_matrix = any(key in name for name in matrices)
            if custom.get("muon") and not (self.has_muon and has_matrix):
                raise UserError(f"muon=True for {key} needs MuonAdamW and a matrix.")

    def _treatment(self, name: str, parameter: nn.Parameter, backbone: Any) -> _Treatment:
        matching_keys = sorted(key for key in self.custom_keys if key in name)
        custom = self.custom_keys[max(matching_keys, key=len)] if matching_keys else {}
        is_matrix = parameter.ndim > 1
        decays = is_matrix and not any(word in name for word in NO_WEIGHT_DECAY)
        if backbone is None:
            layers_above = 0
            takes_muon = custom.get("muon", True)
        else:
            depth, depths = backbone.get_layer_depth(name.removeprefix("."), "backbone.")
            layers_above = depths - 1 - depth
            is_in_block = any(prefix in name for prefix in BLOCK_PREFIXES)
            takes_muon = is_matrix and custom.get("muon", is_in_block and parameter.ndim == 2)
        return _Treatment(
            lr_mult=self.layer_decay**layers_above * custom.get("lr_mult", 1),
            decay_mult=custom.get("decay_mult", float(decays)),
            muon=self.has_muon and bool(takes_muon),
        )

    def _build(self, groups: dict[_Treatment, list[nn.Parameter]]) -> OptimWrapper:
        optimizer = {**self.config["optimizer"], "params": []}
        for treatment, parameters in groups.items():
            group = {
                "params": parameters,
                "lr": optimizer["lr"] * treatment.lr_mult,
                "weight_decay": optimizer.get("weight_decay", 0.0) * treatment.decay_mult,
                "lars_exclude": not treatment.decay_mult,  # read by LARS alone
            }
            if treatment.muon:
                group["muon"] = True
            optimizer["params"].append(group)
        return OPTIM_WRAPPERS.build({**self.config, "optimizer": OPTIMIZERS.build(optimizer)})


def check_stock_groups(wrapper: dict, model: nn.Module) -> None:
    """Refuses the options that mmengine's own constructor would ignore."""
    if STOCK_CONSTRUCTOR in wrapper.get("constructor", STOCK_CONSTRUCTOR):
        options = wrapper.get("paramwise_cfg") or {}
        check_keys(f"{STOCK_CONSTRUCTOR}'s paramwise_cfg", options, STOCK_OPTIONS)
        _check_matched(options.get("custom_keys", {}), _dotted_parameters(model))


def _dotted_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Each name begins with a dot, so that a key such as `.backbone.` matches at the top too."""
    return {f".{name}": parameter for name, parameter in model.named_parameters()}


def _check_matched(custom_keys: dict, parameters: dict[str, nn.Parameter]) -> None:
    unused = [key for key in custom_keys if not any(key in name for name in parameters)]
    if unused:
        raise UserError(f"custom_keys has {some(unused)}, which is in no parameter's name.")
