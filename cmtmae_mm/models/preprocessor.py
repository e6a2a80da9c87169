"""Making batches normalised RGB on the device, and telling what another preprocessor does."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from mmengine.model import BaseDataPreprocessor
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from cmtmae_mm.errors import UserError
from cmtmae_mm.weights.spec import IMAGENET_MEAN, IMAGENET_STD, EncoderSpec

STORED_SUFFIX = "_outputs"  # of a batch's keys for a source's stored outputs


class Statistics(NamedTuple):
    """The mean and the deviation of each channel, for values in [0, 1]."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


def default_statistics(channels: int) -> Statistics:
    if channels == 3:
        return Statistics(IMAGENET_MEAN, IMAGENET_STD)
    return Statistics(mean=(0.5,) * channels, std=(0.5,) * channels)


class Normalise(nn.Module):
    """Turns values in [0, `peak`] into a network's input. `mean` and `std` are for [0, 1]."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float], peak: int = 255) -> None:
        super().__init__()
        self.peak = peak
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        expected, channels = len(self.mean), images.shape[-3]
        is_grey_for_rgb = expected == 3 and channels == 1
        if channels != expected and not is_grey_for_rgb:
            raise UserError(
                f"The model takes {expected} channels, and the images have {channels}. Choose as "
                "many with --bands. `pretrain` and `finetune` widen an RGB encoder."
            )
        # (images / peak - mean) / std, in one kernel
        return torch.addcmul(-self.mean / self.std, images, 1 / (self.peak * self.std))

    def undo(self, images: Tensor) -> Tensor:
        """Returns normalised images to [0, 1]."""
        return torch.addcmul(self.mean, images, self.std)


@MODELS.register_module()
class BatchPreprocessor(BaseDataPreprocessor):
    """Takes `inputs` from 0 to 255, (B, C, height, width), and any stored outputs.

    A batch with `data_samples` is an OpenMMLab pipeline's, and so BGR if it has three channels.
    One without is RGB.

    Args:
        mean, std: One for each channel, for values in [0, 1].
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
        self.statistics = Statistics(tuple(mean), tuple(std))
        self.normalise = Normalise(mean, std).to(self.device)

    def forward(self, data: dict[str, Any], training: bool = False) -> dict[str, Any]:
        images = self._to_device(_as_one_tensor(data["inputs"]))
        samples = data.get("data_samples")
        is_bgr = samples is not None and self.to_rgb is not False and images.shape[1] == 3
        inputs = self._normalised_rgb(images, is_bgr, samples, training)
        batch = {"inputs": inputs, "data_samples": samples}
        for key in filter(is_stored_output, data):
            batch[key] = [self._to_device(tensor) for tensor in data[key]]
        return batch

    def _normalised_rgb(self, images: Tensor, is_bgr: bool, samples: Any, training: bool) -> Tensor:
        return self.normalise(images.flip(1) if is_bgr else images)

    def _to_device(self, tensor: Tensor) -> Tensor:
        device = self.normalise.mean.device
        if device.type != "cuda" or tensor.is_cuda:
            return tensor.to(device)
        # On a stream of its own, the copy overlaps the step that the GPU is still working on.
        compute_stream = torch.cuda.current_stream(device)
        copy_stream = _copy_stream(device)
        with torch.cuda.stream(copy_stream):
            moved = tensor.to(device, non_blocking=True)
        compute_stream.wait_stream(copy_stream)
        moved.record_stream(compute_stream)
        return moved


def is_stored_output(key: str) -> bool:
    return key.endswith(STORED_SUFFIX)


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


class StockPreprocessor(BatchPreprocessor):
    """Runs one of OpenMMLab's, giving it each batch in the channel order that it expects."""

    def __init__(self, stock: Any, channels: int) -> None:
        if not hasattr(stock, "_channel_conversion"):
            raise UserError(
                f"model.data_preprocessor is a {type(stock).__name__}, whose colours the teacher "
                "cannot know. Use BatchPreprocessor or SelfSupDataPreprocessor."
            )
        mean, std = _stock_mean_and_std(stock, channels).tolist()
        super().__init__(mean, std, to_rgb=stock._channel_conversion)
        self.stock = stock

    def _normalised_rgb(self, images: Tensor, is_bgr: bool, samples: Any, training: bool) -> Tensor:
        expects_bgr = self.to_rgb
        if images.shape[1] == 3 and is_bgr != expects_bgr:
            images = images.flip(1)
        return self.stock({"inputs": images, "data_samples": samples}, training)["inputs"]


def statistics_of(preprocessor: Any, channels: int) -> Statistics:
    """Returns the normalisation of our preprocessor or of one of OpenMMLab's."""
    if isinstance(preprocessor, BatchPreprocessor):
        return preprocessor.statistics
    mean, std = _stock_mean_and_std(preprocessor, channels).round(decimals=8).tolist()
    return Statistics(tuple(mean), tuple(std))


def _stock_mean_and_std(stock: Any, channels: int) -> Tensor:
    """Returns them as (2, C) for values in [0, 1], from the digits that a config has for 255."""
    mean = getattr(stock, "mean", torch.zeros(1)).flatten()
    std = getattr(stock, "std", torch.ones(1)).flatten()
    mean_and_std = torch.stack(torch.broadcast_tensors(mean, std))
    if mean_and_std.shape[1] == 1:
        mean_and_std = mean_and_std.expand(2, channels)
    return mean_and_std.cpu().double().round(decimals=4) / 255


def adopt_statistics(preprocessor: Any, spec: EncoderSpec) -> None:
    """Makes our preprocessor, or one of OpenMMLab's, normalise as the encoder expects."""
    if isinstance(preprocessor, BatchPreprocessor):
        preprocessor.set_statistics(spec.mean, spec.std)
    stock = getattr(preprocessor, "stock", preprocessor)
    if hasattr(stock, "mean"):
        device = stock.mean.device
        stock.mean = 255 * torch.tensor(spec.mean, device=device).view(-1, 1, 1)
        stock.std = 255 * torch.tensor(spec.std, device=device).view(-1, 1, 1)


def normalisation_mismatch(
    spec: EncoderSpec, preprocessor: Any, key: str = "model.data_preprocessor"
) -> str | None:
    """Returns a message if the preprocessor at `key` does not normalise as the encoder expects."""
    preprocessor = getattr(preprocessor, "stock", preprocessor)
    expected = torch.tensor([spec.mean, spec.std])
    actual = torch.tensor(statistics_of(preprocessor, spec.channels))
    if actual.shape == expected.shape and torch.allclose(255 * actual, 255 * expected, atol=0.01):
        return None
    peak = 1 if isinstance(preprocessor, BatchPreprocessor) else 255
    mean, std = (peak * expected).tolist()
    return (
        "The encoder was trained with another input normalisation. Add --cfg-options "
        f"{key}.mean={_as_option(mean)} {key}.std={_as_option(std)}"
    )


def _as_option(values: Sequence[float]) -> str:
    return ",".join(f"{value:g}" for value in values)


def swaps_colours(preprocessor: Any) -> bool | None:
    """Returns whether it reverses a pipeline's channels, or None if it is of an unknown kind."""
    if isinstance(preprocessor, BatchPreprocessor):
        return preprocessor.to_rgb is not False
    for name in ("_channel_conversion", "channel_conversion", "to_rgb"):  # each library has its own
        if hasattr(preprocessor, name):
            return bool(getattr(preprocessor, name))
    return None
