"""What describes an encoder, whatever file it came from."""

import math
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, NamedTuple

from cmtmae_mm.errors import UserError
from cmtmae_mm.image_options import ImageOptions, lists_as_tuples
from cmtmae_mm.weights.keys import State
from cmtmae_mm.weights.origin import Training
from cmtmae_mm.weights.positions import Grid

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
CROP_SHARE = 0.875  # of the centre crop for evaluation: ImageNet's 224 of 256

# Published ViTs up to ViT-L have heads of one width. Larger ones are listed by their own width.
USUAL_HEAD_WIDTH = 64
VIT_L_WIDTH = 1024
HEADS_OF_LARGER_VITS = {1152: 16, 1280: 16, 1408: 16, 1664: 16, 1792: 16}

TIMM_BACKBONE = "TimmBackbone"
ONLY_FINETUNE = (
    "Masked pre-training and the commands that take an encoder stay with ViTs.\n"
    "It can be the student of `cmtmae finetune`."
)
# Two variants that differ only in these can take each other's weights.
_INTERCHANGEABLE_KEYS = ("position_grid", "antialias", "family")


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
        """Takes its own keys from `options`, and ignores the rest."""
        values = {key: options[key] for key in VARIANT_KEYS if key in options}
        return cls(**lists_as_tuples(values))

    @property
    def prefix_tokens(self) -> int:
        """How many tokens come before the patches."""
        return int(self.class_token) + self.registers

    def options(self) -> dict[str, Any]:
        """Returns the values that differ from the defaults."""
        return self._values_unlike(Variant())

    def differences(self, other: "Variant") -> dict[str, Any]:
        """Returns the values that keep this variant from taking `other`'s place."""
        values = self._values_unlike(other)
        return {key: value for key, value in values.items() if key not in _INTERCHANGEABLE_KEYS}

    def _values_unlike(self, other: "Variant") -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value != getattr(other, key)}


VARIANT_KEYS = tuple(variant_field.name for variant_field in fields(Variant))


