"""A ConvNet or a Swin from timm, as the backbone of a fine-tuned model."""

from pathlib import Path
from typing import Any

import torch
from mmpretrain.models.backbones.base_backbone import BaseBackbone
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from cmtmae_mm.errors import UserError
from cmtmae_mm.models.architecture import pretrained_in
from cmtmae_mm.models.parts import plain
from cmtmae_mm.runtime.kernels import use_fast_linears
from cmtmae_mm.weights.checkpoints import new_record
from cmtmae_mm.weights.spec import EncoderSpec
from cmtmae_mm.weights.starts import first_layers, read_start, widened
from cmtmae_mm.weights.strict import load_strictly

MAPS = 4


class UnfitSize(UserError):
    """An input size that a network cannot take."""


@MODELS.register_module()
class TimmBackbone(BaseBackbone):
    """BatchNorm keeps its statistics, which small batches of a few photos would spoil.

    Args:
        spec: An `EncoderSpec` as plain data. It names the architecture.
        out_type: `pooled` for what timm's classifier reads, or `maps` for the last four stages.
    """

    def __init__(self, spec: dict, out_type: str = "pooled", init_cfg: dict | None = None) -> None:
        import timm

        super().__init__(init_cfg)
        self.spec, self.out_type = EncoderSpec.of(plain(spec)), out_type
        options = (self.spec.student or {})["options"]
        self.model_name = name = options["model_name"]
        if not timm.is_model(name) or not name.isidentifier():
            raise UserError(f"{name} is no architecture of timm {timm.__version__}.")
        self.model_arguments = {"in_chans": self.spec.channels, **options.get("model_args", {})}
        if name.startswith("swin") and "_cr_" not in name:
            self.model_arguments["strict_img_size"] = False
        self.timm_model = self.build_network(classes=0)
        use_fast_linears(self)
        self.register_state_dict_post_hook(_describe_state)

    def build_network(self, classes: int) -> Any:
        """Unlike `create_model`, an entry point has no argument that names a file to load."""
        import timm

        build = timm.models.model_entrypoint(self.model_name)
        return build(pretrained=False, num_classes=classes, **self.model_arguments)

    def init_weights(self) -> None:
        if self.init_cfg and not self.is_init:
            source, _ = pretrained_in(self.init_cfg)
            start = read_start(source)
            load_strictly(self, widened(start, self.spec.channels).state, Path(source))
            if self.spec.channels > start.spec.channels:
                self._silence_standardised_bands(start.spec.channels)
        self._is_init = True

    @torch.no_grad()
    def _silence_standardised_bands(self, first_new: int) -> None:
        """NFNet and BiT subtract each filter's mean, so that mean is their weight of zero."""
        for name in first_layers(self.spec):
            layer: Any = self.get_submodule(name.removesuffix(".weight"))
            if "StdConv" in type(layer).__name__:
                means = layer.weight[:, :first_new].mean((1, 2, 3), keepdim=True)
                layer.weight[:, first_new:] = means

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        images = images.contiguous(memory_format=torch.channels_last)
        try:
            if self.out_type == "pooled":
                return (self.timm_model(images),)
            options = {"indices": MAPS, "intermediates_only": True}
            return tuple(self.timm_model.forward_intermediates(images, **options))
        except (RuntimeError, AssertionError) as error:
            height, width = images.shape[-2:]
            was_tried = (height, width) == self.spec.image_size  # by `try_out`, before training
            if was_tried or isinstance(error, torch.OutOfMemoryError):
                raise
            raise UnfitSize(
                f"{self.model_name} cannot take the input of {height}x{width} px that a photo "
                "gives. Leave out very thin photos, or use a ResNet, which takes any size."
            ) from error

    def train(self, mode: bool = True) -> "TimmBackbone":
        super().train(mode)
        for module in self.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()
        return self

    def get_layer_depth(self, param_name: str, prefix: str = "") -> tuple[int, int]:
        """All layers learn at one rate."""
        return 0, 1


def _describe_state(backbone: TimmBackbone, state: dict, prefix: str, metadata: dict) -> None:
    metadata["cmtmae"] = new_record(backbone.spec)
