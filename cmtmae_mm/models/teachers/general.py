"""The general path: any ViT, through its own forward."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from mmengine.utils import to_2tuple
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cmtmae_mm.errors import UserError, first_line
from cmtmae_mm.models.sources import TeacherOutput
from cmtmae_mm.models.tokens import without_registers
from cmtmae_mm.runtime.kernels import use_fast_linears
from cmtmae_mm.weights.positions import Grid, resize_positions
from cmtmae_mm.weights.public.model import PublicModel
from cmtmae_mm.weights.spec import Variant


class Attention(NamedTuple):
    """The inputs of one attention call, after any rotary positions."""

    q: Tensor  # (B, H, queries, d)
    k: Tensor
    bias: Tensor | None
    scale: float | None

    def weights(self, rows: slice) -> Tensor:
        """Of the mean of these queries, (B, H, keys)."""
        query = self.q[:, :, rows].float().mean(2, keepdim=True)
        logits = (query * self.k).sum(-1) * (self.scale or self.q.shape[-1] ** -0.5)
        if self.bias is not None:
            logits = logits + self.bias[..., rows, :].float().mean(-2)
        return logits.softmax(-1)


class LastAttention(TorchFunctionMode):
    """Notes the latest call of torch's fused attention, which both libraries' models make."""

    seen: Attention | None = None

    def __torch_function__(
        self, function: Callable, types: Any, args: Sequence = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention:
            given = dict(zip(("query", "key", "value", "attn_mask"), args, strict=False)) | kwargs
            bias = given.get("attn_mask")
            bias = bias if bias is not None and bias.is_floating_point() else None
            self.seen = Attention(given["query"], given["key"], bias, given.get("scale"))
        return function(*args, **kwargs)


class GeneralTower(nn.Module):
    """The map is the class token's, or else the pooling head's, or else the mean query's."""

    blocks = ()  # none is compiled

    def __init__(self, model: PublicModel, grid: Grid, features: str) -> None:
        super().__init__()
        self.network, self.patches = model.network.eval(), grid[0] * grid[1]
        use_fast_linears(self.network)
        self.is_timm = hasattr(self.network, "forward_features")
        if features == "block" and not self.is_timm:
            raise UserError(f"{model.name} gives no `block` features. Take the default, `norm`.")
        self.before_pool: nn.Module = nn.Identity()
        if features == "block":
            self.before_pool, self.network.norm = self.network.norm, nn.Identity()
        self.projection: nn.Module = nn.Identity()
        if features == "projection" and isinstance(getattr(self.network, "head", None), nn.Linear):
            norm = getattr(self.network, "fc_norm", nn.Identity())
            self.projection = nn.Sequential(norm, self.network.head)
        try:
            self._fit(grid, model.antialias)
            with torch.no_grad():
                self.width: int = self(torch.zeros(1, 3, *self.img_size)).all_features().shape[-1]
        except Exception as error:  # other networks fail anywhere on the way
            raise UserError(
                f"{model.name} ({type(self.network).__name__}) cannot teach on a grid of "
                f"{grid[0]} x {grid[1]} patches: {first_line(error)}.\n"
                "A teacher must be a ViT that keeps one token for each patch."
            ) from error

    def _fit(self, grid: Grid, antialias: bool) -> None:
        network = self.network
        patch = to_2tuple((network.patch_embed if self.is_timm else network.config).patch_size)
        self.img_size = grid[0] * patch[0], grid[1] * patch[1]
        if self.is_timm and self.img_size != tuple(network.patch_embed.img_size):
            table, own = network.pos_embed, network.patch_embed.grid_size
            network.set_input_size(img_size=self.img_size)
            if table is not None:
                network.pos_embed.data = resize_positions(table.data, own, grid, antialias)

    def hold_in_bf16(self) -> None:
        """Autocast does it here, since rotary tables need fp32."""

    def forward(self, images: Tensor) -> TeacherOutput:
        with LastAttention() as last:
            tokens = self._tokens(images)
        if last.seen is None or last.seen.k.shape[2] != tokens.shape[1] or tokens.ndim != 3:
            raise ValueError("its last block does not attend to all its tokens")
        prefix = tokens.shape[1] - self.patches
        has_class = prefix > 0 and getattr(self.network, "cls_token", True) is not None
        if prefix < 0:
            raise ValueError(f"it gives only {tokens.shape[1]} tokens")
        pooled = last.seen.q.shape[2] == 1
        rows = slice(1) if has_class or pooled else slice(prefix, None)
        variant = Variant(class_token=has_class, registers=prefix - has_class)
        attention = last.seen.weights(rows)[..., prefix:]
        return TeacherOutput.of(attention, self.projection(without_registers(tokens, variant)))

    def _tokens(self, images: Tensor) -> Tensor:
        network = self.network
        if not self.is_timm:
            resizes = "interpolate_pos_encoding" in inspect.signature(network.forward).parameters
            options = {"interpolate_pos_encoding": True} if resizes else {}
            return network(images, **options).last_hidden_state
        tokens = network.forward_features(images)
        if getattr(network, "attn_pool", None) is not None and network.cls_token is None:
            network.attn_pool(self.before_pool(tokens))
        return tokens
