"""The standard student."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from mmengine.utils import to_2tuple
from mmpretrain.models import MAEViT
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from cmtmae_mm.errors import UserError
from cmtmae_mm.models.architecture import ARCHITECTURES, choose_architecture, grid_of
from cmtmae_mm.models.blocks import adopt_blocks, as_stream, init_like_mae, run_blocks
from cmtmae_mm.models.masker import Mask
from cmtmae_mm.models.sources import TeacherOutput, class_attention, last_block_output
from cmtmae_mm.models.student import Student
from cmtmae_mm.models.tokens import patchify, take, without_registers
from cmtmae_mm.models.variant import apply_variant
from cmtmae_mm.runtime.compiling import compilable
from cmtmae_mm.runtime.kernels import linear
from cmtmae_mm.weights.checkpoints import Record
from cmtmae_mm.weights.encoder_file import without_task_parts
from cmtmae_mm.weights.positions import Grid, resize_positions
from cmtmae_mm.weights.spec import EncoderSpec, EncoderWeights
from cmtmae_mm.weights.starts import widened
from cmtmae_mm.weights.strict import load_strictly


@MODELS.register_module()
class CMTMAEViT(Student, MAEViT):
    """A ViT under mmpretrain's parameter names, whose plain `forward` masks nothing.

    The encoder that a `Pretrained` `init_cfg` names supplies the sizes that the config leaves open.

    Args:
        arch: `mini`, one of mmpretrain's names (`deit-small`, `b`, `l`), or a dict of the sizes
            and any of `Variant`'s keys. By default the encoder's, or `b`.
        patch_size: By default the encoder's, or 16.
        in_channels: By default the encoder's, or 3.
        frozen: Train nothing, as in a linear probe.
        frozen_blocks: Train neither the embeddings nor this many of the first blocks.
        frozen_stages: mmpretrain's name for that. At the full depth it also freezes the norms.
        learn_positions: Train the position table, as in fine-tuning.
        with_cp: Recompute activations in the backward pass to save memory.
    """

    arch_zoo: ClassVar[dict] = ARCHITECTURES
    _UNRECORDED = (
        *(*Student._UNRECORDED, "arch", "out_indices", "out_type", "final_norm", "with_cp"),
        *("drop_path_rate", "frozen", "frozen_blocks", "frozen_stages", "learn_positions"),
    )

    def __init__(
        self,
        arch: str | dict | None = None,
        img_size: int | Sequence[int] = 224,
        patch_size: int | None = None,
        out_indices: int | Sequence[int] = -1,
        out_type: str = "raw",
        final_norm: bool = True,
        drop_path_rate: float = 0.0,
        frozen: bool = False,
        learn_positions: bool = False,
        with_cp: bool = False,
        init_cfg: dict | None = None,
        frozen_blocks: int = 0,
        in_channels: int | None = None,
        frozen_stages: int = -1,
    ) -> None:
        chosen = choose_architecture(arch, patch_size, in_channels, init_cfg)
        sizes, variant, patch_size, in_channels = chosen
        grid_of(img_size := tuple(to_2tuple(img_size)), patch_size)
        super().__init__(
            arch=sizes,
            img_size=img_size,
            patch_size=patch_size,
            out_indices=out_indices if isinstance(out_indices, int) else list(out_indices),
            out_type=out_type,
            final_norm=final_norm,
            drop_path_rate=drop_path_rate,
            patch_cfg={"in_channels": in_channels},
            init_cfg=init_cfg,
        )
        adopt_blocks(self.layers)
        self.patch_size, self.in_channels, self.with_cp = patch_size, in_channels, with_cp
        self._late_options: dict[str, Any] = {}
        for module in self.modules():  # the parent's NumPy rates would break compiled graphs
            if hasattr(module, "drop_prob"):
                module.drop_prob = float(module.drop_prob)
        init_like_mae(self)
        nn.init.normal_(self.cls_token, std=0.02)
        self.pos_embed.requires_grad = learn_positions
        apply_variant(self, variant)
        if frozen or frozen_stages == self.num_layers:
            self.requires_grad_(False)
        if not -1 <= frozen_stages <= self.num_layers:
            raise UserError(
                f"frozen_stages is {frozen_stages}; there are {self.num_layers} blocks."
            )
        if not 0 <= frozen_blocks <= self.num_layers:
            raise UserError(
                f"frozen_blocks is {frozen_blocks}; there are {self.num_layers} blocks."
            )
        frozen_blocks = max(frozen_blocks, frozen_stages)
        for name, parameter in self.named_parameters():
            if frozen_blocks and self.get_layer_depth(name)[0] <= frozen_blocks:
                parameter.requires_grad = False

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """The outputs of the `out_indices` blocks, for any size that the patch size divides."""
        grid = grid_of(images.shape[-2:], self.patch_size)
        patches = self.patch_embed.projection(images).flatten(2).transpose(1, 2)
        x = self._with_prefix(patches + self._patch_positions(grid))
        outputs = []
        for index, block in enumerate(self.layers):
            x = self._run_block(block, x, grid)
            if index == self.num_layers - 1 and self.final_norm:
                x = self.ln1(x)
            if index in self.out_indices:
                outputs.append(self._format_output(x, grid))
        return tuple(outputs)

    def encode_visible(self, images: Tensor, visible: Tensor) -> Tensor:
        x = run_blocks(self.layers, self._embed(images, visible), self.with_cp)
        return without_registers(self.ln1(x), self.variant)

    def encode_with_placeholders(self, images: Tensor, mask: Mask, token: Tensor) -> Tensor:
        placeholders = token + take(self._patch_positions(self.grid), mask.hidden)
        x = torch.cat([self._embed(images, mask.visible), self.pre_norm(placeholders)], dim=1)
        return without_registers(self.ln1(run_blocks(self.layers, x, self.with_cp)), self.variant)

    def forward_with_attention(self, images: Tensor, head: Callable = lambda x: x) -> TeacherOutput:
        *blocks, last = self.layers
        x = run_blocks(blocks, self._embed(images), self.with_cp)

        def finish(rows: Tensor, mixed: Tensor) -> Tensor:
            return head(last.finish(rows, mixed))

        return last_block_output(x, last.begin(x), finish, self.variant)

    def average_of_blocks(
        self, images: Tensor, indices: Collection[int], head: Callable
    ) -> TeacherOutput:
        """As `forward_with_attention`, from the mean of these blocks' layer-normed outputs."""
        x, outputs = self._embed(images), []
        for index, block in enumerate(self.layers):
            if index == self.num_layers - 1:
                attention = class_attention(block.begin(x), self.variant)
            x = block(x)
            if index in indices:
                outputs.append(F.layer_norm(x, x.shape[-1:], eps=1e-6))
        mean = without_registers(torch.stack(outputs).mean(0), self.variant)
        return TeacherOutput.of(attention, head(mean))

    def _patch_positions(self, grid: Grid) -> Tensor:
        table = self.pos_embed[:, int(self.variant.class_token) :]
        own = self.variant.position_grid or self.grid
        return resize_positions(table, own, grid, self.variant.antialias)

    @compilable
    def _embed(self, images: Tensor, visible: Tensor | None = None) -> Tensor:
        """The first block's input, for the `visible` patches or for all."""
        patches, positions = patchify(images, self.patch_size), self._patch_positions(self.grid)
        if visible is not None:
            patches, positions = take(patches, visible), take(positions, visible)
        conv = self.patch_embed.projection
        weight = conv.weight.permute(0, 2, 3, 1).flatten(1)
        return as_stream(self._with_prefix(linear(patches, weight, conv.bias) + positions))

    def _with_prefix(self, x: Tensor) -> Tensor:
        prefix = [self.cls_token + self.pos_embed[:, :1]] if self.variant.class_token else []
        prefix += [self.reg_token] if self.variant.registers else []
        prefix = [tokens.expand(x.shape[0], -1, -1) for tokens in prefix]
        return self.pre_norm(torch.cat([*prefix, x], dim=1))

    def _run_block(self, block: nn.Module, x: Tensor, grid: Grid) -> Tensor:
        return run_blocks([block], x, self.with_cp)

    def train(self, mode: bool = True) -> "CMTMAEViT":
        if mode and self._late_options:
            raise UserError(
                "The checkpoint has parts that the config lacks, and that the optimiser would "
                f"miss. Add {self._late_options} to the backbone's arch."
            )
        super().train(mode)  # the parent returns None
        return self

    def load_pretrained(self, weights: EncoderWeights, source: str | Path) -> str:
        """With the positions resized to this grid, and an RGB start widened to more channels."""
        if not weights.state.keys() <= self.state_dict().keys():
            weights = without_task_parts(weights, source)
        if self.in_channels > weights.spec.channels == 3:
            weights = widened(weights, self.in_channels)
        spec, state = weights.spec, dict(weights.state)
        self.accept(spec, source)
        if "pos_embed" in state:
            state["pos_embed"] = self.fitted_positions(state["pos_embed"], spec)
        if self.final_norm and "ln2.weight" in state and "ln1.weight" not in state:
            raise UserError(
                f"The only final norm of {source} follows the mean of the patches, as timm's "
                "fc_norm does. Give the backbone final_norm=False."
            )
        return load_strictly(self, state, source, self._not_pretrained())

    def fitted_positions(self, table: Tensor, spec: EncoderSpec) -> Tensor:
        """Resizes the position table of the encoder `spec` to the grid of this one's."""
        saved_grid = spec.table_grid(self.grid, self.variant.position_grid)
        new_grid = self.variant.position_grid or self.grid
        return resize_positions(table.float(), saved_grid, new_grid, spec.variant.antialias)

    def accept(self, spec: EncoderSpec, source: str | Path) -> None:
        heads = self.arch_settings["num_heads"]
        if spec.heads not in (None, heads):
            raise UserError(
                f"{source} has {spec.heads} attention heads and the config has {heads}. "
                "Use the config of the same architecture."
            )
        if spec.variant.differences(self.variant) or spec.patch_size != self.patch_size:
            arch = replace(spec, heads=heads).backbone_options().get("arch")
            raise UserError(
                f"{source} has another architecture than the config. Give the backbone "
                f"patch_size={spec.patch_size} and arch={arch}."
            )
        super().accept(spec, source)

    def _not_pretrained(self) -> tuple[str, ...]:
        """The fresh norm after pooling, and the final norm where it takes that one's place."""
        return ("ln2.",) if self.final_norm else ("ln1.", "ln2.")

    def _load_from_state_dict(self, state: dict, prefix: str, metadata: dict, *args: Any) -> None:
        """OpenMMLab's inferencers drop `init_cfg`, so the checkpoint must supply the variant."""
        if "cmtmae" in metadata:
            spec = Record.of(metadata["cmtmae"], "The checkpoint").encoder
            saved = spec.variant
            if saved.differences(self.variant):
                self._late_options = saved.options()
                apply_variant(self, saved)
            if saved.position_grid == self.variant.position_grid:
                self.variant = saved
            # mmpretrain would take the table for a square. `load_encoder_into` passes our own.
            table = state.get(f"{prefix}pos_embed")
            if table is not None and table.data_ptr() != self.pos_embed.data_ptr():
                state[f"{prefix}pos_embed"] = self.fitted_positions(table, spec)
        super()._load_from_state_dict(state, prefix, metadata, *args)

    def spec(self, mean: Sequence[float] = (), std: Sequence[float] = ()) -> EncoderSpec:
        arch: dict[str, Any] = self.arch_settings
        family = self.variant.family or (self.loaded_spec or self).variant.family
        return replace(
            super().spec(mean, std),
            heads=arch["num_heads"],
            mlp_width=arch["feedforward_channels"],
            variant=replace(self.variant, family=family),
        )


def block_indices(owner: str, given: Sequence[int] | None, network: object) -> tuple[int, ...]:
    """Checks a source's `from_blocks`, in which -1 is the last block."""
    if given is None:
        return ()
    if not isinstance(network, CMTMAEViT):
        raise UserError(f"from_blocks needs a plain ViT, which {owner} is not. Leave it out.")
    depth = network.num_layers
    if (
        not isinstance(given, list | tuple)
        or not given
        or not set(given) <= {*range(-depth, depth)}
    ):
        raise UserError(f"from_blocks of {owner} is {given}; give a list from 0 to {depth - 1}.")
    return tuple(sorted({index % depth for index in given}))
