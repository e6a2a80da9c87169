"""A benchmark config, fitted to an encoder and to the number of devices."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from mmengine.config import Config

from cmtmae_mm.data.pipelines import sections
from cmtmae_mm.engine.config import CONFIGS, load_config
from cmtmae_mm.engine.settings import split_batch
from cmtmae_mm.errors import UserError
from cmtmae_mm.weights.spec import EncoderSpec

PLANNED_DEVICES = 8  # of the ViT-B and ViT-L configs
SAVES = 10  # at least, in a run that counts iterations
FINEST_SCALE = 56  # mmdet's default
WIDTH_KEYS = ("in_channels", "embed_dim", "input_features")
PIXEL_KEYS = (
    "img_size",
    "scale",
    "crop_size",
    "size",
    "stride",
    "size_divisor",
    "pad_size_divisor",
)
STRIDE_KEYS = ("strides", "featmap_strides", "finest_scale")


class Benchmark(NamedTuple):
    config: str  # the start of its configs' names
    data: str  # its folder in --data
    is_dense: bool = False


BENCHMARKS = {
    "linear": Benchmark("linear", "imagenet"),
    "finetune": Benchmark("finetune", "imagenet"),
    "detect": Benchmark("mask-rcnn", "coco", is_dense=True),
    "segment": Benchmark("upernet", "ade/ADEChallengeData2016", is_dense=True),
}


class Template(NamedTuple):
    """The encoder that a shipped config is written for."""

    name: str
    width: int
    depth: int


MINI, BASE, LARGE = Template("mini", 192, 4), Template("b", 768, 12), Template("l", 1024, 24)


def template_for(spec: EncoderSpec) -> Template:
    if spec.depth <= MINI.depth:
        return MINI
    return LARGE if spec.width >= LARGE.width else BASE


def benchmark_config(
    task: str, encoder: str, spec: EncoderSpec, data: Path, devices: int
) -> Config:
    """Still without a work folder."""
    benchmark, template = BENCHMARKS[task], template_for(spec)
    names = CONFIGS.glob(f"benchmarks/{benchmark.config}_vit-{template.name}_*.py")
    (file,) = (name for name in names if "overfit" not in name.name)
    root = data / benchmark.data
    if not root.is_dir():
        raise UserError(f"There is no {root}, which {task} needs. Add it, or choose other --tasks.")
    config = load_config(file, {"data_root": str(root)})
    backbone = config.model.backbone
    if task == "segment" and spec.depth < len(backbone.out_indices):
        raise UserError(
            f"segment reads four blocks, and {encoder} has fewer. Choose other --tasks."
        )
    if task == "linear" and not spec.variant.class_token:
        backbone.out_type = "avg_featmap"
    if benchmark.is_dense or backbone.img_size % spec.patch_size:
        _keep_grid(config, spec.patch_size / backbone.patch_size)
    _fit_architecture(config.model, spec, template)
    backbone.init_cfg.checkpoint = encoder
    config.model.data_preprocessor.update(spec.stock_statistics)
    if template is not MINI:
        _keep_batch(config, devices)
    if "max_iters" in config.train_cfg:
        saving = config.default_hooks.checkpoint
        saving.interval = min(saving.interval, math.ceil(config.train_cfg.max_iters / SAVES))
    return config


def _fit_architecture(model: Any, spec: EncoderSpec, template: Template) -> None:
    def same_place(block: int) -> int:
        return math.ceil((block + 1) * spec.depth / template.depth) - 1

    def same_width(width: int) -> int:
        return spec.width if width == template.width else width

    model.backbone.update(arch=spec.arch(), patch_size=spec.patch_size)
    _change(model.backbone, ("out_indices", "global_blocks"), same_place)
    _change(model, WIDTH_KEYS, same_width)


def _keep_grid(config: Config, factor: float) -> None:
    """Scales every length in pixels, so that another patch size gives as many patches."""
    if factor != 1:
        for section in sections(config.model):
            if "featmap_strides" in section:
                section.setdefault("finest_scale", FINEST_SCALE)
        parts = [config.model, *(config[key] for key in config if key.endswith("_dataloader"))]
        _change(parts, PIXEL_KEYS, lambda pixels: round(pixels * factor))
        _change(parts, STRIDE_KEYS, lambda stride: stride * factor)


def _change(part: Any, keys: tuple[str, ...], change: Callable[[Any], Any]) -> None:
    """Changes each number under these keys, at any depth."""
    for section in sections(part):
        for key in section.keys() & set(keys):
            value = section[key]
            is_several = isinstance(value, list | tuple)
            section[key] = type(value)(map(change, value)) if is_several else change(value)


def _keep_batch(config: Config, devices: int) -> None:
    """Accumulation makes up the published batch. mmengine counts its parts as iterations."""
    size = config.train_dataloader.batch_size
    planned = config.optim_wrapper.get("accumulative_counts", 1)
    images = PLANNED_DEVICES * size * planned
    options = split_batch(images, devices, size)
    if not options:
        raise UserError(f"A benchmark takes {images} images a step, which --devices must divide.")
    config.merge_from_dict(options)
    if "max_iters" in config.train_cfg:
        for key in ("max_iters", "val_interval"):
            steps = config.train_cfg[key] // planned
            config.train_cfg[key] = steps * config.optim_wrapper.accumulative_counts
