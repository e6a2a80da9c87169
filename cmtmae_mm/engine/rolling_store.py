"""Keeps a stretch of crops in memory with the frozen networks' outputs, and shows each often.

A *cycle* is the life of one such stretch. Its first *round* loads the crops, and each later round
shows them again in another order.
"""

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
from cmtmae_mm.engine.step_runner import StepRunner
from cmtmae_mm.errors import UserError, check_share
from cmtmae_mm.models import CMTMAE
from cmtmae_mm.models.preprocessor import is_stored_output
from cmtmae_mm.models.sources import MOMENTUM, stored_key
from cmtmae_mm.models.tokens import with_class_token
from cmtmae_mm.runtime.compiling import set_compiled
from cmtmae_mm.runtime.devices import GIB, host_memory
from cmtmae_mm.runtime.workers import local_processes

CROPS_PER_FROZEN_PASS = 128
GPU_SHARE = 1 / 4  # of its memory; a larger store is kept in the host's
HOST_SHARE = 3 / 4


class StepPlace(NamedTuple):
    cycle: int
    round: int  # the first, 0, loads new crops
    position: int  # within the round
    round_steps: int  # in this cycle; the last cycle's rounds may be shorter


@dataclass(frozen=True)
class Cycles:
    """Divides a stage into cycles of `times_seen` rounds, each of `round_steps` steps.

    A crop keeps its slot in the batch, and each slot is shuffled by itself. So the batches of a
    round are new mixtures, no rank needs another's crops, and any split of a step sees the same.
    """

    steps: int  # of the whole stage
    round_steps: int
    times_seen: int
    step_size: int
    seed: int

    @property
    def loading_steps(self) -> int:
        """How many steps of the stage load new crops."""
        return math.ceil(self.steps / self.times_seen)

    def place(self, step: int) -> StepPlace:
        cycle_steps = self.round_steps * self.times_seen
        cycle, step_in_cycle = divmod(step, cycle_steps)
        steps_left = self.steps - cycle * cycle_steps
        round_steps = min(self.round_steps, math.ceil(steps_left / self.times_seen))
        round_number, position = divmod(step_in_cycle, round_steps)
        return StepPlace(cycle, round_number, position, round_steps)

    def origins(self, step: int) -> np.ndarray:
        """Returns, for each slot, the position in the first round at which its crop came."""
        place = self.place(step)
        if place.round == 0:
            return np.full(self.step_size, place.position)
        generator = np.random.default_rng([self.seed, place.cycle, place.round])
        orders = generator.random((place.round_steps, self.step_size)).argsort(0)
        return orders[place.position]


