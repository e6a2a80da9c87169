"""What another project's config says of a ViT, beyond the shapes of its tensors."""

import json
import math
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
    """Each entry is None where the config does not say."""

    heads: int | None = None
    grid: Grid | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    variant: dict[str, Any] | None = None  # some of `Variant`'s keys
    takes_bgr: bool | None = None
    has_qkv_bias: bool | None = None


def describe(checkpoint: Checkpoint, shapes: EncoderSpec, positions: int) -> Description:
    """Joins the config inside a checkpoint with the one beside it. The one inside wins.

    Args:
        shapes: The sizes that the tensors show.
        positions: How many rows the position table has.
    """
    inside = _from_mmengine(checkpoint, shapes, positions)
    if not checkpoint.path.is_file():  # mmengine has loaded it, and hands on no path
        return inside
    beside = _from_timm(checkpoint.path.with_name(TIMM_CONFIG), shapes)
    said_inside = {key: value for key, value in inside._asdict().items() if value is not None}
    return beside._replace(**said_inside)


def has_timm_config(folder: Path) -> bool:
    return bool(_read_timm_config(folder / TIMM_CONFIG))


def _read_timm_config(file: Path) -> dict[str, dict]:
    """Returns timm's two sections of the file. Another program's config has neither."""
    if not file.is_file():
        return {}
    try:
        config = json.loads(file.read_bytes())
    except ValueError as error:
        raise UserError(f"{file} is not JSON: {first_line(error)}. Correct it.") from error
    sections = {name: _section(config, name) for name in ("model_args", "pretrained_cfg")}
    return {name: section for name, section in sections.items() if section}


def _from_timm(file: Path, shapes: EncoderSpec) -> Description:
    config = _read_timm_config(file)
    arguments, inputs = config.get("model_args", {}), config.get("pretrained_cfg", {})
    size = arguments.get("img_size", inputs.get("input_size", [])[1:])
    grid = None
    if size:
        height, width = _image_size(size, file)
        grid = height // shapes.patch_size, width // shapes.patch_size
    return Description(
        heads=_checked_heads(arguments.get("num_heads"), shapes, file),
        grid=grid,
        mean=tuple(inputs["mean"]) if "mean" in inputs else None,
        std=tuple(inputs["std"]) if "std" in inputs else None,
        variant={"activation": arguments.get("act_layer") or "gelu"} if inputs else None,
    )


def _from_mmengine(checkpoint: Checkpoint, shapes: EncoderSpec, positions: int) -> Description:
    """mmengine saves the config's text as `cfg`, and mmcv's older runner as `config`."""
    config = parse_config(checkpoint.meta.get("cfg") or checkpoint.meta.get("config"))
    backbone = _section(_section(config, "model"), "backbone")
    arch = _arch_of(backbone)
    # The sizes that a user's own class gives to a name are unknown.
    is_this_vit = arch.get("embed_dims") == shapes.width if arch else "img_size" in backbone
    if not is_this_vit:
        return Description()
    source = checkpoint.path
    height, width = _image_size(backbone.get("img_size", 224), source)
    # mmpretrain pads an image that its patches do not divide.
    grid = math.ceil(height / shapes.patch_size), math.ceil(width / shapes.patch_size)
    variant = _stock_variant(backbone, shapes, source)
    variant |= {name: arch[name] for name in VARIANT_KEYS if name in arch}  # of our own backbone
    # A script may have resized the table and left the config as it was.
    has_that_table = math.prod(grid) + variant["class_token"] == positions
    return _stock_inputs(config)._replace(
        heads=_checked_heads(arch.get("num_heads"), shapes, source),
        grid=grid if has_that_table else None,
        variant=variant,
        has_qkv_bias=backbone.get("qkv_bias"),
    )


