"""Running a public ViT as a teacher: on our backbone where that can hold it, or else as it is."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from mmengine.utils import to_2tuple
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cmtmae_mm.errors import UserError, first_line
from cmtmae_mm.models.architecture import QUICK_GELU_SLOPE
from cmtmae_mm.models.backbone import CMTMAEViT
from cmtmae_mm.models.sources import TeacherOutput
from cmtmae_mm.models.tokens import without_registers
from cmtmae_mm.runtime.kernels import use_fast_linears
from cmtmae_mm.weights import keys
from cmtmae_mm.weights.positions import Grid, resize_positions
from cmtmae_mm.weights.public.model import PublicModel
from cmtmae_mm.weights.spec import EncoderWeights, Variant
from cmtmae_mm.weights.strict import Uninitialised


class PlainTower(CMTMAEViT):
    """The fast path, whose last block is finished only for the tokens that the mask picks."""

    from_blocks: tuple[int, ...] = ()

    def __init__(
        self,
        weights: EncoderWeights,
        name: str,
        grid: Grid,
        features: str,
        projection: nn.Module | None = None,
    ) -> None:
        spec, state = weights
        variant = replace(spec.variant, position_grid=None)  # the table is resized once, on loading
        spec_on_grid = replace(spec.as_standard(channels=None), grid=grid, variant=variant)
        with Uninitialised():
            super().__init__(**spec_on_grid.backbone_options())
        if variant.activation == "quick_gelu":
            timm_state = with_slope_in_mlp(keys.to_timm(state, keys.MMPRETRAIN))
            state = keys.from_timm(timm_state, keys.MMPRETRAIN)
            for block in self.layers:
                block.ffn.layers[0][1] = nn.SiLU(inplace=True)
        self.load_pretrained(EncoderWeights(spec, state), name)

        norm = nn.Identity() if features == "block" else self.ln1
        if features != "projection" or projection is None:
            projection = nn.Identity()
        self.head = nn.Sequential(norm, projection)
        use_fast_linears(self.head)
        self.width: int = getattr(projection, "out_features", spec.width)

    @property
    def blocks(self) -> nn.ModuleList:
        return self.layers

    def hold_in_bf16(self) -> None:
        """A frozen teacher needs no fp32 copy for autocast to convert at every step."""
        self.bfloat16()

    def forward(self, images: Tensor) -> TeacherOutput:  # type: ignore[override]
        dtype = self.pos_embed.dtype
        if dtype == torch.float32:
            return self._output(images)
        # Autocast would widen every norm to fp32, also when the features are asked for later.
        without_autocast = torch.autocast(images.device.type, enabled=False)
        with without_autocast:
            output = self._output(images.to(dtype))
        return TeacherOutput(output.attention, without_autocast(output.features))

    def _output(self, images: Tensor) -> TeacherOutput:
        if self.from_blocks:
            return self.average_of_blocks(images, self.from_blocks, self.head)
        return self.forward_with_attention(images, self.head)


def with_slope_in_mlp(timm_state: keys.State) -> keys.State:
    """Returns weights under which SiLU, which is one kernel, does the work of QuickGELU.

    That is because x * sigmoid(s * x) = SiLU(s * x) / s.
    """
    state = dict(timm_state)
    for name, tensor in timm_state.items():
        if ".mlp.fc1." in name:
            state[name] = tensor * QUICK_GELU_SLOPE
        elif name.endswith(".mlp.fc2.weight"):
            state[name] = tensor / QUICK_GELU_SLOPE
    return state


class GeneralTower(nn.Module):
    """Any ViT of timm's or transformers', through its own forward.

    The map is the class token's, or else the pooling head's, or else the mean query's.
    """

    blocks = ()  # none is compiled
    from_blocks: tuple[int, ...] = ()

    def __init__(self, model: PublicModel, grid: Grid, features: str) -> None:
        super().__init__()
        self.network = model.network.eval()
        self.patches = grid[0] * grid[1]
        self.is_timm = hasattr(self.network, "forward_features")
        use_fast_linears(self.network)

        self.norm_before_pool: nn.Module = nn.Identity()
        if features == "block":
            if not self.is_timm:
                raise UserError(
                    f"{model.name} gives no `block` features. Take the default, `norm`."
                )
            # The features skip the final norm, which a pooling head still needs.
            self.norm_before_pool = self.network.norm
            self.network.norm = nn.Identity()

        self.projection: nn.Module = nn.Identity()
        if features == "projection" and isinstance(getattr(self.network, "head", None), nn.Linear):
            norm = getattr(self.network, "fc_norm", nn.Identity())
            self.projection = nn.Sequential(norm, self.network.head)

        try:
            self._set_input_size(grid, model.antialias)
            with torch.no_grad():
                trial = self(torch.zeros(1, 3, *self.img_size))
                self.width: int = trial.all_features().shape[-1]
        except Exception as error:  # other networks fail anywhere on the way
            raise UserError(
                f"{model.name} ({type(self.network).__name__}) cannot teach on a grid of "
                f"{grid[0]} x {grid[1]} patches: {first_line(error)}.\n"
                "A teacher must be a ViT that keeps one token for each patch."
            ) from error

    def _set_input_size(self, grid: Grid, antialias: bool) -> None:
        """Resizes a timm network's positions now. Those of transformers do so at each call."""
        network = self.network
        patch_size = network.patch_embed.patch_size if self.is_timm else network.config.patch_size
        patch_height, patch_width = to_2tuple(patch_size)
        self.img_size = grid[0] * patch_height, grid[1] * patch_width
        if not self.is_timm or self.img_size == tuple(network.patch_embed.img_size):
            return
        table = network.pos_embed
        table_grid = network.patch_embed.grid_size
        network.set_input_size(img_size=self.img_size)
        if table is not None:
            network.pos_embed.data = resize_positions(table.data, table_grid, grid, antialias)

    def hold_in_bf16(self) -> None:
        """Leaves the weights to autocast, since rotary tables need fp32."""

    def forward(self, images: Tensor) -> TeacherOutput:
        with AttentionRecorder() as recorder:
            tokens = self._tokens(images)
        call = recorder.last_call
        if call is None or tokens.ndim != 3 or call.k.shape[2] != tokens.shape[1]:
            raise ValueError("its last block does not attend to all its tokens")
        prefix_tokens = tokens.shape[1] - self.patches
        if prefix_tokens < 0:
            raise ValueError(f"it gives only {tokens.shape[1]} tokens")

        has_class_token = prefix_tokens > 0 and getattr(self.network, "cls_token", True) is not None
        is_pooling_head = call.q.shape[2] == 1
        queries = slice(1) if has_class_token or is_pooling_head else slice(prefix_tokens, None)
        attention = call.weights(queries)[..., prefix_tokens:]

        registers = prefix_tokens - 1 if has_class_token else prefix_tokens
        variant = Variant(class_token=has_class_token, registers=registers)
        return TeacherOutput.of(attention, self.projection(without_registers(tokens, variant)))

    def _tokens(self, images: Tensor) -> Tensor:
        network = self.network
        if self.is_timm:
            tokens = network.forward_features(images)
            if pools_by_attention(network):
                network.attn_pool(self.norm_before_pool(tokens))  # only for its attention
            return tokens
        if "interpolate_pos_encoding" in inspect.signature(network.forward).parameters:
            return network(images, interpolate_pos_encoding=True).last_hidden_state
        return network(images).last_hidden_state


