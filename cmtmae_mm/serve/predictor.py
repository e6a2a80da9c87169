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
from cmtmae_mm.errors import UserError, some
from cmtmae_mm.image_options import ImageOptions
from cmtmae_mm.labels.stock import as_bgr
from cmtmae_mm.runtime.console import Progress, warn
from cmtmae_mm.runtime.devices import best_device
from cmtmae_mm.serve.scenes import (
    BEYOND_DOUBT,
    findings_in,
    is_far_larger,
    may_be_scene,
    tiles_see_more,
)
from cmtmae_mm.tasks import KINDS, task_of
from cmtmae_mm.tasks.base import DenseTask, Prediction
from cmtmae_mm.tasks.scores import Threshold
from cmtmae_mm.tasks.tiles import OFF, Tile, Window, checked_tile, windows
from cmtmae_mm.weights.model_file import TaskModel
from cmtmae_mm.weights.strict import load_strictly

# Larger photos are reduced first, since a model gives several planes of the photo's size.
MOST_PIXELS, MOST_VALUES = 2**22, 2**27
LONGEST = 32  # a photo that is longer than this, for its width, is stretched
TILES_SHOWN_AFTER = 5  # seconds
INPUT_BYTES = 2**20  # a guess at a model's input
# A registry calls any dotted name that it is given, and this config comes from a file.
SHARED_TYPES = {
    *("CMTMAEViT", "WindowedViT", "TimmBackbone", "SimplePyramid", "LN2d", "GN", "BN", "SyncBN"),
    *("CrossEntropyLoss", "Resize", "ResizeBands", "BandsPreprocessor", "CMTMAEPyramid"),
}
KNOWN_TYPES = SHARED_TYPES.union(*({*task.models, *task.types} for task in KINDS.values()))


class Predictor:
    """`tile` is a height and width in the photo, or `off`.

    By default it is the model's. A model without tiles still takes a wide scene in them.
    """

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
        self._tiles_scenes = task.is_dense and not (given or saved.tile)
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
    def reading(self) -> ImageOptions:
        return self._reading

    @reading.setter
    def reading(self, reading: ImageOptions) -> None:
        if reading.channels != (own := self.saved.reading.channels):
            raise UserError(f"The model takes {own} bands, and --bands gives {reading.channels}.")
        self._reading = reading

    def with_reading(self, reading: ImageOptions) -> "Predictor":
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
                yield from self.run(paths, list(photos.values()))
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
            input_size = self.saved.input_size
            share = max(map(truediv, input_size, self.tile)) if input_size else 1
            least = min(least, max(self.tile) / LONGEST)
        rows, columns = (math.ceil(min(1, share) * max(side, least)) for side in (height, width))
        photo = read_whole(paths[at], (rows, columns), self.reading).numpy()
        return Prediction(at, (width, height), photo, None if self.tile else self._input(photo))

    @torch.no_grad()
    def run(self, paths: Sequence[Source], photos: list[Prediction]) -> list[Prediction]:
        """The predictions for what `load` gave of these paths."""
        start = time.perf_counter()
        if self.tile:
            samples = list(map(self._in_tiles, photos))
        else:
            samples = self._step([photo.sample for photo in photos])
        done = [p._replace(sample=sample) for p, sample in zip(photos, samples, strict=True)]
        if self._tiles_scenes:
            done = [self._whole_or_tiled(paths, whole) for whole in done]
        self.seconds += time.perf_counter() - start
        return [each._replace(sample=self.task.decide(each.sample)) for each in done]

    def _input(self, photo: np.ndarray) -> dict:
        shape = {"img_shape": photo.shape[:2], "ori_shape": photo.shape[:2]}
        return self.pipeline({"img": as_bgr(photo), "img_path": None, **shape})

    def _step(self, inputs: list[dict]) -> list:
        return [sample.cpu() for sample in self.model.test_step(pseudo_collate(inputs))]

    def _whole_or_tiled(self, paths: Sequence[Source], whole: Prediction) -> Prediction:
        """Takes a second look at a photo that is far larger than any of training."""
        sizes = self.saved.photo_sizes
        if not sizes:
            self._hint_at_tiles(whole)
        if not sizes or not is_far_larger(whole.size, sizes["largest"]):
            return whole
        height, width = sizes["median"]
        fact, option = (
            "Some photos are far larger than those of training",
            f"--tile {height}x{width}",
        )
        findings = findings_in(whole.sample, whole.photo.shape[:2])
        if may_be_scene(whole.size, sizes["largest"]) and findings.sureness < BEYOND_DOUBT:
            tiler = copy.copy(self)
            tiler.tile = height, width
            scene = tiler.load(paths, whole.number)
            if tiles_see_more(findings, tiler._windows(scene), partial(self._run_tile, scene)):
                warn(f"{fact}, and are taken as with {option}. --tile off takes them whole.")
                return scene._replace(sample=tiler._in_tiles(scene))
        warn(f"{fact}, and are taken whole. If they show a wider scene, give {option}.")
        return whole

    def _hint_at_tiles(self, whole: Prediction) -> None:
        """For a model that does not record how large its training photos were."""
        if not self.saved.input_size or not is_far_larger(whole.size, self.saved.input_size):
            return
        if not findings_in(whole.sample, whole.photo.shape[:2]).sureness:
            warn(
                "Nothing was found in a photo far larger than the model's input. If it is far "
                "larger than those of training too, give their size as --tile."
            )

    def _windows(self, loaded: Prediction) -> list[list[Window]]:
        assert self.tile
        share = min(1, loaded.photo.shape[1] / loaded.size[0])
        tile = round(share * self.tile[0]), round(share * self.tile[1])
        return windows(loaded.photo.shape[:2], tile)

    def _run_tile(self, loaded: Prediction, tile: Window) -> Any:
        return self._step([self._input(tile.of(loaded.photo))])[0]

    def _in_tiles(self, loaded: Prediction) -> Any:
        assert isinstance(self.task, DenseTask)
        rows = self._windows(loaded)
        with Progress(desc="Tiles", total=sum(map(len, rows)), delay=TILES_SHOWN_AFTER) as progress:

            def run(tile: Window) -> Any:
                progress.update()
                return self._run_tile(loaded, tile)

            return self.task.stitch(rows, run)