class RollingStore:
    """`train_cfg.store`. Each rank keeps its own crops, so nothing is shared or written.

    A cycle's outputs come from the momentum encoder as it was when the cycle began. Checkpoints
    hold that copy, and a resumed run makes the cycle's outputs again.

    Args:
        times_seen: How often each crop is shown.
        steps: The most steps of new crops in a cycle.
        gib: The most memory, summed over the ranks. It may shorten the cycle.
        mirror: Show each crop mirrored in every other round, with its outputs mirrored too.
        shift: Move a step's crops by up to this share of a patch, and leave the outputs in place.
    """

    def __init__(
        self,
        runner: StepRunner,
        sampler: StepSampler,
        times_seen: int = 4,
        steps: int = 16,
        gib: float = 32,
        mirror: bool = False,
        shift: float = 0.0,
    ) -> None:
        if not all(isinstance(count, int) and count >= 1 for count in (times_seen, steps)):
            raise UserError("train_cfg.store's times_seen and steps must be whole numbers from 1.")
        check_share("train_cfg.store.shift", shift)
        self.runner = runner
        self.model = runner.bare_model
        self.slots = sampler.slots
        self.mirror = mirror
        self.shift = shift

        step_gib = sampler.step_size * _crop_bytes(self.model) / GIB
        if not gib >= step_gib:
            raise UserError(
                f"The store may take {gib:g} GiB, and one step's crops need {step_gib:.3g}. "
                "Raise --store-gib or train_cfg.store.gib, or lower the batch size."
            )
        round_steps = int(min(steps, gib / step_gib, math.ceil(sampler.steps / times_seen)))
        self.cycles = Cycles(
            steps=sampler.steps,
            round_steps=round_steps,
            times_seen=times_seen,
            step_size=sampler.step_size,
            seed=sampler.seed,
        )
        self.gib_per_rank = round_steps * step_gib / sampler.world_size
        self.momentum = copy.deepcopy(self.model.momentum_encoder)  # as when the cycle began
        # Under a batch's keys. Each tensor is (position, slot, ...).
        self._tensors: dict[str, list[Tensor]] = {}

    def summary(self) -> str:
        cycles = self.cycles
        return (
            f"Storing {cycles.round_steps * cycles.step_size:,} crops at a time, each seen up to "
            f"{cycles.times_seen} times, in {self.gib_per_rank:.2g} GiB for each process"
        )

    def state_dict(self) -> dict[str, Tensor]:
        if not self.momentum:
            return {}
        return {name: tensor.cpu() for name, tensor in self.momentum.state_dict().items()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        if self.momentum:
            self.momentum.load_state_dict(state)

    # Filling.

    def begin_cycle(self) -> None:
        if self.momentum and self.model.momentum_encoder:
            self.momentum.reset(self.model.momentum_encoder.encoder)

    @torch.no_grad()
    def add(self, position: int, batch: Batch) -> None:
        """Stores a step's new crops at this position of the first round, with their outputs."""
        if self.momentum and not self._tensors:  # the copy was made before compiling was decided
            set_compiled(self.momentum, self.momentum.encoder.layers, self.model.is_compiled)
        first_slot = 0
        for part in split(batch, math.ceil(rows_in(batch) / CROPS_PER_FROZEN_PASS)):
            slots = slice(first_slot, first_slot + rows_in(part))
            for key, tensors in self._to_store(part).items():
                if key not in self._tensors:
                    self._tensors[key] = [self._room_for(tensor) for tensor in tensors]
                for room, tensor in zip(self._tensors[key], tensors, strict=True):
                    room[position, slots] = tensor
            first_slot = slots.stop

    def _to_store(self, batch: Batch) -> dict[str, list[Tensor]]:
        """Returns the pixels (B, height, width, C), and each frozen network's map and features."""
        model, preprocessor = self.model, self.model.data_preprocessor
        data = preprocessor(batch, True)
        crops = model.crops(data["inputs"])
        images = preprocessor.normalise.undo(crops.for_student)
        pixels = (255 * images).round().clamp(0, 255).byte()
        tensors = {"inputs": [pixels.permute(0, 2, 3, 1)]}
        from_disk = {key: data[key] for key in filter(is_stored_output, data)}
        with self.runner.optim_wrapper.optim_context(model):
            outputs = {name: model.ask(name, crops, **from_disk) for name in model.teachers}
            if self.momentum:
                outputs[MOMENTUM] = self.momentum(preprocessor.normalise(pixels))
            for name, output in outputs.items():
                one_head = model.masker.to_map(output.attention)[:, None]
                tensors[stored_key(name)] = [one_head, output.all_features().half()]
        return tensors

    def _room_for(self, tensor: Tensor) -> Tensor:
        """Returns a round's room for such rows: on their GPU if the store fits, else the host."""
        shape = (self.cycles.round_steps, len(self.slots), *tensor.shape[1:])
        store_bytes = self.gib_per_rank * GIB
        if tensor.is_cuda:
            gpu_bytes = torch.cuda.get_device_properties(tensor.device).total_memory
            if store_bytes <= GPU_SHARE * gpu_bytes:
                return tensor.new_empty(shape)
        if store_bytes * local_processes() > HOST_SHARE * host_memory():
            raise UserError(
                f"The store needs {self.gib_per_rank:.3g} GiB for each process, which this machine "
                "lacks. Lower --store-gib or train_cfg.store.gib."
            )
        return tensor.new_empty(shape, device="cpu")

    # Showing.

    def batch(self, step: int) -> Batch:
        """Returns a step's RGB `inputs` at the student's size, and each source's outputs."""
        positions = torch.from_numpy(self.cycles.origins(step)[self.slots])
        rows = positions * len(self.slots) + torch.arange(len(self.slots))
        rows = rows.to(self._tensors["inputs"][0].device, non_blocking=True)
        outputs = {}
        for key, rooms in self._tensors.items():
            outputs[key] = [room.flatten(0, 1).index_select(0, rows) for room in rooms]
        (pixels,) = outputs.pop("inputs")
        if self.mirror and self.cycles.place(step).round % 2:
            pixels = pixels.flip(2)
            outputs = {key: self._mirrored(*tensors) for key, tensors in outputs.items()}
        if self.shift:
            pixels = self._shifted(pixels, step)
        return {**outputs, "inputs": pixels.permute(0, 3, 1, 2)}

    def _mirrored(self, attention: Tensor, features: Tensor) -> list[Tensor]:
        patches = torch.arange(attention.shape[-1], device=attention.device)
        order = patches.view(self.model.backbone.grid).flip(1).flatten()
        return [attention.index_select(2, order), features.index_select(1, with_class_token(order))]

    def _shifted(self, pixels: Tensor, step: int) -> Tensor:
        """Moves the crops (B, height, width, C), so that each showing is cut into other patches."""
        most_pixels = int(self.shift * self.model.backbone.patch_size)
        generator = Random(derive_seed(self.cycles.seed, step))
        for axis in (1, 2):
            last = pixels.shape[axis] - 1
            offset = generator.randint(-most_pixels, most_pixels)
            moved = torch.arange(last + 1, device=pixels.device) + offset
            reflected_at_edges = last - (last - moved.abs()).abs()
            pixels = pixels.index_select(axis, reflected_at_edges)
        return pixels


def _crop_bytes(model: CMTMAE) -> int:
    """Returns the size of a crop in uint8, with each network's map in fp32 and features in fp16."""
    patches = math.prod(model.backbone.grid)
    widths = [source.width for source in model.sources.values()]
    output_bytes = sum(4 * patches + 2 * (1 + patches) * width for width in widths)
    return model.backbone.in_channels * math.prod(model.backbone.img_size) + output_bytes
