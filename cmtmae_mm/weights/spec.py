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
USUAL_HEAD_WIDTH, VIT_L_WIDTH = 64, 1024
HEADS_OF_LARGER_VITS = {1152: 16, 1280: 16, 1408: 16, 1664: 16, 1792: 16}
TIMM_BACKBONE = "TimmBackbone"
ONLY_FINETUNE = (
    "Masked pre-training and the commands that take an encoder stay with ViTs.\n"
    "It can be the student of `cmtmae finetune`."
)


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
        return cls(
            **lists_as_tuples({name: options[name] for name in VARIANT_KEYS if name in options})
        )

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


_DEFAULTS = {each.name: each.default for each in fields(Variant)}
_INTERCHANGEABLE = ("position_grid", "antialias", "family")
VARIANT_KEYS = tuple(_DEFAULTS)


@dataclass(frozen=True)
class EncoderSpec:
    """`heads` is None where the file does not say. `mean` and `std` are of values in [0, 1].

    `student` is None for the standard ViT. For a user's student it has the registered `type` and
    its `options`; `mlp_width` is then 0 unless it extends that ViT.
    """

    width: int
    depth: int
    heads: int | None
    mlp_width: int
    patch_size: int
    grid: Grid
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    variant: Variant = Variant()
    reading: ImageOptions = field(default_factory=ImageOptions)
    channels: int = 3
    student: dict[str, Any] | None = None
    # The packed `TrainedPhotos` whose labels its weights have learnt from.
    trained_on: str = field(default="", repr=False, compare=False)
    origin: tuple[Training, ...] = field(default=(), repr=False, compare=False)

    @classmethod
    def of(cls, stored: dict[str, Any]) -> "EncoderSpec":
        """From the form that files hold."""
        parts: dict[str, Any] = {
            "variant": Variant.of(stored.get("variant", {})),
            "reading": ImageOptions.of(stored.get("reading", {})),
        }
        return cls(**lists_as_tuples(stored) | parts)

    def as_stored(self) -> dict[str, Any]:
        """The form that `of` takes."""
        return {key: value for key, value in asdict(self).items() if value not in ("", ())}

    @property
    def image_size(self) -> tuple[int, int]:
        return self.grid[0] * self.patch_size, self.grid[1] * self.patch_size

    @property
    def stock_statistics(self) -> dict[str, list[float]]:
        """`mean` and `std` from 0 to 255, as OpenMMLab's preprocessors take them."""
        return {k: [round(255 * v, 4) for v in getattr(self, k)] for k in ("mean", "std")}

    @property
    def is_timm(self) -> bool:
        """A ConvNet or a Swin, which only `finetune` trains."""
        return bool(self.student and self.student["type"] == TIMM_BACKBONE)

    @property
    def crop_share(self) -> float | None:
        """None where the whole image is stretched to the input size."""
        return None if self.reading.fit == "whole" else CROP_SHARE

    @property
    def position_grid(self) -> Grid:
        return self.variant.position_grid or self.grid

    def on_grid(self, grid: Grid) -> "EncoderSpec":
        """For another input size, with the same position table."""
        table = self.table_grid(grid)
        variant = replace(self.variant, position_grid=None if table == grid else table)
        return replace(self, grid=grid, variant=variant)

    def as_standard(self, channels: int | None = 3) -> "EncoderSpec":
        """For what is written for the standard ViT, on RGB unless `channels` is None.

        A subclass of it passes, and `Student.accept` warns when its weights are loaded.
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
            f"{config_cure('num_heads', 'N')}."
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

    def table_grid(self, grid: Grid, declared: Grid | None = None) -> Grid:
        """Returns the grid of the file's position table, for a backbone whose input has `grid`.

        Args:
            declared: The `position_grid` of that backbone's config.
        """
        return self.position_grid

    def backbone_options(self) -> dict[str, Any]:
        """The arguments that rebuild the encoder, without its `type`."""
        return {
            **({"arch": self.arch()} if self.mlp_width else {}),
            "img_size": self.image_size,
            "patch_size": self.patch_size,
            **({"in_channels": self.channels} if self.channels != 3 else {}),
            **(self.student["options"] if self.student else {}),
        }


class GuessedGridSpec(EncoderSpec):
    """The spec of a file that shows only how many positions it has. They are taken for a square."""

    def table_grid(self, grid: Grid, declared: Grid | None = None) -> Grid:
        square = self.position_grid
        if declared and math.prod(declared) == math.prod(square):
            return declared
        if declared or grid == square or math.prod(grid) != math.prod(square):
            return square
        cure = config_cure("img_size", "[HEIGHT, WIDTH]")
        raise UserError(
            f"The encoder's file does not say whether it was trained on a grid of {square[0]} x "
            f"{square[1]} or {grid[0]} x {grid[1]} patches.\nSay which: add "
            f"position_grid=(ROWS, COLUMNS) to the backbone's arch dict, or {cure}."
        )


def config_cure(key: str, value: str) -> str:
    """Words the way to describe a bare file that every command reads: a config in timm's form."""
    content = f'{{"model_args": {{"{key}": {value}}}}}'
    return f"put the file in a folder of its own, with a config.json of {content}"


class EncoderWeights(NamedTuple):
    spec: EncoderSpec
    state: State  # under mmpretrain's names
