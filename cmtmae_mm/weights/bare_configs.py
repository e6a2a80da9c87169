"""What another project's config says of a ViT, beyond the shapes of its tensors."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mmpretrain import models as stock_models

from cmtmae_mm.errors import UserError, first_line, some
from cmtmae_mm.weights.checkpoints import Checkpoint
from cmtmae_mm.weights.config_text import parse_config
from cmtmae_mm.weights.positions import Grid
from cmtmae_mm.weights.spec import VARIANT_KEYS, EncoderSpec

TIMM_CONFIG = "config.json"
STOCK_ACTIVATIONS = {"GELU": "gelu", "QuickGELU": "quick_gelu"}
# Settings of mmpretrain's blocks that are read here, or that act only in training.
KNOWN_BLOCK_SETTINGS = {"act_cfg", "drop_rate", "attn_drop_rate", "drop_path_rate", "init_cfg"}


class Description(NamedTuple):
    """A ViT's settings. Each is None where the config does not say."""

    heads: int | None = None
    grid: Grid | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    variant: dict[str, Any] | None = None  # some of `Variant`'s keys
    takes_bgr: bool | None = None
    has_qkv_bias: bool | None = None


def read_description(checkpoint: Checkpoint, shapes: EncoderSpec, positions: int) -> Description:
    """Joins mmengine's config inside a checkpoint with timm's beside it. The one inside wins.

    Args:
        shapes: The sizes that the tensors show.
        positions: How many rows the position table has.
    """
    inside = _from_mmengine_config(checkpoint, shapes, positions)
    if not checkpoint.path.is_file():  # mmengine has loaded it, and hands on no path
        return inside
    beside = _from_timm_config(checkpoint.path.with_name(TIMM_CONFIG), shapes)
    said_inside = {key: value for key, value in inside._asdict().items() if value is not None}
    return beside._replace(**said_inside)


# timm's config, beside the file.


def has_timm_config(folder: Path) -> bool:
    """Whether the folder's config is timm's. Another program's has neither of its sections."""
    model_args, pretrained_cfg = _timm_sections(folder / TIMM_CONFIG)
    return bool(model_args or pretrained_cfg)


def _from_timm_config(file: Path, shapes: EncoderSpec) -> Description:
    model_args, pretrained_cfg = _timm_sections(file)
    size = model_args.get("img_size", pretrained_cfg.get("input_size", [])[1:])
    grid = None
    if size:
        height, width = _checked_size(size, file)
        grid = height // shapes.patch_size, width // shapes.patch_size
    return Description(
        heads=_checked_heads(model_args.get("num_heads"), shapes, file),
        grid=grid,
        mean=tuple(pretrained_cfg["mean"]) if "mean" in pretrained_cfg else None,
        std=tuple(pretrained_cfg["std"]) if "std" in pretrained_cfg else None,
        variant={"activation": model_args.get("act_layer") or "gelu"} if pretrained_cfg else None,
    )


