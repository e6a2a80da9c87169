"""What describes an encoder, whatever file it came from."""

from dataclasses import asdict, dataclass, fields, replace
from typing import Any, NamedTuple

from cmtmae_mm.weights.keys import State
from cmtmae_mm.weights.positions import Grid

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
CROP_SHARE = 0.875  # of the centre crop for evaluation: ImageNet's 224 of 256
USUAL_HEAD_WIDTH = 64


@dataclass(frozen=True)
class Variant:
    """How a ViT differs from MAE's. A backbone's `arch` takes these as further keys."""

    class_token: bool = True
    registers: int = 0
    layer_scale: bool = False
    pre_norm: bool = False  # a norm before the blocks, in place of the patch embedding's bias
    activation: str = "gelu"
    eps: float = 1e-6
    position_grid: Grid | None = None  # of the position table, where that is not the input's
    antialias: bool = False  # when the table is resized
    family: str | None = None  # the public model type that the weights descend from

    @classmethod
    def of(cls, options: dict[str, Any]) -> "Variant":
        return cls(**_tuples({name: options[name] for name in VARIANT_KEYS if name in options}))

    @property
    def prefix_tokens(self) -> int:
        """How many tokens come before the patches."""
        return self.class_token + self.registers

    def options(self) -> dict[str, Any]:
        """The keys that differ from the defaults."""
        return {name: value for name, value in asdict(self).items() if value != _DEFAULTS[name]}

    def differences(self, other: "Variant") -> dict[str, Any]:
        """This one's values for the keys that keep it from taking `other`'s place."""
        names = (name for name in VARIANT_KEYS if name not in _INTERCHANGEABLE)
        return {n: getattr(self, n) for n in names if getattr(self, n) != getattr(other, n)}


_DEFAULTS = {field.name: field.default for field in fields(Variant)}
_INTERCHANGEABLE = ("position_grid", "antialias", "family")
VARIANT_KEYS = tuple(_DEFAULTS)


@dataclass(frozen=True)
class EncoderSpec:
    """`heads` is None where the file does not say. `mean` and `std` are of RGB in [0, 1]."""

    width: int
    depth: int
    heads: int | None
    mlp_width: int
    patch_size: int
    grid: Grid
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    variant: Variant = Variant()

    @classmethod
    def of(cls, stored: dict[str, Any]) -> "EncoderSpec":
        """From `asdict`'s form, as files hold it. Format version 1 has no variant."""
        return cls(**{**_tuples(stored), "variant": Variant.of(stored.get("variant", {}))})

    @property
    def image_size(self) -> tuple[int, int]:
        return self.grid[0] * self.patch_size, self.grid[1] * self.patch_size

    @property
    def position_grid(self) -> Grid:
        return self.variant.position_grid or self.grid

    def on_grid(self, grid: Grid) -> "EncoderSpec":
        """For another input size, with the same position table."""
        table = None if self.position_grid == grid else self.position_grid
        return replace(self, grid=grid, variant=replace(self.variant, position_grid=table))

    def backbone_options(self) -> dict[str, Any]:
        arch = {
            "embed_dims": self.width,
            "num_layers": self.depth,
            "num_heads": self.heads or self.width // USUAL_HEAD_WIDTH,
            "feedforward_channels": self.mlp_width,
            **self.variant.options(),
        }
        return {"arch": arch, "img_size": self.image_size, "patch_size": self.patch_size}


class EncoderWeights(NamedTuple):
    spec: EncoderSpec
    state: State  # under mmpretrain's names


def _tuples(values: dict[str, Any]) -> dict[str, Any]:
    return {k: tuple(v) if isinstance(v, list) else v for k, v in values.items()}
