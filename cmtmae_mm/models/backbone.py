"""The standard student, a ViT that runs on the visible patches or on a whole image."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from mmengine.utils import to_2tuple
from mmpretrain.models import MAEViT
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from cmtmae_mm.errors import UserError
from cmtmae_mm.models.architecture import ARCH_ZOO, apply_variant, choose_architecture, grid_of
from cmtmae_mm.models.blocks import adopt_blocks, as_stream, init_like_mae, run_blocks
from cmtmae_mm.models.masker import Mask
from cmtmae_mm.models.sources import TeacherOutput
from cmtmae_mm.models.student import Student
from cmtmae_mm.models.tokens import patchify, plain_layer_norm, take, without_registers
from cmtmae_mm.runtime.compiling import compilable
from cmtmae_mm.runtime.kernels import attend, linear
from cmtmae_mm.weights.checkpoints import Record
from cmtmae_mm.weights.encoder_file import without_task_parts
from cmtmae_mm.weights.positions import Grid, resize_positions
from cmtmae_mm.weights.spec import EncoderSpec, EncoderWeights, Variant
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

    arch_zoo: ClassVar[dict] = ARCH_ZOO
    _UNRECORDED = (
        *Student._UNRECORDED,
        "arch",
        "out_indices",
        "out_type",
        "final_norm",
        "drop_path_rate",
        "with_cp",
        "frozen",
        "frozen_blocks",
        "frozen_stages",
        "learn_positions",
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
        architecture = choose_architecture(arch, patch_size, in_channels, init_cfg)
        img_size = tuple(to_2tuple(img_size))
        grid_of(img_size, architecture.patch_size)  # refuses a size that the patches do not fill
        super().__init__(
            arch=architecture.sizes,
            img_size=img_size,
            patch_size=architecture.patch_size,
            out_indices=out_indices if isinstance(out_indices, int) else list(out_indices),
            out_type=out_type,
            final_norm=final_norm,
            drop_path_rate=drop_path_rate,
            patch_cfg={"in_channels": architecture.channels},
            init_cfg=init_cfg,
        )
        self.patch_size = architecture.patch_size
        self.in_channels = architecture.channels
        self.with_cp = with_cp
        self._arch_from_checkpoint: dict[str, Any] = {}  # what loading added to the config's

        adopt_blocks(self.layers)
        for module in self.modules():  # the parent's NumPy rates would break compiled graphs
            if hasattr(module, "drop_prob"):
                module.drop_prob = float(module.drop_prob)
        init_like_mae(self)
        nn.init.normal_(self.cls_token, std=0.02)
        self.pos_embed.requires_grad = learn_positions
        apply_variant(self, architecture.variant)
        self._freeze(frozen, frozen_blocks, frozen_stages)

    def _freeze(self, everything: bool, frozen_blocks: int, frozen_stages: int) -> None:
        depth = self.num_layers
        if not -1 <= frozen_stages <= depth:
            raise UserError(f"frozen_stages is {frozen_stages}; there are {depth} blocks.")
        if not 0 <= frozen_blocks <= depth:
            raise UserError(f"frozen_blocks is {frozen_blocks}; there are {depth} blocks.")
        frozen_depth = max(frozen_blocks, frozen_stages)
        if everything or frozen_stages == depth:
            self.requires_grad_(False)
        elif frozen_depth:
            for name, parameter in self.named_parameters():
                parameter_depth, _ = self.get_layer_depth(name)
                if parameter_depth <= frozen_depth:
                    parameter.requires_grad = False

    # Downstream: a whole image of any size

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Returns the `out_indices` blocks' outputs, for any size that the patch size divides."""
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

    def _run_block(self, block: nn.Module, x: Tensor, grid: Grid) -> Tensor:
        """`WindowedViT` overrides this, and needs the grid."""
        return run_blocks([block], x, self.with_cp)

    # Pre-training: the visible patches as the student, and the whole image as a source

    def encode_visible(self, images: Tensor, visible: Tensor) -> Tensor:
        return self._encode(self._embed(images, visible))

    def encode_with_placeholders(self, images: Tensor, mask: Mask, token: Tensor) -> Tensor:
        placeholders = token + take(self._patch_positions(self.grid), mask.hidden)
        visible = self._embed(images, mask.visible)
        return self._encode(torch.cat([visible, self.pre_norm(placeholders)], dim=1))

    def _encode(self, x: Tensor) -> Tensor:
        x = run_blocks(self.layers, x, self.with_cp)
        return without_registers(self.ln1(x), self.variant)

    def forward_with_attention(self, images: Tensor, head: Callable = lambda x: x) -> TeacherOutput:
        """Finishes the last block only when features are asked for, and only for those tokens."""
        *earlier_blocks, last_block = self.layers
        x = run_blocks(earlier_blocks, self._embed(images), self.with_cp)
        q, k, v = last_block.begin(x)
        batch, length, _ = x.shape

        def features(rows: Tensor) -> Tensor:
            # Without a class token, the mean of all patches stands in for one.
            if rows.numel() >= batch * length or not self.variant.class_token:
                tokens = head(last_block.finish(x, attend(q, k, v)))
                return take(without_registers(tokens, self.variant), rows)
            rows_in_x = torch.where(rows > 0, rows + self.variant.registers, rows)
            rows_in_x = rows_in_x.reshape(batch, -1)  # an image's masks share its keys
            queries = take(q.flatten(2), rows_in_x).unflatten(-1, q.shape[2:])
            tokens = head(last_block.finish(take(x, rows_in_x), attend(queries, k, v)))
            return tokens.view(*rows.shape, -1)

        return TeacherOutput(self._class_attention(q, k), features)

    def average_of_blocks(
        self, images: Tensor, indices: Collection[int], head: Callable
    ) -> TeacherOutput:
        """Is `forward_with_attention` for the mean of these blocks' layer-normed outputs."""
        x = self._embed(images)
        outputs = []
        for index, block in enumerate(self.layers):
            if index == self.num_layers - 1:
                q, k, _ = block.begin(x)
                attention = self._class_attention(q, k)
            x = block(x)
            if index in indices:
                outputs.append(plain_layer_norm(x))
        mean = without_registers(torch.stack(outputs).mean(0), self.variant)
        return TeacherOutput.of(attention, head(mean))

    def _class_attention(self, q: Tensor, k: Tensor) -> Tensor:
        """Returns the weights on the patches, (B, H, N), of the class token or their mean query."""
        prefix_tokens = self.variant.prefix_tokens
        query = q[:, :1] if self.variant.class_token else q[:, prefix_tokens:].mean(1, keepdim=True)
        logits = (query.detach().float() * k.detach()).sum(-1) * q.shape[-1] ** -0.5
        return logits.transpose(1, 2).softmax(-1)[..., prefix_tokens:]

    @compilable
    def _embed(self, images: Tensor, visible: Tensor | None = None) -> Tensor:
        """Returns the first block's input, for the `visible` patches or for all."""
        patches = patchify(images, self.patch_size)
        positions = self._patch_positions(self.grid)
        if visible is not None:
            patches = take(patches, visible)
            positions = take(positions, visible)
        # As a linear layer, the convolution can skip the hidden patches.
        conv = self.patch_embed.projection
        weight = conv.weight.permute(0, 2, 3, 1).flatten(1)
        return as_stream(self._with_prefix(linear(patches, weight, conv.bias) + positions))

    def _patch_positions(self, grid: Grid) -> Tensor:
        table = self.pos_embed[:, 1:] if self.variant.class_token else self.pos_embed
        return resize_positions(table, self._table_grid, grid, self.variant.antialias)

    @property
    def _table_grid(self) -> Grid:
        return self.variant.position_grid or self.grid

    def _with_prefix(self, patches: Tensor) -> Tensor:
        """Puts the class token and the registers first, and applies any norm before the blocks."""
        prefix = []
        if self.variant.class_token:
            prefix.append(self.cls_token + self.pos_embed[:, :1])
        if self.variant.registers:
            prefix.append(self.reg_token)
        prefix = [tokens.expand(patches.shape[0], -1, -1) for tokens in prefix]
        return self.pre_norm(torch.cat([*prefix, patches], dim=1))

    # Saving and loading

    def spec(self, mean: Sequence[float] = (), std: Sequence[float] = ()) -> EncoderSpec:
        sizes: dict[str, Any] = self.arch_settings
        family = self.variant.family
        if not family and self.loaded_spec:
            family = self.loaded_spec.variant.family
        return replace(
            super().spec(mean, std),
            heads=sizes["num_heads"],
            mlp_width=sizes["feedforward_channels"],
            variant=replace(self.variant, family=family),
        )

    def load_pretrained(self, weights: EncoderWeights, source: str | Path) -> str:
        """Also resizes the positions to this grid, and widens an RGB start to more channels."""
        has_other_tensors = weights.state.keys() - self.state_dict().keys()
        if has_other_tensors:
            weights = without_task_parts(weights, source)
        if weights.spec.channels == 3 and self.in_channels > 3:
            weights = widened(weights, self.in_channels)
        self.accept(weights.spec, source)

        state = dict(weights.state)
        if "pos_embed" in state:
            state["pos_embed"] = self.fitted_positions(state["pos_embed"], weights.spec)
        if self.final_norm and "ln2.weight" in state and "ln1.weight" not in state:
            raise UserError(
                f"The only final norm of {source} follows the mean of the patches, as timm's "
                "fc_norm does. Give the backbone final_norm=False."
            )
        return load_strictly(self, state, source, optional=self._not_pretrained())

    def _not_pretrained(self) -> tuple[str, ...]:
        """Returns the prefixes of the tensors that an encoder need not supply.

        They are the norm after pooling, and the final norm where that one takes its place.
        """
        return ("ln2.",) if self.final_norm else ("ln1.", "ln2.")

    def fitted_positions(self, table: Tensor, spec: EncoderSpec) -> Tensor:
        """Resizes the position table of the encoder `spec` to the grid of this one's."""
        saved_grid = spec.table_grid(self.grid, self.variant.position_grid)
        return resize_positions(table.float(), saved_grid, self._table_grid, spec.variant.antialias)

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

    def _load_from_state_dict(self, state: dict, prefix: str, metadata: dict, *args: Any) -> None:
        if "cmtmae" in metadata:
            spec = Record.of(metadata["cmtmae"], "The checkpoint").encoder
            self._adopt_variant(spec.variant)
            # mmpretrain would take the table for a square. `load_encoder_into` passes our own.
            table = state.get(f"{prefix}pos_embed")
            if table is not None and table.data_ptr() != self.pos_embed.data_ptr():
                state[f"{prefix}pos_embed"] = self.fitted_positions(table, spec)
        super()._load_from_state_dict(state, prefix, metadata, *args)

    def _adopt_variant(self, saved: Variant) -> None:
        """OpenMMLab's inferencers drop `init_cfg`, so the checkpoint must supply the variant."""
        if saved.differences(self.variant):
            self._arch_from_checkpoint = saved.options()
            apply_variant(self, saved)
        if saved.position_grid == self.variant.position_grid:
            self.variant = saved

    def train(self, mode: bool = True) -> "CMTMAEViT":
        if mode and self._arch_from_checkpoint:
            raise UserError(
                "The checkpoint has parts that the config lacks, and that the optimiser would "
                f"miss. Add {self._arch_from_checkpoint} to the backbone's arch."
            )
        super().train(mode)  # the parent returns None
        return self


def block_indices(
    owner: str, from_blocks: Sequence[int] | None, network: object
) -> tuple[int, ...]:
    """Returns a source's `from_blocks`, in which -1 is the last block, counted from 0."""
    if from_blocks is None:
        return ()
    if not isinstance(network, CMTMAEViT):
        raise UserError(f"from_blocks needs a plain ViT, which {owner} is not. Leave it out.")
    depth = network.num_layers
    is_list = isinstance(from_blocks, list | tuple) and len(from_blocks) > 0
    if not is_list or not all(index in range(-depth, depth) for index in from_blocks):
        raise UserError(
            f"from_blocks of {owner} is {from_blocks}; give a list from 0 to {depth - 1}."
        )
    return tuple(sorted({index % depth for index in from_blocks}))
