"""The backbone's architecture, from its config and the encoder that it starts from."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from mmpretrain.models import MAEViT

from cmtmae_mm.errors import UserError, check_choice, check_keys
from cmtmae_mm.weights.encoder_file import read_encoder
from cmtmae_mm.weights.positions import Grid
from cmtmae_mm.weights.spec import VARIANT_KEYS, Variant

MINI = {"embed_dims": 192, "num_layers": 4, "num_heads": 3, "feedforward_channels": 768}
MOST_PATCHES = 128**2
ARCHITECTURES = {**MAEViT.arch_zoo, "mini": MINI}


class Architecture(NamedTuple):
    sizes: dict[str, int]  # as `MINI`
    variant: Variant
    patch_size: int
    channels: int


def choose_architecture(
    arch: str | dict | None, patch_size: int | None, channels: int | None, init_cfg: Any
) -> Architecture:
    """What the config gives wins, and loading then refuses an encoder that differs."""
    if isinstance(arch, str):
        check_choice("backbone.arch", arch, ARCHITECTURES)
    given = ARCHITECTURES[arch] if isinstance(arch, str) else dict(arch or {})
    check_keys("backbone.arch", given, (*MINI, *VARIANT_KEYS))
    start: dict[str, Any] = {"arch": {} if given else ARCHITECTURES["b"], "patch_size": 16}
    if init_cfg and not (patch_size and given.keys() >= {*MINI, "family"}):
        start = _options_of_encoder(init_cfg, given.get("num_heads")) or start
    options = start.get("arch", {}) | given
    if missing := MINI.keys() - options.keys():
        raise UserError(f"backbone.arch lacks {', '.join(sorted(missing))}.")
    sizes = {name: options[name] for name in MINI}
    channels = start.get("in_channels", 3) if channels is None else channels
    if not isinstance(channels, int) or channels < 1:
        raise UserError(f"backbone.in_channels is {channels}; it must be a whole number from 1.")
    return Architecture(sizes, Variant.of(options), patch_size or start["patch_size"], channels)


def _options_of_encoder(init_cfg: Any, given_heads: int | None) -> dict[str, Any] | None:
    try:
        spec = read_encoder(*pretrained_in(init_cfg)).spec
    except UserError:  # a resumed run needs no encoder; `init_weights` raises it again
        return None
    return replace(spec, heads=given_heads or spec.heads).backbone_options()


def pretrained_in(init_cfg: Any) -> tuple[str, str | None]:
    """The checkpoint and the prefix."""
    if isinstance(init_cfg, list) and len(init_cfg) == 1:
        init_cfg = init_cfg[0]
    kind = init_cfg.get("type", "Pretrained") if isinstance(init_cfg, dict) else None
    if "Pretrained" not in str(kind) or not init_cfg.get("checkpoint"):
        raise UserError(
            "The backbone's init_cfg must be dict(type='Pretrained', checkpoint=ENCODER), "
            "or None to start from random weights."
        )
    check_keys("init_cfg", init_cfg, ("type", "checkpoint", "prefix", "map_location"))
    return init_cfg["checkpoint"], init_cfg.get("prefix")


def chosen_grid(size: Sequence[int], patch_size: int) -> Grid:
    """Of an `--image-size`."""
    if (patches := size[0] * size[1] // patch_size**2) > MOST_PATCHES:
        raise UserError(
            f"The image size {size[0]}x{size[1]} has {patches:,} patches; "
            f"the limit is {MOST_PATCHES:,}. Choose a smaller one."
        )
    return grid_of(size, patch_size)


def grid_of(size: Sequence[int], patch_size: int) -> Grid:
    height, width = size
    if height % patch_size or width % patch_size or min(size) < patch_size:
        raise UserError(
            f"The image size {height}x{width} is not a multiple of the patch size {patch_size}."
        )
    return height // patch_size, width // patch_size
