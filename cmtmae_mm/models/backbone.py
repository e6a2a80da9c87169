"""The student."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from mmengine.logging import print_log
from mmengine.utils import to_2tuple
from mmpretrain.models import MAEViT
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from cmtmae_mm.errors import UserError, check_choice, check_keys
from cmtmae_mm.models.blocks import begin_block, finish_block, init_like_mae, run_blocks
from cmtmae_mm.models.teacher_output import TeacherOutput, last_block_output
from cmtmae_mm.models.tokens import patchify, take
from cmtmae_mm.weights.encoder_file import EncoderSpec, EncoderWeights, read_encoder
from cmtmae_mm.weights.positions import Grid, resize_positions, sincos_positions
from cmtmae_mm.weights.strict import load_strictly

MINI = {"embed_dims": 192, "num_layers": 4, "num_heads": 3, "feedforward_channels": 768}


def grid_of(size: Sequence[int], patch_size: int) -> Grid:
    height, width = size
    if height % patch_size or width % patch_size or min(size) < patch_size:
        raise UserError(
            f"The image size {height}x{width} is not a multiple of the patch size {patch_size}."
        )
    return height // patch_size, width // patch_size


@MODELS.register_module()
class CMTMAEViT(MAEViT):
    """A ViT under mmpretrain's parameter names, whose plain `forward` masks nothing.

    It is initialised when built. `init_weights` only loads the file that a `Pretrained`
    `init_cfg` names, strictly.

    Args:
        arch: `mini`, one of mmpretrain's names (`deit-small`, `b`, `l`), or a dict like `MINI`.
        frozen: Train nothing, as in a linear probe.
        learn_positions: Train the position table, as in fine-tuning.
        with_cp: Recompute activations in the backward pass to save memory.
    """

    is_init: bool
    arch_zoo: ClassVar[dict] = {**MAEViT.arch_zoo, "mini": MINI}

    def __init__(
        self,
        arch: str | dict = "b",
        img_size: int | Sequence[int] = 224,
        patch_size: int = 16,
        out_indices: int | Sequence[int] = -1,
        out_type: str = "raw",
        final_norm: bool = True,
        drop_path_rate: float = 0.0,
        frozen: bool = False,
        learn_positions: bool = False,
        with_cp: bool = False,
        init_cfg: dict | None = None,
    ) -> None:
        if isinstance(arch, str):
            check_choice("backbone.arch", arch, self.arch_zoo)
        img_size = tuple(to_2tuple(img_size))
        grid = grid_of(img_size, patch_size)
        super().__init__(
            arch=arch,
            img_size=img_size,
            patch_size=patch_size,
            out_indices=out_indices if isinstance(out_indices, int) else list(out_indices),
            out_type=out_type,
            final_norm=final_norm,
            drop_path_rate=drop_path_rate,
            init_cfg=init_cfg,
        )
        self.grid, self.patch_size, self.with_cp = grid, patch_size, with_cp
        self.loaded_spec: EncoderSpec | None = None
        for module in self.modules():  # the parent's NumPy rates would break compiled graphs
            if hasattr(module, "drop_prob"):
                module.drop_prob = float(module.drop_prob)
        init_like_mae(self)
        nn.init.normal_(self.cls_token, std=0.02)
        self.pos_embed.data.copy_(sincos_positions(grid, self.embed_dims))
        self.pos_embed.requires_grad = learn_positions
        if frozen:
            self.requires_grad_(False)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """The outputs of the `out_indices` blocks, for any size that the patch size divides."""
        grid = grid_of(images.shape[-2:], self.patch_size)
        positions = resize_positions(self.pos_embed, self.grid, grid)
        patches = self.patch_embed.projection(images).flatten(2).transpose(1, 2)
        x = self._prepend_class_token(patches + positions[:, 1:])
        outputs = []
        for index, block in enumerate(self.layers):
            x = self._run_block(block, x, grid)
            if index == self.num_layers - 1 and self.final_norm:
                x = self.ln1(x)
            if index in self.out_indices:
                outputs.append(self._format_output(x, grid))
        return tuple(outputs)

    def encode_visible(self, images: Tensor, visible: Tensor) -> Tensor:
        """The class token and the `visible` patches, (B, 1 + V, D). No other pixel is read."""
        patches = take(patchify(images, self.patch_size), visible)
        x = self._embed(patches, take(self.pos_embed[:, 1:], visible))
        return self.ln1(run_blocks(self.layers, x, self.with_cp))

    def guide(self, images: Tensor) -> TeacherOutput:
        """The class-token attention, and the last block's output before the final norm."""
        *blocks, last = self.layers
        x = self._embed(patchify(images, self.patch_size), self.pos_embed[:, 1:])
        x = run_blocks(blocks, x, self.with_cp)
        return last_block_output(
            x, begin_block(last, x), lambda rows, mixed: finish_block(last, rows, mixed)
        )

    def _embed(self, patches: Tensor, positions: Tensor) -> Tensor:
        conv = self.patch_embed.projection
        weight = conv.weight.permute(0, 2, 3, 1).flatten(1)
        return self._prepend_class_token(F.linear(patches, weight, conv.bias) + positions)

    def _prepend_class_token(self, x: Tensor) -> Tensor:
        token = self.cls_token + self.pos_embed[:, :1]
        return torch.cat([token.expand(x.shape[0], -1, -1), x], dim=1)

    def _run_block(self, block: nn.Module, x: Tensor, grid: Grid) -> Tensor:
        return run_blocks([block], x, self.with_cp)

    def train(self, mode: bool = True) -> "CMTMAEViT":
        super().train(mode)  # the parent returns None
        return self

    def init_weights(self) -> None:
        if self.init_cfg and not self.is_init:
            if not isinstance(self.init_cfg, dict) or not self.init_cfg.get("checkpoint"):
                raise UserError(
                    "The backbone's init_cfg must be dict(type='Pretrained', checkpoint=FILE), "
                    "or None to start from random weights."
                )
            check_keys("init_cfg", self.init_cfg, ("type", "checkpoint", "prefix"))
            source = self.init_cfg["checkpoint"]
            print_log(self.load_pretrained(read_encoder(source), source), "current")
        self.is_init = True

    def load_pretrained(self, weights: EncoderWeights, source: str | Path) -> str:
        """Takes every encoder tensor, with positions resized to this grid. Returns a log line."""
        spec, state = weights.spec, dict(weights.state)
        heads = self.arch_settings["num_heads"]
        if spec.heads not in (None, heads):
            raise UserError(
                f"{source} has {spec.heads} attention heads and the config has {heads}. "
                "Use the config of the same architecture."
            )
        if "pos_embed" in state:
            state["pos_embed"] = resize_positions(state["pos_embed"].float(), spec.grid, self.grid)
        self.loaded_spec = spec
        return load_strictly(self, state, source, self._not_pretrained())

    def _not_pretrained(self) -> tuple[str, ...]:
        """The fresh norm after pooling, and the final norm where it takes that one's place."""
        return ("ln2.",) if self.final_norm else ("ln1.", "ln2.")

    def spec(self, mean: Sequence[float], std: Sequence[float]) -> EncoderSpec:
        arch: dict[str, Any] = self.arch_settings
        return EncoderSpec(
            width=self.embed_dims,
            depth=self.num_layers,
            heads=arch["num_heads"],
            mlp_width=arch["feedforward_channels"],
            patch_size=self.patch_size,
            grid=self.grid,
            mean=tuple(mean),
            std=tuple(std),
        )
