"""The fast path: a teacher that our backbone can hold."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from cmtmae_mm.models.backbone import CMTMAEViT
from cmtmae_mm.models.sources import TeacherOutput
from cmtmae_mm.models.variant import QUICK_GELU_SLOPE
from cmtmae_mm.runtime.kernels import use_fast_linears
from cmtmae_mm.weights import keys
from cmtmae_mm.weights.positions import Grid
from cmtmae_mm.weights.spec import EncoderWeights
from cmtmae_mm.weights.strict import Uninitialised


class PlainTower(CMTMAEViT):
    """Its last block is finished only for the tokens that the mask picks."""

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
        variant = replace(spec.variant, position_grid=None)  # the table is resized once
        own = replace(spec.as_standard(channels=None), grid=grid, variant=variant)
        with Uninitialised():
            super().__init__(**own.backbone_options())
        if variant.activation == "quick_gelu":
            state = with_slope_in_mlp(keys.to_timm(state, keys.MMPRETRAIN))
            state = keys.from_timm(state, keys.MMPRETRAIN)
            for block in self.layers:
                block.ffn.layers[0][1] = nn.SiLU(inplace=True)
        self.load_pretrained(EncoderWeights(spec, state), name)
        projection = projection if features == "projection" else None
        self.head = nn.Sequential(
            nn.Identity() if features == "block" else self.ln1, projection or nn.Identity()
        )
        use_fast_linears(self.head)
        self.width: int = getattr(self.head[1], "out_features", spec.width)

    @property
    def blocks(self) -> nn.ModuleList:
        return self.layers

    def hold_in_bf16(self) -> None:
        """A frozen teacher needs no fp32 copy for autocast to convert at every step."""
        self.bfloat16()

    def forward(self, images: Tensor) -> TeacherOutput:  # type: ignore[override]
        if self.pos_embed.dtype == torch.float32:
            return self._outputs(images)
        # Autocast would widen every norm to fp32.
        own_precision = torch.autocast(images.device.type, enabled=False)
        with own_precision:
            attention, features = self._outputs(images.to(self.pos_embed.dtype))
        return TeacherOutput(attention, own_precision(features))

    def _outputs(self, images: Tensor) -> TeacherOutput:
        if self.from_blocks:
            return self.average_of_blocks(images, self.from_blocks, self.head)
        return self.forward_with_attention(images, self.head)


def with_slope_in_mlp(state: keys.State) -> keys.State:
    """x * sigmoid(s * x) = SiLU(s * x) / s, so with s in the weights QuickGELU is one kernel."""
    state = dict(state)
    for name, tensor in state.items():
        if ".mlp.fc1." in name:
            state[name] = tensor * QUICK_GELU_SLOPE
        elif name.endswith(".mlp.fc2.weight"):
            state[name] = tensor / QUICK_GELU_SLOPE
    return state
