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


class Decoder(BaseModule):
    """Predicts each term's target from the encoder's tokens.

    A subclass takes the student's `grid` and `embed_dim` and its own options, sets `width`, and
    writes `decode`. It is initialised when built. Blocks in a ModuleList named `decoder_blocks` are
    compiled one by one, and trained by Muon where that is in use.
    """

    width: int  # of the tokens that `decode` gives
    masks_in_encoder = False

    def forward(self, latent: Tensor, mask: Mask) -> dict[str, Tensor]:
        """Returns each term's prediction at its tokens."""
        reads_all = any(term.tokens == "all" for term in self.terms)
        tokens: Tokens = "all" if reads_all else "hidden"
        decoded = self.decode(latent, mask, tokens)
        expected_shape = (len(latent), mask.length(tokens), self.width)
        if decoded.shape != expected_shape:
            raise UserError(
                f"{type(self).__name__}.decode gave {tuple(decoded.shape)} for {tokens} tokens; "
                f"they must be {expected_shape}."
            )
        return self._apply_heads(latent, decoded, mask)

    def decode(self, latent: Tensor, mask: Mask, tokens: Tokens) -> Tensor:
        """Turns the encoder's class and visible tokens (B, 1 + V, D) into what the heads read.

        That is (B, M, width) if `tokens` is `hidden`, and (B, 1 + V + M, width) if it is `all`,
        in the order of `mask.rows(tokens)`.
        """
        raise NotImplementedError

    @compilable
    def _apply_heads(self, latent: Tensor, decoded: Tensor, mask: Mask) -> dict[str, Tensor]:
        predictions = {}
        for term in self.terms:
            available = latent if term.tokens == "visible" else decoded
            head_input = term.head_input(mask.select(available, term.tokens))
            predictions[term.name] = self.head(term.name)(head_input)
        return predictions

    def add_heads(self, terms: Sequence[LossTerm], widths: Sequence[int], embed_dim: int) -> None:
        """Gives each term in use a head of its width. An idle one would break DDP."""
        self.terms = list(terms)  # in a plain list, since `CMTMAEHead` holds their parameters
        for term, width in zip(terms, widths, strict=True):
            input_width = embed_dim if term.tokens == "visible" else self.width
            self.add_module(_head_name(term.name), Linear(input_width, width))

    def head(self, term: str) -> nn.Linear:
        return getattr(self, _head_name(term))

    def init_weights(self) -> None:
        """Does nothing. A parent's would overwrite what was loaded."""


def _head_name(term: str) -> str:
    """The pixels' head has the name that it has in mmpretrain's MAE."""
    return "decoder_pred" if term == "pixel" else f"{term}_pred"


@MODELS.register_module()
class CMTMAEDecoder(Decoder, MAEPretrainDecoder):
    """MAE's decoder: a ViT over the encoder's tokens and one mask token for each hidden patch.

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
        self.width = decoder_embed_dim
        self.with_cp = with_cp
        self.masks_in_encoder = masks_in_encoder
        if masks_in_encoder:
            self.mask_token = nn.Parameter(torch.zeros(1, 1, embed_dim))
        del self.decoder_pred  # `add_heads` makes the heads
        adopt_blocks(self.decoder_blocks)
        use_fast_linears(self)
        self.decoder_pos_embed.data.copy_(sincos_positions(grid, decoder_embed_dim))

    def add_heads(self, terms: Sequence[LossTerm], widths: Sequence[int], embed_dim: int) -> None:
        """Also initialises the trunk and the heads together, as MAE does."""
        super().add_heads(terms, widths, embed_dim)
        init_like_mae(self)
        nn.init.normal_(self.mask_token, std=0.02)

    def decode(self, latent: Tensor, mask: Mask, tokens: Tokens) -> Tensor:
        x = self._embed(latent, mask)
        if tokens == "all":
            return self.decoder_norm(run_blocks(self.decoder_blocks, x, self.with_cp))
        # Nothing reads the last block's output at the visible tokens.
        *earlier_blocks, last_block = self.decoder_blocks
        x = run_blocks(earlier_blocks, x, self.with_cp)
        q, k, v = last_block.begin(x)
        attended = attend(mask.select(q, "hidden"), k, v)
        return self.decoder_norm(last_block.finish(mask.select(x, "hidden"), attended))

    @compilable
    def _embed(self, latent: Tensor, mask: Mask) -> Tensor:
        """Attention ignores order, so the tokens stay sorted as class, visible, hidden."""
        x = self.decoder_embed(latent)
        if not self.masks_in_encoder:
            mask_tokens = self.mask_token.expand(len(x), mask.length("hidden"), -1)
            x = torch.cat([x, mask_tokens], dim=1)
        positions = take(self.decoder_pos_embed, mask.rows("all"))
        return as_stream(x + positions)


@MODELS.register_module()
class PromptingDecoder(CMTMAEDecoder):
    """MILAN's decoder, whose blocks update only the mask tokens.

    The encoder's tokens are fixed keys and values, and go straight to the last norm and the heads.
    """

    def decode(self, latent: Tensor, mask: Mask, tokens: Tokens) -> Tensor:
        embedded = self._embed(latent, mask)
        prompt = mask.select(embedded, "visible")
        x = mask.select(embedded, "hidden")
        blocks = [partial(block.prompted, prompt=prompt) for block in self.decoder_blocks]
        x = run_blocks(blocks, x, self.with_cp)
        if tokens == "all":
            x = torch.cat([prompt, x], dim=1)
        return self.decoder_norm(x)
