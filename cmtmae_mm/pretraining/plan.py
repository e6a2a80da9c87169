"""From a request to the configs of both stages, and a summary of them for the user."""

import math
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mmengine.config import Config

from cmtmae_mm.data.ranges import files_for_training
from cmtmae_mm.data.sources.files import sample_photos
from cmtmae_mm.data.sources.listing import Listing, list_images
from cmtmae_mm.data.sources.photos import gather_photos
from cmtmae_mm.image_options import ImageOptions
from cmtmae_mm.labels.class_folders import has_class_folders
from cmtmae_mm.pretraining.recipes import FittedRecipe, choose_recipe
from cmtmae_mm.pretraining.request import PretrainRequest
from cmtmae_mm.pretraining.sizing import RunInputs, choose_size
from cmtmae_mm.runtime.devices import device_name
from cmtmae_mm.runtime.workers import loader_workers
from cmtmae_mm.weights.encoder_file import read_encoder
from cmtmae_mm.weights.spec import EncoderSpec
from cmtmae_mm.weights.starts import widened_spec

SMALL_FOLDER = 50_000  # images, below which a public start usually does better


class PretrainPlan(NamedTuple):
    stages: list[Config]
    summary: str
    recipe: str
    listing: Listing | None  # the sample photos have none


def plan(request: PretrainRequest, work_dir: Path) -> PretrainPlan:
    """Reads the start, lists the images, and has the recipe fit its configs to them."""
    request.check()
    start = read_encoder(request.init).spec.as_standard(channels=None) if request.init else None
    recipe = choose_recipe(request, start)

    options, listing = _list_images(request, start)
    image_count = len(listing.files if listing else sample_photos())
    # Only the files show how many bands `all` stands for.
    resolved = listing.files.reading if listing and options.bands else options
    inputs = RunInputs(
        request=request,
        size=choose_size(request, start, image_count),
        start=widened_spec(start, resolved.channels) if start else None,
        image_count=image_count,
        image_options=options,
        channels=resolved.channels,
        work_dir=work_dir,
    )
    fitted = recipe.fit(inputs)

    facts = _describe_run(inputs, recipe.name, fitted) | _notes(inputs, fitted, resolved)
    summary = "\n".join(f"{label:<9} {text}" for label, text in facts.items())
    return PretrainPlan(fitted.stages, summary, recipe.name, listing)


def _list_images(
    request: PretrainRequest, start: EncoderSpec | None
) -> tuple[ImageOptions, Listing | None]:
    """Returns the image options for the configs, and the images as they are read with those."""
    options = _inherited_options(start).overridden(request.reading)
    if not request.images:
        return options, None
    listing = list_images(request.images, request.exclude, options)
    if options.range and not request.reading.range:  # it is the start's, which may not suit them
        suited = files_for_training(listing.files, listing.files.reading, ImageOptions()).reading
        if suited.range != options.range:
            options = replace(options, range=None)
            listing = list_images(request.images, request.exclude, options)
    return options, listing


def _inherited_options(start: EncoderSpec | None) -> ImageOptions:
    """Returns the start's bands, and its range if that is a pair of numbers and not a rule."""
    if not start:
        return ImageOptions()
    has_fixed_range = isinstance(start.reading.range, tuple)
    return ImageOptions(
        bands=start.reading.bands, range=start.reading.range if has_fixed_range else None
    )


def _describe_run(inputs: RunInputs, recipe: str, fitted: FittedRecipe) -> dict[str, str]:
    request, sizing = inputs.request, fitted.sizing
    height, width = sizing.backbone["img_size"]
    momentum = fitted.stages[1].model.momentum_encoder.momentum
    facts = {
        "Model": f"{request.init or inputs.size.name} at {height}x{width} px, {recipe} recipe",
        "Device": f"{request.devices} x {device_name()}, {sizing.precision}, "
        f"{loader_workers(request.devices)} loader workers each",
        "Batch": f"{sizing.batch} images a step, accumulation {sizing.accumulation}",
        "Length": f"{sizing.epochs:g} epochs of {sizing.images:,} images, "
        f"as stages of {sizing.stage1.steps:,} and {sizing.stage2.steps:,} steps",
        "Schedule": f"warm-up {sizing.stage1.warmup:.0%} and {sizing.stage2.warmup:.0%} "
        f"of the stages, momentum {momentum}",
    }
    reuse = _describe_reuse(fitted)
    if reuse:
        facts["Crops"] = reuse
    return facts


def _describe_reuse(fitted: FittedRecipe) -> str | None:
    """Says how the crops are shown more than once, if they are."""
    config, sizing = fitted.stages[0], fitted.sizing
    fixed_crops = config.train_dataloader.dataset.crops_per_image
    if fixed_crops:
        return f"{fixed_crops} fixed for each image, so the teacher's outputs are reused"
    if "store" not in config.train_cfg:
        return None
    times_seen = config.train_cfg.store.times_seen
    stages = sizing.stage1, sizing.stage2
    crops = sizing.batch * sum(math.ceil(stage.steps / times_seen) for stage in stages)
    text = f"{crops:,} in all, each seen up to {times_seen} times"
    if crops < 2 * sizing.images:
        text += "; some images are not seen"
    return text


def _notes(inputs: RunInputs, fitted: FittedRecipe, options: ImageOptions) -> dict[str, str]:
    """Returns what the user may not expect of the run."""
    request, notes = inputs.request, {}
    if fitted.sizing.images < inputs.image_count:
        notes["Images"] = (
            f"evenly spaced among the {inputs.image_count:,}; with --epochs, all are used"
        )
    if request.val and not has_class_folders(gather_photos(request.val, request.exclude)):
        notes["Held out"] = (
            "--val gives no k-NN, since its images are not in two or more class folders"
        )
    if request.images and not request.init and inputs.image_count < SMALL_FOLDER:
        notes["Hint"] = "a folder this small usually does better with --init facebook/dinov2-small"
    if options.channels != 3:
        first_three = ", ".join(map(str, options.bands[:3]))
        notes["Bands"] = (
            f"{options.channels}; an RGB teacher sees {first_three} as red, green and blue"
        )
    return notes
