"""Writes the request and the chosen sizes into a recipe's configs, in the same way for all."""

from mmengine.config import Config

from cmtmae_mm.models.preprocessor import default_statistics
from cmtmae_mm.models.teachers.names import teacher_config
from cmtmae_mm.pretraining.sizing import RunInputs, Sizing, StageLength

LOG_LINES, LONGEST_LOG_INTERVAL = 20, 20  # the fewest in a stage; in steps
MOST_MEASUREMENTS = 10  # in a stage
STEPS_A_MEASUREMENT = 200  # the fewest, since one costs about ten of mini's steps
MOMENTUM_HORIZONS = 8  # that fit into stage 2
LEAST_MOMENTUM, MOST_MOMENTUM = 0.9, 0.999


def configure_stages(first: Config, second: Config, inputs: RunInputs, sizing: Sizing) -> None:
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
    if teacher and teacher != model.target_generator.get("name"):
        model.target_generator = teacher_config(teacher)
    if inputs.channels != 3:
        model.backbone.in_channels = inputs.channels
        model.rgb_first = True
        mean, std = default_statistics(inputs.channels)
        model.data_preprocessor.update(mean=mean, std=std)
    if inputs.start:
        model.data_preprocessor.update(mean=inputs.start.mean, std=inputs.start.std)
