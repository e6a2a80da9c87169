"""One window of crops in memory, with the outputs of the teachers and the momentum encoder."""

import copy
import math
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cmtmae_mm.data.sampler import StepSampler, derive_seed
from cmtmae_mm.engine.batches import Batch, rows_in, split
from cmtmae_mm.engine.pretrain_runner import PretrainRunner
from cmtmae_mm.errors import UserError, check_share
from cmtmae_mm.models import CMTMAE
from cmtmae_mm.models.preprocessor import is_stored_output
from cmtmae_mm.models.sources import MOMENTUM, stored_key
from cmtmae_mm.models.tokens import with_class_token
from cmtmae_mm.runtime.compiling import set_compiled
from cmtmae_mm.runtime.devices import GIB, host_memory
from cmtmae_mm.runtime.workers import local_processes


class Place(NamedTuple):
    window: int
    round: int  # the first, 0, loads new crops
    position: int  # within the round
    length: int  # of each of this window's rounds


@dataclass(frozen=True)
class Windows:
    """A window is `length` steps of new crops, and `times_seen - 1` more rounds over them.

    A crop keeps its slot in the batch, and each slot is shuffled by itself. So the batches of a
    round are new mixtures, no rank needs another's crops, and any split of a step sees the same.
    """

    steps: int  # of the whole stage
    length: int
    times_seen: int
    step_size: int
    seed: int

    def place(self, step: int) -> Place:
        window, within = divmod(step, self.length * self.times_seen)
        left = self.steps - (step - within)
        length = min(self.length, math.ceil(left / self.times_seen))
        return Place(window, *divmod(within, length), length)

    @property
    def loading_steps(self) -> int:
        return math.ceil(self.steps / self.times_seen)

    def origins(self, step: int) -> np.ndarray:
        """For each slot, the position in the first round at which its crop came."""
        window, turn, position, length = self.place(step)
        if turn == 0:
            return np.full(self.step_size, position)
        generator = np.random.default_rng([self.seed, window, turn])
        return generator.random((length, self.step_size)).argsort(0)[position]


CROPS_AT_ONCE = 128
GPU_SHARE = 1 / 4  # of its memory; a larger store is kept in the host's
HOST_SHARE = 3 / 4


