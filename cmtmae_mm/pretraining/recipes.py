"""The recipes of `cmtmae pretrain`: paper, fast and adapt.

A recipe's settings are in its configs. Its class here has those that depend on the images and the
machine. A new recipe is a subclass of `PretrainRecipe`, named in `RECIPES` here and in `cli/`.
"""

import math
import shutil
from typing import ClassVar, NamedTuple, cast

import torch
from mmengine.config import Config

from cmtmae_mm.engine.config import CONFIGS, load_config
from cmtmae_mm.errors import UserError, check_choice
from cmtmae_mm.models.architecture import chosen_grid
from cmtmae_mm.models.preprocessor import default_statistics
from cmtmae_mm.models.teachers.pretrained import teacher_config
from cmtmae_mm.pretraining.request import PretrainRequest
from cmtmae_mm.pretraining.sizing import (
    SIZES,
    ModelSize,
    RecipeDefaults,
    RunInputs,
    Sizing,
    StageLength,
    size_run,
    usual_batch,
)
from cmtmae_mm.runtime.devices import GIB, host_memory
from cmtmae_mm.weights.positions import Grid
from cmtmae_mm.weights.spec import EncoderSpec

MOST_TIMES_SEEN = 16  # of one crop; more crops gained nothing in a trial on 1,000 photos
MOST_EPOCHS = 100  # of adapting
LOG_LINES, LONGEST_LOG_INTERVAL = 20, 20  # the fewest in a stage; in steps
MOST_MEASUREMENTS = 10  # in a stage
STEPS_A_MEASUREMENT = 200  # the fewest, since one costs about ten of mini's steps
MOMENTUM_HORIZONS = 8  # that fit into stage 2
LEAST_MOMENTUM, MOST_MOMENTUM = 0.9, 0.999


class FittedRecipe(NamedTuple):
    stages: list[Config]
    sizing: Sizing


class PretrainRecipe:
    """Gives both stages' configs. A subclass replaces any of the four methods after `fit`."""

    name: ClassVar[str]

    def fit(self, inputs: RunInputs) -> FittedRecipe:
        """Returns the recipe's configs, fitted to these inputs and to this machine."""
        first, second = (self.config(inputs.size, stage) for stage in (1, 2))
        sizing = size_run(inputs, self.defaults(inputs), first, second)
        _configure_stages(first, second, inputs, sizing)
        for config in (first, second):
            self.adjust(config, inputs, sizing)
        return FittedRecipe([first, second], sizing)

    def check(self, request: PretrainRequest) -> None:
        """Refuses a request that the recipe cannot follow."""
        if request.store_gib:
            raise UserError(f"--store-gib is the fast recipe's, and this run takes {self.name}.")

    def config(self, size: ModelSize, stage: int) -> Config:
        """Returns a stage's config before it is fitted."""
        return load_config(CONFIGS / f"cmtmae_vit-{size.tag}_stage{stage}.py")

    def defaults(self, inputs: RunInputs) -> RecipeDefaults:
        """Returns the student, the batch and the length that hold unless the request has others."""
        return RecipeDefaults(
            student=inputs.start,
            batch=usual_batch(inputs),
            crops_seen=inputs.size.crops_seen,
            most_images=inputs.image_count,
        )

    def adjust(self, config: Config, inputs: RunInputs, sizing: Sizing) -> None:
        """Fits the settings that only this recipe has."""


class PaperRecipe(PretrainRecipe):
    """The paper's method, as in configs/cmtmae_vit-*_stage*.py."""

    name = "paper"


class FastRecipe(PretrainRecipe):
    """Shows each crop several times, under further losses and Muon: configs/_base_/fast.py."""

    name = "fast"
    MINI_CROPS_SEEN = 64_000
    MINI_WARMUP_STEPS = 10

    def check(self, request: PretrainRequest) -> None:
        """Takes any request."""

    def config(self, size: ModelSize, stage: int) -> Config:
        return load_config(CONFIGS / f"cmtmae_vit-{size.tag}_fast_stage{stage}.py")

    def defaults(self, inputs: RunInputs) -> RecipeDefaults:
        usual = super().defaults(inputs)
        if inputs.size != SIZES["mini"]:
            return usual
        return usual._replace(
            crops_seen=self.MINI_CROPS_SEEN, fewest_warmup_steps=self.MINI_WARMUP_STEPS
        )

    def adjust(self, config: Config, inputs: RunInputs, sizing: Sizing) -> None:
        store = config.train_cfg.store
        half_of_memory = round(host_memory() / 2 / GIB, 1)
        store.gib = inputs.request.store_gib or min(store.gib, half_of_memory)
        if inputs.size == SIZES["mini"]:
            # Its teacher costs many steps, so two crops of each image are enough for a long run.
            times_seen = min(MOST_TIMES_SEEN, int(sizing.epochs / 2))
            store.times_seen = max(store.times_seen, times_seen)


