"""The training contenders: whole optimiser steps at ViT-B/16 and 224 px."""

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


def _pixels(count: int) -> Tensor:
    return torch.randint(256, (count, 3, 224, 224), dtype=torch.uint8, device=best_device())


def _eager(model: nn.Module, loss: Callable[[Tensor], Tensor], setting: Setting) -> Callable:
    trained = [p for p in model.to(best_device()).parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-4, (0.9, 0.95), weight_decay=0.05, fused=True)
    pixels = _pixels(setting.batch_size)

    def step() -> None:
        with torch.autocast(pixels.device.type, torch.bfloat16, enabled=has_bf16()):
            value = loss(pixels)
        value.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def plain(setting: Setting) -> Work:
    model = PlainStage2(setting.teacher, {"arch": "b"}, {})
    train = _eager(model, model, setting)

    def step() -> None:
        train()
        model.update_average()

    return repeated(step)


def _stock(setting: Setting, **config: Any) -> Work:
    init_default_scope("mmpretrain")
    model = MODELS.build(config)
    model.init_weights()

    def loss(pixels: Tensor) -> Tensor:
        return model.loss(normalise(pixels, IMAGENET_MEAN, IMAGENET_STD), None)["loss"]

    return repeated(_eager(model, loss, setting))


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


def _config(name: str, setting: Setting, precision: str | None = None) -> Config:
    """By default in the other contenders' precision."""
    config = load_config(name, {"model.compile_blocks": setting.compile_blocks})
    config.optim_wrapper.precision = precision or ("bf16" if has_bf16() else "fp32")
    if config.model.target_generator:
        config.model.target_generator.pretrained = setting.teacher
    return config


def ours(name: str, setting: Setting, precision: str | None = None) -> Work:
    """The bare step of a shipped config with AdamW, on a batch that is already on the device."""
    keep_freed_memory()  # as `cmtmae` and tools/train.py do
    config = _config(name, setting, precision)
    config.optim_wrapper.optimizer.type = "AdamW"
    init_default_scope("mmpretrain")
    model = MODELS.build(config.model).to(best_device())
    optimizer = build_optim_wrapper(model, config.optim_wrapper)
    model.set_teacher_precision(optimizer.bf16)
    pixels = _pixels(setting.batch_size).contiguous(memory_format=torch.channels_last)
    if centre := model.centres.get("teacher"):  # a run measures it before its first step
        centre.is_measured = True
    owner = SimpleNamespace(bare_model=model, optim_wrapper=optimizer)
    store = config.train_cfg.get("store")
    batches = _stored(owner, pixels, store) if store else repeat({"inputs": pixels})

    def step() -> None:
        model.train_step(next(batches), optimizer)
        if model.momentum_encoder:
            model.momentum_encoder.update(model.backbone)

    return repeated(step)


def _stored(runner: Any, pixels: Tensor, options: dict) -> Iterator[dict]:
    """Each batch comes from the rolling store, after its share of the frozen passes."""
    sampler = StepSampler(len(pixels), len(pixels), options["times_seen"], seed=0)
    store = RollingStore(runner, sampler, **options)
    store.add(0, {"inputs": pixels})

    def next_batch() -> dict:
        store.add(0, {"inputs": pixels[: len(pixels) // options["times_seen"]]})
        return store.batch(1)

    return (next_batch() for _ in repeat(None))


class _StepDone(Hook):
    def __init__(self, call: Callable[[], None]) -> None:
        self.after_train_iter = lambda *args, **kwargs: call()


def runner(setting: Setting) -> Work:
    """Stage 2 through the Runner with real files, between its checkpoints and measurements."""
    keep_freed_memory()
    config = _config("cmtmae_vit-b_stage2.py", setting)
    config.work_dir, config.log_level = str(setting.scratch / "run"), "ERROR"
    config.train_dataloader.batch_size = setting.batch_size
    config.train_dataloader.dataset.data_root = str(setting.images)
    config.train_cfg.max_epochs = 1_000_000
    config.default_hooks.pop("monitor")
    config.default_hooks.checkpoint.minutes = float("inf")
    config.model.stage1_from = str(setting.scratch)
    built = build_runner(config)
    built._has_loaded = True  # random weights stand in for stage 1's

    def work(step_done: Callable[[], None]) -> None:
        built.register_hook(_StepDone(step_done), "LOWEST")
        built.train()

    return work
