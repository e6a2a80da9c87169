"""Runs a fine-tuned model on photos of any size."""

import copy
import math
import time
from collections.abc import Iterator, Sequence
from functools import partial
from operator import truediv
from typing import Any

import numpy as np
import torch
from mmengine.config import ConfigDict
from mmengine.dataset import Compose, pseudo_collate
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODELS, DefaultScope

from cmtmae_mm.compat.installs import require
from cmtmae_mm.data.decode import Source, measure, read_whole
from cmtmae_mm.data.loading import load_batches
from cmtmae_mm.data.pipelines import sections, type_name
from cmtmae_mm.downstream.class_folders import as_bgr
from cmtmae_mm.downstream.scores.thresholds import Threshold
from cmtmae_mm.downstream.tasks import KINDS, task_of
from cmtmae_mm.downstream.tasks.base import DenseTask, Prediction
from cmtmae_mm.downstream.tiling.windows import OFF, Tile, Window, checked_tile, windows
from cmtmae_mm.errors import UserError, some
from cmtmae_mm.runtime.devices import best_device
from cmtmae_mm.runtime.progress import Progress
from cmtmae_mm.weights.model_file import TaskModel
from cmtmae_mm.weights.spec import ImageLoadOptions
from cmtmae_mm.weights.strict import load_strictly

# Larger photos are reduced first, since a model gives several planes of the photo's size.
MOST_PIXELS, MOST_VALUES = 2**22, 2**27
LONGEST = 32  # a photo that is longer than this, for its width, is stretched
TILES_SHOWN_AFTER = 5  # seconds
INPUT_BYTES = 2**20  # a guess at a model's input
# A registry calls any dotted name that it is given, and this config comes from a file.
SHARED_TYPES = {
    *("CMTMAEViT", "WindowedViT", "TimmBackbone", "SimplePyramid", "LN2d", "GN", "BN", "SyncBN"),
    *("CrossEntropyLoss", "Resize", "ResizeBands", "BandsPreprocessor"),
}
KNOWN_TYPES = SHARED_TYPES.union(*({*task.models, *task.types} for task in KINDS.values()))


class Predictor:
    """`tile` is a height and width in the photo, or `off`; by default it is the model's."""

    def __init__(
        self,
        saved: TaskModel,
        trusted: bool = False,
        tile: Tile = None,
        threshold: Threshold = None,
    ) -> None:
        if not (task := task_of(saved.model)):
            raise UserError(f"{saved.source} is no fine-tuned model of a task that `predict` has.")
        self.saved, self.task, self.scope = saved, task(saved.classes, threshold), task.scope
        self.task.codes = (saved.mask_values or {}).get("codes")
        given = checked_tile(tile, task.is_dense)
        self.tile = None if given == OFF else given or saved.tile
        self._reading, self.seconds = saved.reading, 0.0  # the time spent in the model
        require(self.scope)
        self.steps = [step for step in saved.pipeline if not type_name(step).startswith("Load")]
        kinds = {
            str(part["type"]) for part in sections([saved.model, self.steps]) if "type" in part
        }
        unknown = {kind for kind in kinds if kind.removeprefix("mmpretrain.") not in KNOWN_TYPES}
        if unknown and not trusted:
            raise UserError(
                f"{saved.source} names {some(unknown)}, which no shipped config has. "
                f"Run it with its config in {self.scope}'s own inferencer."
            )
        with DefaultScope.overwrite_default_scope(self.scope):
            self.model = revert_sync_batchnorm(MODELS.build(ConfigDict(saved.model))).eval()
            self.pipeline = Compose(self.steps)
        load_strictly(self.model, saved.state, saved.source)

    @property
    def reading(self) -> ImageLoadOptions:
        return self._reading

    @reading.setter
    def reading(self, reading: ImageLoadOptions) -> None:
        if reading.channels != (own := self.saved.reading.channels):
            raise UserError(f"The model takes {own} bands, and --bands gives {reading.channels}.")
        self._reading = reading

    def with_reading(self, reading: ImageLoadOptions) -> "Predictor":
        """A predictor that shares this one's model, so that each thread can have its own."""
        other = copy.copy(self)
        other.reading = reading
        return other

    def on_device(self) -> "Predictor":
        self.model.to(best_device())
        return self

    def predictions(self, paths: Sequence[Source]) -> Iterator[Prediction]:
        """In order. A damaged photo is named and left out."""
        load = partial(self.load, paths)
        batches = load_batches(load, len(paths), self.batch_size, INPUT_BYTES, forks=not self.tile)
        with Progress(desc="Predicting", total=len(paths)) as progress:
            for photos in batches:
                yield from self.run(list(photos.values()))
                progress.update(len(photos))

    @property
    def batch_size(self) -> int:
        return 1 if self.task.is_dense else 16

    def load(self, paths: Sequence[Source], at: int) -> Prediction:
        """Its sample is still the model's input, or None if it takes tiles."""
        width, height, _ = measure(paths[at], decode=False)
        share = math.sqrt(min(MOST_PIXELS, MOST_VALUES // self.task.planes) / (width * height))
        least = max(width, height) / LONGEST  # or the model's own resize would leave no row
        if self.tile:
            share = (
                max(map(truediv, self.saved.spec.image_size, self.tile)) if self.saved.spec else 1
            )
            least = min(least, max(self.tile) / LONGEST)
        rows, columns = (math.ceil(min(1, share) * max(side, least)) for side in (height, width))
        photo = read_whole(paths[at], (rows, columns), self.reading).numpy()
        return Prediction(at, (width, height), photo, None if self.tile else self._input(photo))

    @torch.no_grad()
    def run(self, photos: list[Prediction]) -> list[Prediction]:
        start = time.perf_counter()
        samples = (
            list(map(self._in_tiles, photos))
            if self.tile
            else self._step([p.sample for p in photos])
        )
        self.seconds += time.perf_counter() - start
        return [
            p._replace(sample=self.task.decide(s)) for p, s in zip(photos, samples, strict=True)
        ]

    def _input(self, photo: np.ndarray) -> dict:
        shape = {"img_shape": photo.shape[:2], "ori_shape": photo.shape[:2]}
        return self.pipeline({"img": as_bgr(photo), "img_path": None, **shape})

    def _step(self, inputs: list[dict]) -> list:
        return [sample.cpu() for sample in self.model.test_step(pseudo_collate(inputs))]

    def _in_tiles(self, loaded: Prediction) -> Any:
        assert isinstance(self.task, DenseTask) and self.tile
        photo, share = loaded.photo, min(1, loaded.photo.shape[1] / loaded.size[0])
        rows = windows(photo.shape[:2], (round(share * self.tile[0]), round(share * self.tile[1])))
        with Progress(desc="Tiles", total=sum(map(len, rows)), delay=TILES_SHOWN_AFTER) as progress:

            def run(tile: Window) -> Any:
                progress.update()
                return self._step([self._input(tile.of(photo))])[0]

            return self.task.stitch(rows, run)