def pools_by_attention(network: Any) -> bool:
    """Returns whether a timm network has a pooling head in place of a class token, as SigLIP."""
    return getattr(network, "attn_pool", None) is not None and network.cls_token is None


class AttentionCall(NamedTuple):
    """The inputs of one call of attention, after any rotary positions."""

    q: Tensor  # (B, H, queries, D / H)
    k: Tensor
    bias: Tensor | None
    scale: float | None

    def weights(self, queries: slice) -> Tensor:
        """Returns the attention of the mean of these queries, (B, H, keys)."""
        query = self.q[:, :, queries].float().mean(2, keepdim=True)
        scale = self.scale or self.q.shape[-1] ** -0.5
        logits = (query * self.k).sum(-1) * scale
        if self.bias is not None:
            logits = logits + self.bias[..., queries, :].float().mean(-2)
        return logits.softmax(-1)


class AttentionRecorder(TorchFunctionMode):
    """Notes the latest call of torch's fused attention, which both libraries' models make."""

    last_call: AttentionCall | None = None

    def __torch_function__(
        self, function: Callable, types: Any, args: Sequence = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention:
            names = ("query", "key", "value", "attn_mask")
            arguments = dict(zip(names, args, strict=False)) | kwargs
            mask = arguments.get("attn_mask")
            is_bias = mask is not None and mask.is_floating_point()
            self.last_call = AttentionCall(
                q=arguments["query"],
                k=arguments["key"],
                bias=mask if is_bias else None,
                scale=arguments.get("scale"),
            )
        return function(*args, **kwargs)
