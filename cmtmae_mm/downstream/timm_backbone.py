"""A ConvNet or a Swin from timm, as the backbone of a fine-tuned model."""

from pathlib import Path
from unittest.mock import patch

import torch
from mmpretrain.models import TIMMBackbone
from mmpretrain.models.backbones import timm_backbone
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from cmtmae_mm.errors import UserError
from cmtmae_mm.models.architecture import pretrained_in
from cmtmae_mm.weights.checkpoints import new_record
from cmtmae_mm.weights.spec import EncoderSpec
from cmtmae_mm.weights.starts import read_start, widened
from cmtmae_mm.weights.strict import load_strictly

MAPS = 4


@MODELS.register_module()
class TimmBackbone(TIMMBackbone):
    """BatchNorm keeps its statistics, which small batches of a few photos would spoil.

    Args:
        spec: An `EncoderSpec` as plain data. It names the architecture.
        out_type: `pooled` for what timm's classifier reads, or `maps` for the last four stages.
    """

    def __init__(self, spec: dict, out_type: str = "pooled", init_cfg: dict | None = None) -> None:
        import timm

        described = EncoderSpec.of(dict(spec))
        name = (described.student or {})["options"]["model_name"]
        if not timm.is_model(name) or not name.isidentifier():  # timm would fetch a repository
            raise UserError(f"{name} is no architecture of timm {timm.__version__}.")
        options = (
            {"strict_img_size": False} if name.startswith("swin") and "_cr_" not in name else {}
        )
        with patch.object(timm_backbone, "print_timm_feature_info"):
            super().__init__(name, in_channels=described.channels, **options)
        self.model_arguments = options
        self.timm_model.reset_classifier(0, "avg")
        self.spec, self.out_type, self.init_cfg = described, out_type, init_cfg
        self.register_state_dict_post_hook(_describe_state)

    def init_weights(self) -> None:
        if self.init_cfg and not self.is_init:
            start = read_start(source := pretrained_in(self.init_cfg)[0])
            load_strictly(self, widened(start, self.spec.channels).state, Path(source))
        self._is_init = True

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        images = images.contiguous(memory_format=torch.channels_last)
        if self.out_type == "pooled":
            return (self.timm_model(images),)
        return tuple(self.timm_model.forward_intermediates(images, MAPS, intermediates_only=True))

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
