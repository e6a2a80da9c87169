"""A ConvNet or a Swin from timm as the backbone of a fine-tuned model, and a trial run of it."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from mmpretrain.models.backbones.base_backbone import BaseBackbone
from mmpretrain.registry import MODELS
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from cmtmae_mm.errors import UserError, first_line
from cmtmae_mm.models.architecture import pretrained_in
from cmtmae_mm.models.parts import plain
from cmtmae_mm.runtime.kernels import flop_formulas, use_fast_linears
from cmtmae_mm.weights.checkpoints import new_record
from cmtmae_mm.weights.spec import EncoderSpec
from cmtmae_mm.weights.starts import first_layers, read_start, widened
from cmtmae_mm.weights.strict import load_strictly

LAST_STAGES = 4  # how many give a map
ANOTHER_START = "Start from another network, such as timm/resnet18.a1_in1k."


class UnfitSize(UserError):
    """An input size that a network cannot take."""


@MODELS.register_module()
class TimmBackbone(BaseBackbone):
    """A ConvNet or a Swin. BatchNorm keeps its statistics, which small batches would spoil.

    Args:
        spec: An `EncoderSpec` as plain data. It names the architecture.
        out_type: `pooled` for what timm's classifier reads, or `maps` for the last four stages.
    """

    def __init__(self, spec: dict, out_type: str = "pooled", init_cfg: dict | None = None) -> None:
        import timm

        super().__init__(init_cfg)
        self.spec = EncoderSpec.of(plain(spec))
        self.out_type = out_type
        options = (self.spec.student or {})["options"]
        name = options["model_name"]
        if not timm.is_model(name) or not name.isidentifier():
            raise UserError(f"{name} is no architecture of timm {timm.__version__}.")
        self.model_name = name
        self.model_arguments = {"in_chans": self.spec.channels, **options.get("model_args", {})}
        if name.startswith("swin") and "_cr_" not in name:  # Swin V2 CR lacks this option
            self.model_arguments["strict_img_size"] = False
        self.timm_model = self.build_network(classes=0)
        use_fast_linears(self)
        self.register_state_dict_post_hook(_record_backbone)

    def build_network(self, classes: int) -> Any:
        """Unlike `create_model`, an entry point has no argument that names a file to load."""
        import timm

        build = timm.models.model_entrypoint(self.model_name)
        return build(pretrained=False, num_classes=classes, **self.model_arguments)

    def init_weights(self) -> None:
        if self.init_cfg and not self.is_init:
            source, _ = pretrained_in(self.init_cfg)
            start = read_start(source)
            self.spec = replace(self.spec, start=start.spec.start)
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
            maps = self.timm_model.forward_intermediates(
                images, indices=LAST_STAGES, intermediates_only=True
            )
            return tuple(maps)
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


def _record_backbone(backbone: TimmBackbone, state: dict, prefix: str, metadata: dict) -> None:
    metadata["cmtmae"] = new_record(backbone.spec)


class Measurements(NamedTuple):
    """What a trial run shows of a network."""

    maps: tuple[tuple[int, int], ...]  # the channels and the stride of each
    work: float  # in multiply-adds for one image


def with_input_size(
    start: EncoderSpec, task: str, size: tuple[int, int], is_given: bool
) -> EncoderSpec:
    """Returns the start at `size`, or at its own if it takes no other and the user gave none."""
    backbone = _untrained(start)
    if task == "detect":
        _check_takes_any_size(backbone)
    try:
        _run_on_blank(backbone, size)
    except UnfitSize as error:
        _run_on_blank(backbone, start.image_size)  # so that the advice below holds
        if not is_given:
            return start
        height, width = start.image_size
        raise UserError(f"{error} Give --image-size {height}x{width}, its own.") from error
    return replace(start, grid=size)


def try_out(spec: EncoderSpec) -> Measurements:
    """Runs the network once, on a blank image of its input size."""
    backbone = _untrained(spec)
    with FlopCounterMode(display=False, custom_mapping=flop_formulas()) as counter:
        maps = _run_on_blank(backbone, spec.image_size)
    channels = [level.shape[1] for level in maps]
    strides = [stage["reduction"] for stage in backbone.timm_model.feature_info][-len(maps) :]
    return Measurements(
        maps=tuple(zip(channels, strides, strict=True)), work=counter.get_total_flops() / 2
    )


def _untrained(spec: EncoderSpec) -> TimmBackbone:
    backbone = TimmBackbone(asdict(spec), "maps").eval()
    if spec.channels != 3 and not _begins_with_convolution(backbone):
        raise UserError(
            f"{backbone.model_name} does not begin with a convolution over the bands, so it "
            f"cannot take {spec.channels}.\nChoose three with --bands, or start from a ResNet."
        )
    return backbone


def _begins_with_convolution(backbone: TimmBackbone) -> bool:
    """Returns whether the first layers' weights have one input for each band."""
    state = backbone.state_dict()
    inputs = {state[name].shape[1] if name in state else 0 for name in first_layers(backbone.spec)}
    return inputs == {backbone.spec.channels}


def _run_on_blank(backbone: TimmBackbone, size: tuple[int, int]) -> tuple[Tensor, ...]:
    try:
        with torch.no_grad():
            return backbone(torch.zeros(1, backbone.spec.channels, *size))
    except Exception as error:  # each of timm's families fails in its own way
        cause = first_line(error.__cause__ or error)
        raise UnfitSize(
            f"{backbone.model_name} cannot take {size[0]}x{size[1]} px ({cause})."
        ) from error


def _check_takes_any_size(backbone: TimmBackbone) -> None:
    """A detector keeps each photo's shape, and pads it only to the coarsest stride."""
    stride = backbone.timm_model.feature_info[-1]["reduction"]
    try:
        _run_on_blank(backbone, (3 * stride, 5 * stride))
    except UnfitSize as error:
        raise UserError(
            f"{backbone.model_name} takes only certain input sizes, and a detector's follow the "
            f"photos.\n{ANOTHER_START}"
        ) from error
