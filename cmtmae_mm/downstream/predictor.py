"""Runs a fine-tuned model on photos of any size."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from mmengine.config import ConfigDict
from mmengine.dataset import Compose, pseudo_collate
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODELS, DefaultScope

from cmtmae_mm.compat.installs import require
from cmtmae_mm.data.decode import Source, measure, read_whole
from cmtmae_mm.data.loading import load_batches
from cmtmae_mm.data.pipelines import sections, type_name
from cmtmae_mm.downstream.tasks import TASKS, task_of
from cmtmae_mm.downstream.tasks.base import Prediction
from cmtmae_mm.errors import UserError, some
from cmtmae_mm.runtime.progress import Progress
from cmtmae_mm.weights.model_file import TaskModel
from cmtmae_mm.weights.spec import ImageLoadOptions
from cmtmae_mm.weights.strict import load_strictly

# Larger photos are reduced first, since a model gives several planes of the photo's size.
MOST_PIXELS, MOST_VALUES = 2**22, 2**27
LONGEST = 32  # a photo that is longer than this, for its width, is stretched
INPUT_BYTES = 2**20  # a guess at a model's input
# A registry calls any dotted name that it is given, and this config comes from a file.
SHARED_TYPES = {
    *("CMTMAEViT", "WindowedViT", "SimplePyramid", "LN2d", "GN", "BN", "SyncBN"),
    *("CrossEntropyLoss", "Resize"),
}
KNOWN_TYPES = SHARED_TYPES.union(*({*task.models, *task.types} for task in TASKS.values()))


class Predictor:
    def __init__(self, saved: TaskModel, trusted: bool = False) -> None:
        if not (task := task_of(saved.model)):
            raise UserError(f"{saved.source} is no fine-tuned model of a task that `predict` has.")
        self.saved, self.task, self.scope = saved, task(saved.classes), task.scope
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

    @torch.no_grad()
    def predictions(
        self, paths: Sequence[Source], reading: ImageLoadOptions | None = None
    ) -> Iterator[Prediction]:
        """In order. A damaged photo is named and left out."""
        most_pixels = min(MOST_PIXELS, MOST_VALUES // self.task.planes)
        load = partial(_load, paths, self.pipeline, most_pixels, reading or self.saved.reading)
        batches = load_batches(load, len(paths), 1 if self.task.is_dense else 16, INPUT_BYTES)
        with Progress(desc="Predicting", total=len(paths)) as progress:
            for photos in (list(batch.values()) for batch in batches):
                samples = self.model.test_step(pseudo_collate([each.sample for each in photos]))
                for each, sample in zip(photos, samples, strict=True):
                    yield each._replace(sample=sample.cpu())
                progress.update(len(photos))


def _load(
    paths: Sequence[Source], pipeline: Compose, most_pixels: int, reading: ImageLoadOptions, at: int
) -> Prediction:
    """Its sample is still the model's input."""
    width, height, _ = measure(paths[at], decode=False)
    share = min(1, math.sqrt(most_pixels / (width * height)))
    least = max(width, height) / LONGEST  # or the model's own resize would leave no row
    shape = math.ceil(share * max(height, least)), math.ceil(share * max(width, least))
    photo = read_whole(paths[at], shape, reading).numpy()
    loaded = {"img": photo[..., ::-1].copy(), "img_shape": shape, "ori_shape": shape}
    return Prediction(at, (width, height), photo, pipeline(loaded | {"img_path": None}))
