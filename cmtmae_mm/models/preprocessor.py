"""Moves batches to the device, and makes them normalised RGB there."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from mmengine.model import BaseDataPreprocessor
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from cmtmae_mm.errors import UserError
from cmtmae_mm.weights.spec import IMAGENET_MEAN, IMAGENET_STD, EncoderSpec

Statistics = tuple[tuple[float, ...], tuple[float, ...]]  # mean and deviation of values in [0, 1]


def default_statistics(channels: int) -> Statistics:
    return (IMAGENET_MEAN, IMAGENET_STD) if channels == 3 else ((0.5,) * channels,) * 2


class Normalise(nn.Module):
    """From [0, `peak`] to a network's input. `mean` and `std` are of values in [0, 1]."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float], peak: int = 255) -> None:
        super().__init__()
        self.peak = peak
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[-3] != len(self.mean) and (len(self.mean), images.shape[-3]) != (3, 1):
            raise UserError(
                f"The model takes {len(self.mean)} channels, and the images have "
                f"{images.shape[-3]}. Choose as many with --bands. `pretrain` and `finetune` "
                "widen an RGB encoder."
            )
        return torch.addcmul(-self.mean / self.std, images, 1 / (self.peak * self.std))

    def undo(self, images: Tensor) -> Tensor:
        """Back to [0, 1]."""
        return torch.addcmul(self.mean, images, self.std)


@MODELS.register_module()
class BatchPreprocessor(BaseDataPreprocessor):
    """Takes `inputs` from 0 to 255, (B, C, height, width), and any stored outputs.

    A batch with `data_samples` is an OpenMMLab pipeline's, and so BGR if it has three channels.
    One without is RGB.

    Args:
        mean, std: Of each channel, in [0, 1].
        to_rgb: False for a pipeline that gives RGB. Under a runner, None follows the pipeline.
    """

    def __init__(
        self,
        mean: Sequence[float] = IMAGENET_MEAN,
        std: Sequence[float] = IMAGENET_STD,
        to_rgb: bool | None = None,
    ) -> None:
        super().__init__()
        if max(*mean, *std) > 1.5:
            raise UserError("BatchPreprocessor's mean and std are of RGB in [0, 1]. Divide by 255.")
        if len(mean) != len(std):
            raise UserError("BatchPreprocessor's mean and std need one value for each channel.")
        self.to_rgb = to_rgb
        self.set_statistics(mean, std)

    def set_statistics(self, mean: Sequence[float], std: Sequence[float]) -> None:
        self.statistics = tuple(mean), tuple(std)
        self.normalise = Normalise(mean, std).to(self.device)

    def forward(self, data: dict[str, Any], training: bool = False) -> dict[str, Any]:
        images, samples = self._to_device(_as_one_tensor(data["inputs"])), data.get("data_samples")
        is_bgr = samples is not None and self.to_rgb is not False and images.shape[1] == 3
        batch = {
            "inputs": self._convert(images, is_bgr, samples, training),
            "data_samples": samples,
        }
        for name in filter(is_stored_output, data):
            batch[name] = [self._to_device(tensor) for tensor in data[name]]
        return batch

    def _convert(self, images: Tensor, is_bgr: bool, samples: Any, training: bool) -> Tensor:
        return self.normalise(images.flip(1) if is_bgr else images)

    def _to_device(self, tensor: Tensor) -> Tensor:
        device = self.normalise.mean.device
        if device.type != "cuda" or tensor.is_cuda:
            return tensor.to(device)
        # On a stream of its own, the copy overlaps the step that the GPU is still working on.
        compute = torch.cuda.current_stream(device)
        with torch.cuda.stream(_copy_stream(device)):
            moved = tensor.to(device, non_blocking=True)
        compute.wait_stream(_copy_stream(device))
        moved.record_stream(compute)
        return moved


class StockPreprocessor(BatchPreprocessor):
    """Runs one of OpenMMLab's, giving it each batch in the channel order that it expects."""

    def __init__(self, stock: Any, channels: int) -> None:
        if not hasattr(stock, "_channel_conversion"):
            raise UserError(
                f"model.data_preprocessor is a {type(stock).__name__}, whose colours the teacher "
                "cannot know. Use BatchPreprocessor or SelfSupDataPreprocessor."
            )
        mean, std = (_statistics_of(stock, channels) / 255).tolist()
        super().__init__(mean, std, to_rgb=stock._channel_conversion)
        self.stock = stock

    def _convert(self, images: Tensor, is_bgr: bool, samples: Any, training: bool) -> Tensor:
        images = images if is_bgr == self.to_rgb or images.shape[1] != 3 else images.flip(1)
        return self.stock({"inputs": images, "data_samples": samples}, training)["inputs"]


def statistics_of(preprocessor: Any, channels: int) -> Statistics:
    if isinstance(preprocessor, BatchPreprocessor):
        return preprocessor.statistics
    mean, std = (_statistics_of(preprocessor, channels) / 255).round(decimals=8).tolist()
    return tuple(mean), tuple(std)


def swaps_colours(preprocessor: Any) -> bool | None:
    """Whether it reverses the channels of a pipeline's images. None if it is of an unknown kind."""
    if isinstance(preprocessor, BatchPreprocessor):
        return preprocessor.to_rgb is not False
    for name in ("_channel_conversion", "channel_conversion", "to_rgb"):  # each library has its own
        if hasattr(preprocessor, name):
            return bool(getattr(preprocessor, name))
    return None


def normalisation_mismatch(
    spec: EncoderSpec, preprocessor: Any, key: str = "model.data_preprocessor"
) -> str | None:
    """The message for a preprocessor, at `key`, that does not normalise as the encoder expects."""
    preprocessor = getattr(preprocessor, "stock", preprocessor)
    ours, wanted = isinstance(preprocessor, BatchPreprocessor), torch.tensor([spec.mean, spec.std])
    given = torch.tensor(statistics_of(preprocessor, spec.channels))
    if given.shape == wanted.shape and torch.allclose(255 * given, 255 * wanted, atol=0.01):
        return None
    rows = (wanted if ours else 255 * wanted).tolist()
    mean, std = (",".join(f"{value:g}" for value in row) for row in rows)
    return (
        "The encoder was trained with another input normalisation. Add --cfg-options "
        f"{key}.mean={mean} {key}.std={std}"
    )


def _statistics_of(stock: Any, channels: int) -> Tensor:
    """The mean and the deviation in [0, 255], (2, C), to the digits that a config has."""
    mean, std = getattr(stock, "mean", torch.zeros(1)), getattr(stock, "std", torch.ones(1))
    both = torch.stack(torch.broadcast_tensors(mean.flatten(), std.flatten()))
    both = both.expand(2, channels) if both.shape[1] == 1 else both
    return both.cpu().double().round(decimals=4)


def _as_one_tensor(inputs: Tensor | Sequence[Tensor]) -> Tensor:
    """`pseudo_collate` gives a list of images, and `MultiView` a list of batches."""
    if isinstance(inputs, Tensor):
        return inputs
    if isinstance(inputs[0], Tensor) and inputs[0].ndim == 3:
        return torch.stack(list(inputs))
    if len(inputs) > 1 or not isinstance(inputs[0], Tensor):
        raise UserError("CMTMAE takes one crop of each image. Remove MultiView from the pipeline.")
    return inputs[0]


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def is_stored_output(key: str) -> bool:
    return key.endswith("_outputs")