def _arch_of(backbone: dict[str, Any]) -> dict[str, Any]:
    """Returns the backbone's sizes, which a name such as `small` stands for in its class."""
    if isinstance(backbone.get("arch"), dict):
        return backbone["arch"]
    class_name = str(backbone.get("type")).rpartition(".")[2]
    stock_class = getattr(stock_models, class_name, None)
    named = getattr(stock_class, "arch_zoo", {})
    return _section(named, str(backbone.get("arch", "base")).lower())


def _stock_variant(backbone: dict[str, Any], shapes: EncoderSpec, source: Path) -> dict[str, Any]:
    """Translates the arguments of mmpretrain's ViT, and refuses those that ours cannot follow."""
    blocks = backbone.get("layer_cfgs") or {}
    if isinstance(blocks, list) and all(block == blocks[0] for block in blocks):
        blocks = blocks[0]
    activation = _section(blocks, "act_cfg") or {"type": "GELU"}
    activation_name = STOCK_ACTIVATIONS.get(str(activation.get("type")).rpartition(".")[2])
    if activation.get("approximate") == "tanh":
        activation_name = "gelu_tanh"
    norm = _section(backbone, "norm_cfg") or {"type": "LN", "eps": 1e-6}
    eps = norm.get("eps", 1e-5)
    patches = _section(backbone, "patch_cfg")
    is_followed = {
        "layer_cfgs": isinstance(blocks, dict) and blocks.keys() <= KNOWN_BLOCK_SETTINGS,
        "layer_cfgs.act_cfg": activation_name is not None,
        "norm_cfg": str(norm.get("type")).endswith(("LN", "LayerNorm")) and isinstance(eps, float),
        "patch_cfg.stride": patches.get("stride", shapes.patch_size) == shapes.patch_size,
        "patch_cfg.padding": patches.get("padding", 0) in (0, "corner"),
    }
    refused = [name for name, followed in is_followed.items() if not followed]
    if refused:
        raise UserError(
            f"{source} cannot be an encoder: the backbone cannot follow its {some(refused)}. "
            "Load it with mmpretrain's own backbone."
        )
    return {
        "class_token": bool(backbone.get("with_cls_token", True)),
        "layer_scale": bool(backbone.get("layer_scale_init_value")),
        "pre_norm": bool(backbone.get("pre_norm")),
        "activation": activation_name,
        "eps": eps,
    }


def _stock_inputs(config: dict[str, Any]) -> Description:
    """Returns the normalisation, in the channel order that the network was given."""
    preprocessor = (
        _section(config["model"], "data_preprocessor")
        or _section(config, "data_preprocessor")
        or _section(config, "img_norm_cfg")
    )
    statistics = [preprocessor.get(name) for name in ("mean", "std")]
    if not all(isinstance(values, list | tuple) for values in statistics):
        return Description()
    # mmselfsup gave these two alone to torchvision, which takes RGB from 0 to 1.
    is_old = preprocessor is config.get("img_norm_cfg") and preprocessor.keys() == {"mean", "std"}
    if is_old and 0 < max(preprocessor["mean"]) < 1:
        return Description(mean=tuple(preprocessor["mean"]), std=tuple(preprocessor["std"]))
    mean, std = (_as_shares(values) for values in statistics)
    swaps_channels = any(preprocessor.get(name) for name in ("to_rgb", "bgr_to_rgb", "rgb_to_bgr"))
    # mmcv decodes files to BGR. Data sets without files, such as CIFAR, hold RGB.
    decodes_bgr = "LoadImageFromFile" in str(config.get("train_dataloader") or config.get("data"))
    return Description(mean=mean, std=std, takes_bgr=decodes_bgr and not swaps_channels)


def _as_shares(levels: Any) -> tuple[float, ...]:
    """From one or three levels out of 255 to a share for each channel."""
    shares = tuple(round(level / 255, 6) for level in levels)
    return shares * 3 if len(shares) == 1 else shares


def _section(config: Any, name: str) -> dict[str, Any]:
    section = config.get(name) if isinstance(config, dict) else None
    return section if isinstance(section, dict) else {}


def _image_size(size: Any, source: Path) -> tuple[int, int]:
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
