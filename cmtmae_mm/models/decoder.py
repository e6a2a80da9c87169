"""Decoders: one trunk, and a linear head for each term of the loss."""

from collections.abc import Sequence
from functools import partial

import torch
from mmengine.model import BaseModule
from mmpretrain.models import MAEPretrainDecoder
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from cmtmae_mm.errors import UserError
from cmtmae_mm.models.blocks import adopt_blocks, as_stream, init_like_mae, run_blocks
from cmtmae_mm.models.loss import LossTerm
from cmtmae_mm.models.masker import Mask, Tokens
from cmtmae_mm.models.tokens import take
from cmtmae_mm.runtime.compiling import compilable
from cmtmae_mm.runtime.kernels import Linear, attend, use_fast_linears
from cmtmae_mm.weights.positions import Grid, sincos_positions


def head_name(term: str) -> str:
    return "decoder_pred" if term == "pixel" else f"{term}_pred"  # the first is mmpretrain's


class Decoder(BaseModule):
    """A subclass takes `grid`, `embed_dim` and its own options, sets `width`, and writes `decode`.

    `grid` and `embed_dim` are the student's. It is initialised when built. Blocks in a ModuleList
    named `decoder_blocks` are compiled one by one, and trained by Muon where that is in use.
    """

    width: int  # of the tokens that `decode` gives
    masks_in_encoder = False

    def decode(self, latent: Tensor, mask: Mask, tokens: Tokens) -> Tensor:
        """From the encoder's class and visible tokens (B, 1 + V, D) to those that the heads read.

        Those are (B, M, width) if `tokens` is `hidden`, and (B, 1 + V + M, width) if it is `all`,
        in the order of `mask.rows(tokens)`.
        """
        raise NotImplementedError

    def add_heads(self, terms: Sequence[LossTerm], widths: Sequence[int], embed_dim: int) -> None:
        """Gives each term in use a head of its width. An idle one would break DDP."""
        self.terms = list(terms)  # in a plain list, since `CMTMAEHead` holds their parameters
        for term, width in zip(terms, widths, strict=True):
            reads = embed_dim if term.tokens == "visible" else self.width
            self.add_module(head_name(term.name), Linear(reads, width))

    def head(self, term: str) -> nn.Linear:
        return getattr(self, head_name(term))

    def init_weights(self) -> None:
        """Does nothing. A parent's would overwrite what was loaded."""

    def forward(self, latent: Tensor, mask: Mask) -> dict[str, Tensor]:
        """Each term's prediction at its tokens."""
        reads_all = any(term.tokens == "all" for term in self.terms)
        tokens: Tokens = "all" if reads_all else "hidden"
        decoded = self.decode(latent, mask, tokens)
        expected = (len(latent), mask.length(tokens), self.width)
        if decoded.shape != expected:
            raise UserError(
                f"{type(self).__name__}.decode gave {tuple(decoded.shape)} for {tokens} tokens; "
                f"they must be {expected}."
            )
        return self._predict(latent, decoded, mask)

    @compilable
    def _predict(self, latent: Tensor, decoded: Tensor, mask: Mask) -> dict[str, Tensor]:
        predictions = {}
        for term in self.terms:
            tokens = mask.select(latent if term.tokens == "visible" else decoded, term.tokens)
            predictions[term.name] = self.head(term.name)(term.head_input(tokens))
        return predictions


@MODELS.register_module()
class CMTMAEDecoder(Decoder, MAEPretrainDecoder):
    """MAE's: a ViT over the encoder's tokens and one mask token for each hidden patch.

    Args:
        with_cp: Recompute activations in the backward pass to save memory.
        masks_in_encoder: The mask token enters the encoder instead, as in MAE's ablation.
    """

    def __init__(
        self,
        grid: Grid,
        embed_dim: int,
        decoder_embed_dim: int = 512,
        decoder_depth: int = 8,
        decoder_num_heads: int = 16,
        mlp_ratio: int = 4,
        with_cp: bool = False,
        masks_in_encoder: bool = False,
    ) -> None:
        super().__init__(
            num_patches=grid[0] * grid[1],
            embed_dim=embed_dim,
            decoder_embed_dim=decoder_embed_dim,
            decoder_depth=decoder_depth,
            decoder_num_heads=decoder_num_heads,
            mlp_ratio=mlp_ratio,
        )
        self.width, self.with_cp = decoder_embed_dim, with_cp
        self.masks_in_encoder = masks_in_encoder
        if masks_in_encoder:
            self.mask_token = nn.Parameter(torch.zeros(1, 1, embed_dim))
        del self.decoder_pred
        adopt_blocks(self.decoder_blocks)
        use_fast_linears(self)
        self.decoder_pos_embed.data.copy_(sincos_positions(grid, decoder_embed_dim))

    def add_heads(self, terms: Sequence[LossTerm], widths: Sequence[int], embed_dim: int) -> None:
        """Then initialises the trunk and the heads together, as MAE does."""
        super().add_heads(terms, widths, embed_dim)
        init_like_mae(self)
        nn.init.normal_(self.mask_token, std=0.02)

    def decode(self, latent: Tensor, mask: Mask, tokens: Tokens) -> Tensor:
        x = self._embed(latent, mask)
        if tokens == "all":
            return self.decoder_norm(run_blocks(self.decoder_blocks, x, self.with_cp))
        *blocks, last = self.decoder_blocks
        x = run_blocks(blocks, x, self.with_cp)
        q, k, v = last.begin(x)
        mixed = attend(mask.select(q, "hidden"), k, v)
        return self.decoder_norm(last.finish(mask.select(x, "hidden"), mixed))

    @compilable
    def _embed(self, latent: Tensor, mask: Mask) -> Tensor:
        """Attention ignores order, so the tokens stay sorted as class, visible, hidden."""
        x = self.decoder_embed(latent)
        if not self.masks_in_encoder:
            x = torch.cat([x, self.mask_token.expand(len(x), mask.length("hidden"), -1)], dim=1)
        return as_stream(x + take(self.decoder_pos_embed, mask.rows("all")))


@MODELS.register_module()
class PromptingDecoder(CMTMAEDecoder):
    """MILAN's: the blocks update only the mask tokens.

    The encoder's tokens are fixed keys and values, and go straight to the last norm and the heads.
    """

    def decode(self, latent: Tensor, mask: Mask, tokens: Tokens) -> Tensor:
        embedded = self._embed(latent, mask)
        prompt, x = mask.select(embedded, "visible"), mask.select(embedded, "hidden")
        blocks = [partial(block.prompted, prompt=prompt) for block in self.decoder_blocks]
        x = run_blocks(blocks, x, self.with_cp)
        return self.decoder_norm(torch.cat([prompt, x], dim=1) if tokens == "all" else x)