def _timm_sections(file: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    if not file.is_file():
        return {}, {}
    try:
        config = json.loads(file.read_bytes())
    except ValueError as error:
        raise UserError(f"{file} is not JSON: {first_line(error)}. Correct it.") from error
    return _section(config, "model_args"), _section(config, "pretrained_cfg")


# mmengine's config, inside the file.


def _from_mmengine_config(
    checkpoint: Checkpoint, shapes: EncoderSpec, positions: int
) -> Description:
    # mmengine saves the config's text as `cfg`, and mmcv's runner as `config`.
    config = parse_config(checkpoint.meta.get("cfg") or checkpoint.meta.get("config"))
    backbone = _section(_section(config, "model"), "backbone")
    arch = _arch_of(backbone)
    # The sizes that a user's own class gives to a name are unknown.
    is_this_vit = arch.get("embed_dims") == shapes.width if arch else "img_size" in backbone
    if not is_this_vit:
        return Description()

    source = checkpoint.path
    height, width = _checked_size(backbone.get("img_size", 224), source)
    # mmpretrain pads an image that its patches do not divide.
    grid = math.ceil(height / shapes.patch_size), math.ceil(width / shapes.patch_size)
    variant = _stock_variant(backbone, shapes, source)
    variant |= {key: arch[key] for key in VARIANT_KEYS if key in arch}  # of our own backbone
    # A script may have resized the table and left the config as it was.
    table_has_that_grid = math.prod(grid) + int(variant["class_token"]) == positions
    return _stock_normalisation(config)._replace(
        heads=_checked_heads(arch.get("num_heads"), shapes, source),
        grid=grid if table_has_that_grid else None,
        variant=variant,
        has_qkv_bias=backbone.get("qkv_bias"),
    )


def _arch_of(backbone: dict[str, Any]) -> dict[str, Any]:
    """Returns the backbone's sizes, which a name such as `small` stands for in its class."""
    arch = backbone.get("arch", "base")
    if isinstance(arch, dict):
        return arch
    stock_class = getattr(stock_models, _class_name(backbone), None)
    return _section(getattr(stock_class, "arch_zoo", {}), str(arch).lower())


def _stock_variant(backbone: dict[str, Any], shapes: EncoderSpec, source: Path) -> dict[str, Any]:
    """Translates the arguments of mmpretrain's ViT, and refuses those that ours cannot follow."""
    blocks = backbone.get("layer_cfgs") or {}
    if isinstance(blocks, list) and all(block == blocks[0] for block in blocks):
        blocks = blocks[0]
    activation = _stock_activation(_section(blocks, "act_cfg") or {"type": "GELU"})
    norm = _section(backbone, "norm_cfg") or {"type": "LN", "eps": 1e-6}
    eps = norm.get("eps", 1e-5)
    patches = _section(backbone, "patch_cfg")

    can_follow = {
        "layer_cfgs": isinstance(blocks, dict) and blocks.keys() <= KNOWN_BLOCK_SETTINGS,
        "layer_cfgs.act_cfg": activation is not None,
        "norm_cfg": _class_name(norm).endswith(("LN", "LayerNorm")) and isinstance(eps, float),
        "patch_cfg.stride": patches.get("stride", shapes.patch_size) == shapes.patch_size,
        "patch_cfg.padding": patches.get("padding", 0) in (0, "corner"),
    }
    refused = [setting for setting, is_followed in can_follow.items() if not is_followed]
    if refused:
        raise UserError(
            f"{source} cannot be an encoder: the backbone cannot follow its {some(refused)}. "
            "Load it with mmpretrain's own backbone."
        )
    return {
        "class_token": bool(backbone.get("with_cls_token", True)),
        "layer_scale": bool(backbone.get("layer_scale_init_value")),
        "pre_norm": bool(backbone.get("pre_norm")),
        "activation": activation,
        "eps": eps,
    }


def _stock_activation(act_cfg: dict[str, Any]) -> str | None:
    if act_cfg.get("approximate") == "tanh":
        return "gelu_tanh"
    return STOCK_ACTIVATIONS.get(_class_name(act_cfg))


def _stock_normalisation(config: dict[str, Any]) -> Description:
    """Returns the mean and deviation, in the channel order that the network was given."""
    img_norm_cfg = _section(config, "img_norm_cfg")
    preprocessor = (
        _section(config["model"], "data_preprocessor")
        or _section(config, "data_preprocessor")
        or img_norm_cfg
    )
    mean = preprocessor.get("mean")
    std = preprocessor.get("std")
    if not isinstance(mean, list | tuple) or not isinstance(std, list | tuple):
        return Description()
    # mmselfsup gave these two alone to torchvision, which takes RGB from 0 to 1.
    is_mmselfsup = preprocessor is img_norm_cfg and preprocessor.keys() == {"mean", "std"}
    if is_mmselfsup and 0 < max(mean) < 1:
        return Description(mean=tuple(mean), std=tuple(std))

    # mmcv decodes files to BGR. Data sets without files, such as CIFAR, hold RGB.
    decodes_bgr = "LoadImageFromFile" in str(config.get("train_dataloader") or config.get("data"))
    swaps_channels = any(preprocessor.get(key) for key in ("to_rgb", "bgr_to_rgb", "rgb_to_bgr"))
    return Description(
        mean=_as_shares(mean), std=_as_shares(std), takes_bgr=decodes_bgr and not swaps_channels
    )


def _as_shares(levels: Sequence[float]) -> tuple[float, ...]:
    """Turns one or three levels out of 255 into a share for each channel."""
    shares = tuple(round(level / 255, 6) for level in levels)
    return shares * 3 if len(shares) == 1 else shares


def _class_name(config: dict[str, Any]) -> str:
    """Returns the config's `type` without its scope."""
    return str(config.get("type")).rpartition(".")[2]


# Values of either config.


def _section(config: Any, name: str) -> dict[str, Any]:
    """Returns the dict under `name`, or an empty one if the config has anything else there."""
    section = config.get(name) if isinstance(config, dict) else None
    return section if isinstance(section, dict) else {}


def _checked_size(size: Any, source: Path) -> tuple[int, int]:
    match size:
        case int(side):
            return side, side
        case [int(height), int(width)]:
            return height, width
    raise UserError(f"{source} has the img_size {size!r}; it must be a height and a width.")


def _checked_heads(heads: Any, shapes: EncoderSpec, source: Path) -> int | None:
    if heads is None or (isinstance(heads, int) and heads > 0 and shapes.width % heads == 0):
        return heads
    raise UserError(
        f"{source} has num_heads {heads!r}; it must be a number that divides {shapes.width}."
    )
