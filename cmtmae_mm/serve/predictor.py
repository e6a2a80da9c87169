"""Runs a fine-tuned model on photos of any size.

A photo is loaded, goes through the network whole or in tiles, and then has the thresholds applied.
"""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from mmengine.config import ConfigDict
from mmengine.dataset import Compose, pseudo_collate
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODELS, DefaultScope

from cmtmae_mm.compat.installs import require
from cmtmae_mm.data.decode import AS_STORED, Source, measure, read_whole
from cmtmae_mm.data.loading import load_batches
from cmtmae_mm.data.pipelines import sections, type_name
from cmtmae_mm.data.ranges import reading_for_predicting
from cmtmae_mm.errors import UserError, some
from cmtmae_mm.image_options import ImageOptions
from cmtmae_mm.labels.stock import as_bgr
from cmtmae_mm.runtime.console import Progress, warn
from cmtmae_mm.runtime.devices import best_device
from cmtmae_mm.serve.scenes import SceneProbe, is_far_larger, may_be_scene
from cmtmae_mm.tasks import all_tasks, task_of
from cmtmae_mm.tasks.base import Task
from cmtmae_mm.tasks.predictions import Prediction, Threshold
from cmtmae_mm.tasks.tiles import Findings, HeightWidth, Rectangle, Tiler, tile_rows
from cmtmae_mm.weights.model_file import TaskModel
from cmtmae_mm.weights.strict import load_strictly

# Larger photos are reduced first, since a model gives several planes of the photo's size.
MOST_PIXELS, MOST_VALUES = 2**22, 2**27
MOST_ELONGATED = 32  # a longer photo is stretched, or the model's own resize would leave no row
INPUT_BYTES = 2**20  # a guess at a model's input
TILES_SHOWN_AFTER = 5  # seconds
# The types that a model file of any task may name.
SHARED_TYPES = (
    "BN",
    "BandsPreprocessor",
    "CMTMAEPyramid",
    "CMTMAEViT",
    "CrossEntropyLoss",
    "GN",
    "LN2d",
    "Resize",
    "ResizeBands",
    "SimplePyramid",
    "SyncBN",
    "TimmBackbone",
    "WindowedViT",
)


class LoadedPhoto(NamedTuple):
    number: int  # among those given
    source: Source
    size: tuple[int, int]  # the file's width and height
    pixels: np.ndarray  # RGB or more bands, perhaps reduced
    inputs: dict | None  # for the network, unless that takes tiles

    def with_prediction(self, data_sample: Any) -> Prediction:
        return Prediction(self.number, self.size, self.pixels, data_sample)


