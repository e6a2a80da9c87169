"""The training contenders: whole optimiser steps at ViT-B/16 and 224 px."""

import math
from collections.abc import Callable, Iterator
from itertools import repeat
from types import SimpleNamespace
from typing import Any

import torch
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.optim import build_optim_wrapper
from mmengine.registry import init_default_scope
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from bench.plain import PlainStage2, normalise
from bench.setting import Setting, Work, repeated
from cmtmae_mm.data.sampler import StepSampler
from cmtmae_mm.engine.config import load_config
from cmtmae_mm.engine.launch import build_runner
from cmtmae_mm.engine.rolling_store import RollingStore
from cmtmae_mm.runtime.devices import best_device, has_bf16, keep_freed_memory
from cmtmae_mm.weights.spec import IMAGENET_MEAN, IMAGENET_STD

# The baselines.


def plain(setting: Setting) -> Work:
    model = PlainStage2(setting.teacher, backbone={"arch": "b"}, decoder={})
    optimiser_step = _adamw_step(model, loss_of=model, batch_size=setting.batch_size)

    def step() -> None:
        optimiser_step()
        model.update_momentum_encoder()

    return repeated(step)


def stock_mae(setting: Setting) -> Work:
    loss = {"type": "PixelReconstructionLoss", "criterion": "L2"}
    return _stock(
        setting,
        type="MAE",
        backbone={"type": "MAEViT"},
        neck={"type": "MAEPretrainDecoder", "embed_dim": 768},
        head={"type": "MAEPretrainHead", "norm_pix": True, "loss": loss},
    )


def stock_milan(setting: Setting) -> Work:
    loss = {"type": "CosineSimilarityLoss", "shift_factor": 2.0, "scale_factor": 2.0}
    return _stock(
        setting,
        type="MILAN",
        backbone={"type": "MILANViT"},
        neck={"type": "MILANPretrainDecoder", "embed_dim": 768},
        target_generator={"type": "CLIPGenerator", "tokenizer_path": str(setting.teacher_file)},
        head={"type": "MIMHead", "loss": loss},
    )


def _stock(setting: Setting, **config: Any) -> Work:
    init_default_scope("mmpretrain")
    model = MODELS.build(config)
    model.init_weights()

    def loss_of(pixels: Tensor) -> Tensor:
        return model.loss(normalise(pixels, IMAGENET_MEAN, IMAGENET_STD), None)["loss"]

    return repeated(_adamw_step(model, loss_of, setting.batch_size))


def _adamw_step(
    model: nn.Module, loss_of: Callable[[Tensor], Tensor], batch_size: int
) -> Callable[[], None]:
    model.to(best_device())
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-4, betas=(0.9, 0.95), weight_decay=0.05, fused=True)
    pixels = _random_pixels(batch_size)

    def step() -> None:
        with torch.autocast(pixels.device.type, torch.bfloat16, enabled=has_bf16()):
            loss = loss_of(pixels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _random_pixels(count: int) -> Tensor:
    return torch.randint(256, (count, 3, 224, 224), dtype=torch.uint8, device=best_device())


# Ours.


def ours(config_name: str, setting: Setting, precision: str | None = None) -> Work:
    """Takes the bare step of a shipped config with AdamW, on a batch that is on the device."""
    keep_freed_memory()  # as `cmtmae` and tools/train.py do
    config = _shipped_config(config_name, setting, precision)
    config.optim_wrapper.optimizer.type = "AdamW"
    init_default_scope("mmpretrain")
    model = MODELS.build(config.model).to(best_device())
    optim_wrapper = build_optim_wrapper(model, config.optim_wrapper)
    model.set_teacher_precision(optim_wrapper.bf16)
    centre = model.centres.get("teacher")
    if centre:  # a run measures it before its first step
        centre.is_measured = True

    pixels = _random_pixels(setting.batch_size).contiguous(memory_format=torch.channels_last)
    batches: Iterator[dict] = repeat({"inputs": pixels})
    store_options = config.train_cfg.get("store")
    if store_options:
        runner = SimpleNamespace(bare_model=model, optim_wrapper=optim_wrapper)
        batches = _stored_batches(runner, pixels, store_options)

    def step() -> None:
        model.train_step(next(batches), optim_wrapper)
        if model.momentum_encoder:
            model.momentum_encoder.update(model.backbone)

    return repeated(step)


def _stored_batches(runner: Any, pixels: Tensor, options: dict) -> Iterator[dict]:
    """Returns batches from the rolling store. Each comes after its share of the frozen passes."""
    times_seen = options["times_seen"]
    sampler = StepSampler(len(pixels), len(pixels), times_seen, seed=0)
    store = RollingStore(runner, sampler, **options)
    store.add(0, {"inputs": pixels})

    def batches() -> Iterator[dict]:
        while True:
            store.add(0, {"inputs": pixels[: len(pixels) // times_seen]})
            yield store.batch(1)

    return batches()


def through_runner(setting: Setting) -> Work:
    """Trains stage 2 through the runner on real files, without checkpoints and measurements."""
    keep_freed_memory()
    config = _shipped_config("cmtmae_vit-b_stage2.py", setting)
    config.work_dir = str(setting.scratch / "run")
    config.log_level = "ERROR"
    config.train_dataloader.batch_size = setting.batch_size
    config.train_dataloader.dataset.data_root = str(setting.images)
    config.train_cfg.max_epochs = 1_000_000
    config.default_hooks.pop("monitor")
    config.default_hooks.checkpoint.minutes = math.inf
    config.model.stage1_from = str(setting.scratch)
    runner = build_runner(config)
    runner._has_loaded = True  # random weights stand in for stage 1's

    def work(step_done: Callable[[], None]) -> None:
        runner.register_hook(_AfterEachStep(step_done), "LOWEST")
        runner.train()

    return work


class _AfterEachStep(Hook):
    def __init__(self, call: Callable[[], None]) -> None:
        self.call = call

    def after_train_iter(self, *args: Any, **kwargs: Any) -> None:
        self.call()


def _shipped_config(name: str, setting: Setting, precision: str | None = None) -> Config:
    """Loads a config with the setting's teacher, by default in the baselines' precision."""
    config = load_config(name, {"model.compile_blocks": setting.compile_blocks})
    config.optim_wrapper.precision = precision or ("bf16" if has_bf16() else "fp32")
    if config.model.target_generator:
        config.model.target_generator.pretrained = setting.teacher
    return config