class RollingStore:
    """`train_cfg.store`. Each rank keeps its own crops, so nothing is shared or written.

    A window's outputs come from the momentum encoder as it was when the window began. Checkpoints
    hold that copy, and a resumed run makes the window's outputs again.

    Args:
        times_seen: How often each crop is shown.
        steps: The most steps of new crops in a window.
        gib: The most memory, summed over the ranks. It may shorten the window.
        mirror: Show each crop mirrored in every other round, with its outputs mirrored too.
        shift: Move a step's crops by up to this share of a patch, and leave the outputs in place.
    """

    def __init__(
        self,
        runner: PretrainRunner,
        sampler: StepSampler,
        times_seen: int = 4,
        steps: int = 16,
        gib: float = 32,
        mirror: bool = False,
        shift: float = 0.0,
    ) -> None:
        if not all(isinstance(count, int) and count >= 1 for count in (times_seen, steps)):
            raise UserError("train_cfg.store's times_seen and steps must be whole numbers from 1.")
        self.runner, self.model, self.slots = runner, runner.bare_model, sampler.slots
        check_share("train_cfg.store.shift", shift)
        step_gib = sampler.step_size * _crop_bytes(self.model) / GIB
        if not gib >= step_gib:
            raise UserError(
                f"The store may take {gib:g} GiB, and one step's crops need {step_gib:.3g}. "
                "Raise --store-gib or train_cfg.store.gib, or lower the batch size."
            )
        length = int(min(steps, gib / step_gib, math.ceil(sampler.steps / times_seen)))
        self.windows = Windows(sampler.steps, length, times_seen, sampler.step_size, sampler.seed)
        self.own_gib = length * step_gib / sampler.world_size
        self.momentum = copy.deepcopy(self.model.momentum_encoder)  # as when the window began
        self.mirror, self.shift = mirror, shift
        self._tensors: dict[str, list[Tensor]] = {}

    def summary(self) -> str:
        windows = self.windows
        return (
            f"Storing {windows.length * windows.step_size:,} crops at a time, each seen up to "
            f"{windows.times_seen} times, in {self.own_gib:.2g} GiB for each process"
        )

    def state_dict(self) -> dict[str, Tensor]:
        return {k: v.cpu() for k, v in self.momentum.state_dict().items()} if self.momentum else {}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        if self.momentum:
            self.momentum.load_state_dict(state)

    def begin_window(self) -> None:
        if self.momentum and self.model.momentum_encoder:
            self.momentum.reset(self.model.momentum_encoder.encoder)

    @torch.no_grad()
    def add(self, position: int, batch: Batch) -> None:
        if self.momentum and not self._tensors:  # the copy was made before that was decided
            set_compiled(self.momentum, self.momentum.encoder.layers, self.model.is_compiled)
        first = 0
        for part in split(batch, math.ceil(rows_in(batch) / CROPS_AT_ONCE)):
            rows = slice(first, first := first + rows_in(part))
            for name, values in self._outputs(part).items():
                if name not in self._tensors:
                    self._tensors[name] = list(map(self._room_for, values))
                for room, value in zip(self._tensors[name], values, strict=True):
                    room[position, rows] = value

    def batch(self, step: int) -> Batch:
        """RGB `inputs` at the student's size, and each source's outputs."""
        origins = torch.from_numpy(self.windows.origins(step)[self.slots])
        rows = origins * len(origins) + torch.arange(len(origins))
        rows = rows.to(self._tensors["inputs"][0].device, non_blocking=True)
        batch = {
            name: [each.flatten(0, 1).index_select(0, rows) for each in values]
            for name, values in self._tensors.items()
        }
        pixels = batch.pop("inputs")[0]
        if self.mirror and self.windows.place(step).round % 2:
            pixels = pixels.flip(2)
            batch = {name: self._mirrored(*outputs) for name, outputs in batch.items()}
        if self.shift:
            pixels = self._shifted(pixels, step)
        return {**batch, "inputs": pixels.permute(0, 3, 1, 2)}

    def _shifted(self, pixels: Tensor, step: int) -> Tensor:
        """So that each showing of a crop (B, height, width, C) is cut into other patches."""
        most = int(self.shift * self.model.backbone.patch_size)
        random = Random(derive_seed(self.windows.seed, step))
        for axis in (1, 2):
            last = pixels.shape[axis] - 1
            places = torch.arange(last + 1, device=pixels.device)
            moved = places + random.randint(-most, most)
            reflected = last - (last - moved.abs()).abs()
            pixels = pixels.index_select(axis, reflected)
        return pixels

    def _mirrored(self, attention: Tensor, features: Tensor) -> list[Tensor]:
        patches = torch.arange(attention.shape[-1], device=attention.device)
        order = patches.view(self.model.backbone.grid).flip(1).flatten()
        return [attention.index_select(2, order), features.index_select(1, with_class_token(order))]

    def _outputs(self, batch: Batch) -> dict[str, list[Tensor]]:
        model, preprocessor = self.model, self.model.data_preprocessor
        data = preprocessor(batch, True)
        crops = model.crops(data["inputs"])
        images = preprocessor.normalise.undo(crops.for_student)
        pixels = (255 * images).round().clamp(0, 255).byte()
        outputs = {"inputs": [pixels.permute(0, 2, 3, 1)]}
        with self.runner.optim_wrapper.optim_context(model):
            stored = {key: data[key] for key in filter(is_stored_output, data)}
            seen = {name: model.ask(name, crops, **stored) for name in model.teachers}
            if self.momentum:
                seen[MOMENTUM] = self.momentum(preprocessor.normalise(pixels))
            for name, output in seen.items():
                one_head = model.masker.to_map(output.attention)[:, None]
                outputs[stored_key(name)] = [one_head, output.all_features().half()]
        return outputs

    def _room_for(self, value: Tensor) -> Tensor:
        shape = self.windows.length, len(self.slots), *value.shape[1:]
        memory = value.is_cuda and torch.cuda.get_device_properties(value.device).total_memory
        fits = self.own_gib * GIB <= GPU_SHARE * memory
        if not fits and self.own_gib * GIB * local_processes() > HOST_SHARE * host_memory():
            raise UserError(
                f"The store needs {self.own_gib:.3g} GiB for each process, which this machine "
                "lacks. Lower --store-gib or train_cfg.store.gib."
            )
        return value.new_empty(shape, device=value.device if fits else "cpu")


def _crop_bytes(model: CMTMAE) -> int:
    """Pixels in uint8, and for each network a map in fp32 and features in fp16."""
    patches = math.prod(model.backbone.grid)
    widths = [source.width for source in model.sources.values()]
    outputs = sum(4 * patches + 2 * (1 + patches) * width for width in widths)
    return model.backbone.in_channels * math.prod(model.backbone.img_size) + outputs
