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
FEWEST_SAVES = 10  # in a run that counts iterations
FINEST_SCALE = 56  # mmdet's default
BLOCK_KEYS = ("out_indices", "global_blocks")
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
    config: str  # the shipped one; `{}` stands for `b` or `l`
    mini_config: str
    data: str  # its folder in --data
    is_dense: bool = False


BENCHMARKS = {
    "linear": Benchmark("linear_vit-{}_in1k", "linear_vit-mini_imagenette", "imagenet"),
    "finetune": Benchmark("finetune_vit-{}_in1k", "finetune_vit-mini_imagenette", "imagenet"),
    "detect": Benchmark("mask-rcnn_vit-{}_coco", "mask-rcnn_vit-mini_coco", "coco", is_dense=True),
    "segment": Benchmark(
        "upernet_vit-{}_ade20k",
        "upernet_vit-mini_ade20k",
        "ade/ADEChallengeData2016",
        is_dense=True,
    ),
}


class Template(NamedTuple):
    """The encoder that a shipped config is written for."""

    name: str
    width: int
    depth: int


MINI_TEMPLATE = Template("mini", width=192, depth=4)
BASE_TEMPLATE = Template("b", width=768, depth=12)
LARGE_TEMPLATE = Template("l", width=1024, depth=24)


def benchmark_config(
    task: str, encoder: str, spec: EncoderSpec, data: Path, devices: int
) -> Config:
    """Returns the nearest shipped config, fitted to the encoder. It has no work folder yet."""
    benchmark = BENCHMARKS[task]
    root = data / benchmark.data
    template = _nearest_template(spec)
    is_mini = template is MINI_TEMPLATE
    name = benchmark.mini_config if is_mini else benchmark.config.format(template.name)
    config = load_config(CONFIGS / f"benchmarks/{name}.py", {"data_root": str(root)})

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

    if not is_mini:
        _keep_batch(config, devices)
    if "max_iters" in config.train_cfg:
        longest_interval = math.ceil(config.train_cfg.max_iters / FEWEST_SAVES)
        checkpoint_hook = config.default_hooks.checkpoint
        checkpoint_hook.interval = min(checkpoint_hook.interval, longest_interval)
    return config


def _nearest_template(spec: EncoderSpec) -> Template:
    if spec.depth <= MINI_TEMPLATE.depth:
        return MINI_TEMPLATE
    return LARGE_TEMPLATE if spec.width >= LARGE_TEMPLATE.width else BASE_TEMPLATE


def _keep_grid(config: Config, factor: float) -> None:
    """Scales every length in pixels, so that another patch size gives as many patches."""
    if factor == 1:
        return
    for section in sections(config.model):
        if "featmap_strides" in section:
            section.setdefault("finest_scale", FINEST_SCALE)
    loaders = [config[key] for key in config if key.endswith("_dataloader")]
    parts = [config.model, *loaders]
    _change_numbers(parts, PIXEL_KEYS, lambda pixels: round(pixels * factor))
    _change_numbers(parts, STRIDE_KEYS, lambda stride: stride * factor)


def _fit_architecture(model: Any, spec: EncoderSpec, template: Template) -> None:
    def block_at_same_depth(block: int) -> int:
        return math.ceil((block + 1) * spec.depth / template.depth) - 1

    def encoders_width(width: int) -> int:
        return spec.width if width == template.width else width

    model.backbone.update(arch=spec.arch(), patch_size=spec.patch_size)
    _change_numbers(model.backbone, BLOCK_KEYS, block_at_same_depth)
    _change_numbers(model, WIDTH_KEYS, encoders_width)


def _change_numbers(part: Any, keys: tuple[str, ...], change: Callable[[Any], Any]) -> None:
    """Changes each number under these keys, at any depth."""
    for section in sections(part):
        for key in section.keys() & set(keys):
            value = section[key]
            if isinstance(value, list | tuple):
                section[key] = type(value)(map(change, value))
            else:
                section[key] = change(value)


def _keep_batch(config: Config, devices: int) -> None:
    """Makes up the published batch by accumulation, whose parts mmengine counts as iterations."""
    batch_size = config.train_dataloader.batch_size
    planned_accumulation = config.optim_wrapper.get("accumulative_counts", 1)
    images_per_step = PLANNED_DEVICES * batch_size * planned_accumulation
    options = split_batch(images_per_step, devices, batch_size)
    if not options:
        raise UserError(
            f"A benchmark takes {images_per_step} images a step, which --devices must divide."
        )
    config.merge_from_dict(options)
    if "max_iters" in config.train_cfg:
        for key in ("max_iters", "val_interval"):
            steps = config.train_cfg[key] // planned_accumulation
            config.train_cfg[key] = steps * config.optim_wrapper.accumulative_counts
