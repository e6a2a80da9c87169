"""The decoder: one trunk, and a linear head for each target."""

from collections.abc import Collection

import torch
from mmpretrain.models import MAEPretrainDecoder
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from cmtmae_mm.models.blocks import adopt_blocks, init_like_mae, run_blocks
from cmtmae_mm.models.masker import Mask
from cmtmae_mm.models.tokens import take, with_class_token
from cmtmae_mm.runtime.kernels import attend, use_fast_linears
from cmtmae_mm.weights.positions import Grid, sincos_positions


def head_name(target: str) -> str:
    return "decoder_pred" if target == "pixel" else f"{target}_pred"  # the first is mmpretrain's


@MODELS.register_module()
class CMTMAEDecoder(MAEPretrainDecoder):
    """`CMTMAE` supplies `grid`, `embed_dim`, `targets` and `on_encoder`.

    Args:
        targets: The width of each target in use. An idle head would break DDP.
        on_encoder: The targets whose heads read the encoder's tokens, and not the trunk's.
        masks_in_encoder: The mask token enters the encoder instead, as in MAE's ablation.
    """

    def __init__(
        self,
        grid: Grid,
        embed_dim: int,
        targets: dict[str, int],
        decoder_embed_dim: int = 512,
        decoder_depth: int = 8,
        decoder_num_heads: int = 16,
        mlp_ratio: int = 4,
        with_cp: bool = False,
        masks_in_encoder: bool = False,
        on_encoder: Collection[str] = ("visible",),
    ) -> None:
        super().__init__(
            num_patches=grid[0] * grid[1],
            embed_dim=embed_dim,
            decoder_embed_dim=decoder_embed_dim,
            decoder_depth=decoder_depth,
            decoder_num_heads=decoder_num_heads,
            mlp_ratio=mlp_ratio,
        )
        self.targets, self.with_cp = list(targets), with_cp
        self.masks_in_encoder = masks_in_encoder
        self.on_encoder = [target for target in targets if target in on_encoder]
        if masks_in_encoder:
            self.mask_token = nn.Parameter(torch.zeros(1, 1, embed_dim))
        del self.decoder_pred
        for target, width in targets.items():
            source_width = embed_dim if target in on_encoder else decoder_embed_dim
            self.add_module(head_name(target), nn.Linear(source_width, width))
        adopt_blocks(self.decoder_blocks)
        use_fast_linears(self)
        init_like_mae(self)
        nn.init.normal_(self.mask_token, std=0.02)
        self.decoder_pos_embed.data.copy_(sincos_positions(grid, decoder_embed_dim))

    def init_weights(self) -> None:
        """Initialised when built; the parent's would overwrite a loaded mask token."""

    def head(self, target: str) -> nn.Linear:
        return getattr(self, head_name(target))

    def forward(self, latent: Tensor, mask: Mask) -> dict[str, Tensor]:
        """Predictions by target: (B, M, width), or (B, 1 + V, width) for those `on_encoder`."""
        # Attention ignores order, so the tokens stay sorted as class, visible, hidden.
        positions = self.decoder_pos_embed
        placeholders: Tensor = self.mask_token
        if self.masks_in_encoder:
            latent, encoded = latent.tensor_split([1 + mask.visible.shape[1]], dim=1)
            placeholders = self.decoder_embed(encoded)
        seen = self.decoder_embed(latent) + take(positions, with_class_token(mask.visible))
        unseen = placeholders + take(positions, mask.hidden + 1)
        *blocks, last = self.decoder_blocks
        x = run_blocks(blocks, torch.cat([seen, unseen], dim=1), self.with_cp)
        q, k, v = last.begin(x)
        hidden = slice(seen.shape[1], None)
        x = self.decoder_norm(last.finish(x[:, hidden], attend(q[:, hidden], k, v)))
        return {
            target: self.head(target)(latent if target in self.on_encoder else x)
            for target in self.targets
        }