@dataclass(frozen=True)
class EncoderSpec:
    """An encoder's architecture, the input that it takes, and how it was made."""

    width: int
    depth: int
    heads: int | None  # None where the file does not say
    mlp_width: int  # 0 for a `student` that does not extend the standard ViT
    patch_size: int
    grid: Grid
    mean: tuple[float, ...] = IMAGENET_MEAN  # like `std`, of values from 0 to 1
    std: tuple[float, ...] = IMAGENET_STD
    variant: Variant = Variant()
    reading: ImageOptions = field(default_factory=ImageOptions)
    channels: int = 3
    # The registered `type` and the `options` of any backbone but the standard ViT.
    student: dict[str, Any] | None = None
    # The packed `TrainedPhotos` whose labels its weights have learnt from.
    trained_on: str = field(default="", repr=False, compare=False)
    # The `shareable` name of the published model that its weights began as.
    start: str = field(default="", repr=False, compare=False)
    origin: tuple[Training, ...] = field(default=(), repr=False, compare=False)

    @classmethod
    def of(cls, stored: dict[str, Any]) -> "EncoderSpec":
        """Reads the form that files hold."""
        values = lists_as_tuples(stored)
        values["variant"] = Variant.of(stored.get("variant", {}))
        values["reading"] = ImageOptions.of(stored.get("reading", {}))
        return cls(**values)

    def as_stored(self) -> dict[str, Any]:
        """Returns the form that files hold, which leaves out an empty history."""
        stored = asdict(self) | {"reading": self.reading.as_stored()}
        return {key: value for key, value in stored.items() if value not in ("", ())}

    # The input.

    @property
    def image_size(self) -> tuple[int, int]:
        rows, columns = self.grid
        return rows * self.patch_size, columns * self.patch_size

    @property
    def crop_share(self) -> float | None:
        """The centre crop's share of the shorter side, or None if the whole image is stretched."""
        return None if self.reading.fit == "whole" else CROP_SHARE

    @property
    def stock_statistics(self) -> dict[str, list[float]]:
        """`mean` and `std` from 0 to 255, as OpenMMLab's preprocessors take them."""
        return {
            "mean": [round(255 * value, 4) for value in self.mean],
            "std": [round(255 * value, 4) for value in self.std],
        }

    # The position table.

    @property
    def position_grid(self) -> Grid:
        return self.variant.position_grid or self.grid

    def table_grid(self, grid: Grid, declared: Grid | None = None) -> Grid:
        """Returns the grid of the file's position table, for a backbone whose input has `grid`.

        Args:
            declared: The `position_grid` of that backbone's config.
        """
        return self.position_grid

    def on_grid(self, grid: Grid) -> "EncoderSpec":
        """Returns the spec for another input size, with the same position table."""
        table_grid = self.table_grid(grid)
        variant = replace(self.variant, position_grid=None if table_grid == grid else table_grid)
        return replace(self, grid=grid, variant=variant)

    # The architecture.

    @property
    def is_timm(self) -> bool:
        """Whether it is a ConvNet or a Swin from timm, which only `finetune` trains."""
        return self.student is not None and self.student["type"] == TIMM_BACKBONE

    def as_standard(self, channels: int | None = 3) -> "EncoderSpec":
        """Returns the spec as the standard ViT's, and refuses an encoder that is no such ViT.

        A subclass of that ViT passes, and `Student.accept` warns when its weights are loaded.

        Args:
            channels: How many the encoder must take. None allows any number.
        """
        if self.is_timm:
            raise UserError(f"This model's backbone is no ViT. {ONLY_FINETUNE}")
        if self.student and not self.mlp_width:
            raise UserError(
                f"This needs the standard ViT, and the encoder is a {self.student['type']}.\n"
                "Use it through `embed`, `probe`, `davis` or a config."
            )
        if channels not in (None, self.channels):
            raise UserError(f"This needs an RGB encoder, and this has {self.channels} channels.")
        return replace(self, student=None)

    def usual_heads(self) -> int:
        """Returns how many heads the published ViTs of these sizes have."""
        if (self.width, self.mlp_width) == (768, 2304):  # mmpretrain's `small`
            return 8
        if self.width in HEADS_OF_LARGER_VITS:
            return HEADS_OF_LARGER_VITS[self.width]
        if self.width <= VIT_L_WIDTH and self.width % USUAL_HEAD_WIDTH == 0:
            return self.width // USUAL_HEAD_WIDTH
        raise UserError(
            f"The encoder's file does not say how many attention heads its width of {self.width} "
            "has.\nGive the backbone arch=dict(num_heads=N), or "
            f"{how_to_describe('num_heads', 'N')}."
        )

    def arch(self) -> dict[str, Any]:
        """Returns the standard ViT's `arch` argument."""
        return {
            "embed_dims": self.width,
            "num_layers": self.depth,
            "num_heads": self.heads or self.usual_heads(),
            "feedforward_channels": self.mlp_width,
            **self.variant.options(),
        }

    def backbone_options(self) -> dict[str, Any]:
        """Returns the arguments that rebuild the encoder, without its `type`."""
        options: dict[str, Any] = {}
        if self.mlp_width:
            options["arch"] = self.arch()
        options["img_size"] = self.image_size
        options["patch_size"] = self.patch_size
        if self.channels != 3:
            options["in_channels"] = self.channels
        if self.student:
            options.update(self.student["options"])
        return options


class GuessedGridSpec(EncoderSpec):
    """The spec of a file that shows only how many positions it has. They are taken for a square."""

    def table_grid(self, grid: Grid, declared: Grid | None = None) -> Grid:
        square = self.position_grid
        patches = math.prod(square)
        if declared:
            return declared if math.prod(declared) == patches else square
        if grid != square and math.prod(grid) == patches:
            raise UserError(
                f"The encoder's file does not say whether it was trained on a grid of {square[0]} "
                f"x {square[1]} or {grid[0]} x {grid[1]} patches.\n"
                "Say which: add position_grid=(ROWS, COLUMNS) to the backbone's arch dict, or "
                f"{how_to_describe('img_size', '[HEIGHT, WIDTH]')}."
            )
        return square


class EncoderWeights(NamedTuple):
    spec: EncoderSpec
    state: State  # under mmpretrain's names


def how_to_describe(key: str, value: str) -> str:
    """Returns the advice to give a bare file a config in timm's form, which every command reads."""
    content = f'{{"model_args": {{"{key}": {value}}}}}'
    return f"put the file in a folder of its own, with a config.json of {content}"