class AdaptRecipe(PretrainRecipe):
    """Continues briefly from trained weights, which also teach: configs/_base_/adapt.py."""

    name = "adapt"
    BATCH = 32  # on each device
    STEPS_TO_FULL_RATE = 10
    GPU_CROPS_SEEN = 40_000
    # A CPU's figures are for DINOv2-small on 8 x 8 patches. A costlier student gets less.
    CPU_SIDE = 8  # in patches
    CPU_CROPS_SEEN = 10_000
    CPU_IMAGES = 2_000  # with more, the teacher's pass over them takes most of the time
    CPU_WORK = 12 * 384**2 * CPU_SIDE**2
    USUAL_TEACHER_GRID = (16, 16)  # the most that any teacher is known to have seen
    WIDEST_TEACHER = 768  # of the default ones
    MOST_STORE_BYTES = 20 * GIB

    def check(self, request: PretrainRequest) -> None:
        if not request.init:
            raise UserError("--recipe adapt continues from trained weights. Add --init ENCODER.")
        super().check(request)

    def config(self, size: ModelSize, stage: int) -> Config:
        config = super().config(size, stage)
        config.merge_from_dict(Config.fromfile(CONFIGS / "_base_/adapt.py").adapt)
        return config

    def defaults(self, inputs: RunInputs) -> RecipeDefaults:
        start = cast(EncoderSpec, inputs.start)
        student = start.on_grid(self._student_grid(start, inputs.request.image_size))
        if torch.cuda.is_available():
            crops_seen: float = self.GPU_CROPS_SEEN
            most_images = self.GPU_CROPS_SEEN
        else:
            work = student.depth * student.width**2 * math.prod(student.grid)
            speed = min(1, self.CPU_WORK / work)
            crops_seen = self.CPU_CROPS_SEEN * speed
            most_images = max(self.BATCH, round(self.CPU_IMAGES * speed))
        return RecipeDefaults(
            student=student,
            batch=self.BATCH * inputs.request.devices,
            crops_seen=crops_seen,
            most_images=most_images,
            most_epochs=MOST_EPOCHS,
            fewest_warmup_steps=0,  # `adjust` lowers a short run's rate instead
        )

    def adjust(self, config: Config, inputs: RunInputs, sizing: Sizing) -> None:
        self._set_teacher(config, inputs, sizing.grid)
        config.train_dataloader.dataset.crops_per_image = self._fixed_crops(inputs, sizing)
        # AdamW's first steps move every weight by the whole learning rate.
        warmup_steps = max(1, sizing.stage1.warmup * sizing.stage1.steps)
        config.optim_wrapper.optimizer.lr *= min(1, warmup_steps / self.STEPS_TO_FULL_RATE)
        if not torch.cuda.is_available():  # measuring would take as long as training
            config.default_hooks.monitor.update(images=32, knn_images=256)
            config.default_hooks.checkpoint.minutes = 2

    def _student_grid(self, start: EncoderSpec, image_size: list[int] | None) -> Grid:
        """A CPU halves the sides of a start that is too large for it, or shrinks them further."""
        if image_size:
            return chosen_grid(image_size, start.patch_size)
        if torch.cuda.is_available() or max(start.grid) <= self.CPU_SIDE:
            return start.grid
        share = min(1 / 2, self.CPU_SIDE / max(start.grid))
        rows, columns = start.grid
        return max(1, round(share * rows)), max(1, round(share * columns))

    def _set_teacher(self, config: Config, inputs: RunInputs, student_grid: Grid) -> None:
        """The teacher sees twice the student's resolution, if it was trained that large."""
        trained_grid = self.USUAL_TEACHER_GRID
        if not inputs.request.teacher:
            config.model.target_generator = {"type": "ViTTeacher", "name": inputs.request.init}
            trained_grid = cast(EncoderSpec, inputs.start).position_grid
        can_double = 4 * math.prod(student_grid) <= math.prod(trained_grid)
        config.model.target_generator.scale = 2 if can_double else 1

    def _fixed_crops(self, inputs: RunInputs, sizing: Sizing) -> int | None:
        """Returns how many crops to fix for each image, if storing the teacher's outputs pays."""
        crops_seen = (sizing.stage1.steps + sizing.stage2.steps) * sizing.batch
        if crops_seen < 2 * sizing.images:
            return None
        crops_per_image = max(1, crops_seen // sizing.images // MOST_TIMES_SEEN)
        crop_bytes = (1 + math.prod(sizing.grid)) * self.WIDEST_TEACHER * 2  # in fp16
        room = min(self.MOST_STORE_BYTES, shutil.disk_usage(inputs.work_dir).free // 2)
        return crops_per_image if sizing.images * crops_per_image * crop_bytes <= room else None


RECIPES = {recipe.name: recipe for recipe in (PaperRecipe(), FastRecipe(), AdaptRecipe())}


def choose_recipe(request: PretrainRequest, start: EncoderSpec | None) -> PretrainRecipe:
    """Returns the recipe that was asked for, or else adapt for public weights, or else fast."""
    is_public = start is not None and start.variant.family
    name = request.recipe or (AdaptRecipe.name if is_public else FastRecipe.name)
    check_choice("--recipe", name, RECIPES)
    recipe = RECIPES[name]
    recipe.check(request)
    return recipe


def _configure_stages(first: Config, second: Config, inputs: RunInputs, sizing: Sizing) -> None:
    """Changes the two configs in place."""
    request = inputs.request
    for config, length in ((first, sizing.stage1), (second, sizing.stage2)):
        config.randomness.seed = request.seed
        config.optim_wrapper.precision = request.precision or "auto"
        config.optim_wrapper.accumulative_counts = sizing.accumulation
        config.train_dataloader.batch_size = sizing.batch // request.devices // sizing.accumulation
        _set_length(config, length)
        _set_images(config, inputs, sizing)
        _set_model(config, inputs, sizing)
    if inputs.start:
        first.model.backbone.init_cfg = {"type": "Pretrained", "checkpoint": request.init}
    first.default_hooks.progress.later_steps = sizing.stage2.steps
    second.model.momentum_encoder.momentum = momentum_for(sizing.stage2.steps)


def momentum_for(steps: int) -> float:
    """Returns the momentum whose average reaches back over an eighth of these steps."""
    momentum = 1 - MOMENTUM_HORIZONS / steps
    return round(min(MOST_MOMENTUM, max(LEAST_MOMENTUM, momentum)), 4)


def _set_length(config: Config, length: StageLength) -> None:
    config.train_cfg.max_epochs = length.epochs
    config.param_scheduler.warmup = length.warmup
    config.train_cfg.log_interval = max(1, min(LONGEST_LOG_INTERVAL, length.steps // LOG_LINES))
    measurements = min(MOST_MEASUREMENTS, length.steps // STEPS_A_MEASUREMENT)
    config.default_hooks.monitor.times = max(1, measurements)


def _set_images(config: Config, inputs: RunInputs, sizing: Sizing) -> None:
    request, options = inputs.request, inputs.image_options
    dataset, monitor = config.train_dataloader.dataset, config.default_hooks.monitor
    config.data_root = dataset.data_root = request.images
    dataset.crops_per_image = None
    monitor.val_root = request.val
    if request.exclude:
        dataset.exclude = monitor.exclude = request.exclude
    if options.bands:
        dataset.bands = options.bands
    if options.range:
        dataset.range = options.range
    if sizing.images < inputs.image_count:
        dataset.max_images = sizing.images


def _set_model(config: Config, inputs: RunInputs, sizing: Sizing) -> None:
    model, teacher = config.model, inputs.request.teacher
    model.backbone.update(sizing.backbone)
    # The config's own teacher keeps the settings that were tuned for it, such as its scale.
    if teacher and teacher != model.target_generator.get("name"):
        model.target_generator = teacher_config(teacher)
    if inputs.channels != 3:
        model.backbone.in_channels = inputs.channels
        model.rgb_first = True
        mean, std = default_statistics(inputs.channels)
        model.data_preprocessor.update(mean=mean, std=std)
    if inputs.start:
        model.data_preprocessor.update(mean=inputs.start.mean, std=inputs.start.std)