@dataclass(frozen=True)
class Predictor:
    """A model with the settings under which it predicts. Its copies share the network."""

    saved: TaskModel
    task: Task
    network: Any
    pipeline: Compose
    options: ImageOptions  # the user's
    reading: ImageOptions  # the model's, with those in their place
    keeps_probabilities: bool = False  # of a tiled photo's pixels, which only scores need

    @classmethod
    def of(
        cls,
        saved: TaskModel,
        options: ImageOptions = AS_STORED,
        *,
        threshold: Threshold = None,
        trusted: bool = False,
    ) -> "Predictor":
        """Builds the model on the CPU. Unless it is `trusted`, it may name only known types."""
        task_class = task_of(saved.model)
        if not task_class:
            raise UserError(f"{saved.source} is no fine-tuned model of a task that `predict` has.")
        task = task_class.of_model(saved, threshold)
        task.check_options(options)

        require(task.scope)
        steps = [step for step in saved.pipeline if not type_name(step).startswith("Load")]
        if not trusted:
            _check_types(saved, steps, task.scope)
        with DefaultScope.overwrite_default_scope(task.scope):
            network = revert_sync_batchnorm(MODELS.build(ConfigDict(saved.model))).eval()
            pipeline = Compose(steps)
        load_strictly(network, saved.state, saved.source)
        return cls(saved, task, network, pipeline, options, saved.reading.overridden(options))

    def on_device(self) -> "Predictor":
        self.network.to(best_device())
        return self

    @property
    def tile(self) -> HeightWidth | None:
        return self.reading.tile_size

    @property
    def looks_for_scenes(self) -> bool:
        """A model without tiles still takes a wide scene in them, unless the user says `off`."""
        return self.task.tiler is not None and self.reading.tile is None

    def for_photos(self, sources: Sequence[Source]) -> "Predictor":
        """Returns a copy that reads these photos as in training, or as the user's options say."""
        trained = self.saved.reading
        reading = reading_for_predicting(sources, trained, self.options)
        if reading.channels != trained.channels:
            raise UserError(
                f"The model takes {trained.channels} bands, and --bands gives {reading.channels}."
            )
        return replace(self, reading=reading)

    # The way of a photo.

    def predictions(self, sources: Sequence[Source]) -> Iterator[Prediction]:
        """Yields a prediction for each photo, in order. A damaged photo is named and left out."""
        batches = load_batches(
            lambda number: self.load(number, sources[number]),
            len(sources),
            self.task.photos_at_once,
            INPUT_BYTES,
            forks=not self.tile,
        )
        with Progress(desc="Predicting", total=len(sources)) as progress:
            for batch in batches:
                yield from self.predict(list(batch.values()))
                progress.update(len(batch))

    def load(self, number: int, source: Source) -> LoadedPhoto:
        width, height, _ = measure(source, decode=False)
        pixels = read_whole(source, self._reduced_size(height, width), self.reading).numpy()
        inputs = None if self.tile else self._inputs(pixels)
        return LoadedPhoto(number, source, (width, height), pixels, inputs)

    @torch.no_grad()
    def predict(self, photos: list[LoadedPhoto]) -> list[Prediction]:
        start = time.perf_counter()
        if self.tile:
            predictions = [self._in_tiles(photo) for photo in photos]
        else:
            predictions = self._whole(photos)
        if self.looks_for_scenes:
            predictions = list(map(self._second_look, photos, predictions))
        seconds = (time.perf_counter() - start) / len(photos)
        return [
            undecided._replace(data_sample=self.task.decide(undecided.data_sample), seconds=seconds)
            for undecided in predictions
        ]

    def _whole(self, photos: list[LoadedPhoto]) -> list[Prediction]:
        data_samples = self._run([photo.inputs for photo in photos])
        return list(map(LoadedPhoto.with_prediction, photos, data_samples))

    def _in_tiles(self, photo: LoadedPhoto) -> Prediction:
        rows = self._tile_rows(photo)
        stitcher = self._tiler.stitcher(rows, self.task.thresholds, self.keeps_probabilities)
        for tile in Progress(list(chain(*rows)), desc="Tiles", delay=TILES_SHOWN_AFTER):
            stitcher.add(tile, self._run_tile(photo, tile))
        return photo.with_prediction(stitcher.finish())

    def _second_look(self, photo: LoadedPhoto, whole: Prediction) -> Prediction:
        """Predicts in tiles instead, if the photo turns out to be a wide scene."""
        trained_sizes = self.saved.photo_sizes
        if not trained_sizes:
            self._hint_at_tiles(whole)
            return whole
        if not is_far_larger(photo.size, trained_sizes["largest"]):
            return whole

        height, width = trained_sizes["median"]
        fact = "Some photos are far larger than those of training"
        option = f"--tile {height}x{width}"
        findings = self._tiler.findings(whole.data_sample, whole.photo.shape[:2])
        if may_be_scene(photo.size, trained_sizes["largest"], findings):
            tiled = replace(self, reading=replace(self.reading, tile=(height, width)))
            scene = tiled.load(photo.number, photo.source)
            if tiled._tiles_see_more(scene, SceneProbe(findings, tiled._tile_rows(scene))):
                warn(f"{fact}, and are taken as with {option}. --tile off takes them whole.")
                return tiled._in_tiles(scene)
        warn(f"{fact}, and are taken whole. If they show a wider scene, give {option}.")
        return whole

    def _tiles_see_more(self, scene: LoadedPhoto, probe: SceneProbe) -> bool:
        def findings_in(tile: Rectangle) -> Findings:
            return self._tiler.findings(self._run_tile(scene, tile), (tile.height, tile.width))

        checked = probe.tile_to_check
        if checked and probe.was_smeared(checked, findings_in(checked)):
            return True
        for tile in probe.tiles:
            probe.add(tile, findings_in(tile))
            if probe.has_seen_enough:
                break
        return probe.tiles_see_more()

    def _hint_at_tiles(self, whole: Prediction) -> None:
        """Warns on behalf of a model that does not record how large its training photos were."""
        input_size = self.saved.input_size
        if not input_size or not is_far_larger(whole.size, input_size):
            return
        if not self._tiler.findings(whole.data_sample, whole.photo.shape[:2]).sureness:
            warn(
                "Nothing was found in a photo far larger than the model's input. If it is far "
                "larger than those of training too, give their size as --tile."
            )

    # Its steps.

    def _reduced_size(self, height: int, width: int) -> HeightWidth:
        """Returns the size at which a photo is decoded."""
        shortest = max(height, width) / MOST_ELONGATED
        input_size = self.saved.input_size
        if self.tile:
            shortest = min(shortest, max(self.tile) / MOST_ELONGATED)
            share = float(np.divide(input_size, self.tile).max()) if input_size else 1
        else:
            most_pixels = min(MOST_PIXELS, MOST_VALUES // self.task.planes)
            if input_size:  # the network loses none of the detail that it was trained on
                most_pixels = max(most_pixels, math.prod(input_size))
            share = math.sqrt(most_pixels / (height * width))
        share = min(1, share)
        return math.ceil(share * max(height, shortest)), math.ceil(share * max(width, shortest))

    def _inputs(self, pixels: np.ndarray) -> dict:
        shape = pixels.shape[:2]
        return self.pipeline(
            {"img": as_bgr(pixels), "img_path": None, "img_shape": shape, "ori_shape": shape}
        )

    def _run(self, inputs: list) -> list:
        return [data_sample.cpu() for data_sample in self.network.test_step(pseudo_collate(inputs))]

    def _run_tile(self, photo: LoadedPhoto, tile: Rectangle) -> Any:
        return self._run([self._inputs(tile.of(photo.pixels))])[0]

    def _tile_rows(self, photo: LoadedPhoto) -> list[list[Rectangle]]:
        """Returns the tiles in the pixels that were decoded, which may be fewer than the file's."""
        assert self.tile
        height, width = photo.pixels.shape[:2]
        share = min(1, width / photo.size[0])
        return tile_rows(
            (height, width), (round(share * self.tile[0]), round(share * self.tile[1]))
        )

    @property
    def _tiler(self) -> Tiler:
        assert self.task.tiler
        return self.task.tiler


def _check_types(saved: TaskModel, steps: list[dict], scope: str) -> None:
    """A registry calls any dotted name that it is given, and this config comes from a file."""
    known = set(SHARED_TYPES)
    for task in all_tasks():
        known.update(task.known_by, task.other_types)
    named = {str(part["type"]) for part in sections([saved.model, steps]) if "type" in part}
    unknown = {name for name in named if name.removeprefix("mmpretrain.") not in known}
    if unknown:
        raise UserError(
            f"{saved.source} names {some(unknown)}, which no shipped config has. "
            f"Run it with its config in {scope}'s own inferencer."
        )
