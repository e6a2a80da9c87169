"""`embed`, and a plain timm loop with a DataLoader, on the same ViT-S/14 and files."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import timm
import torch
from PIL import Image
from torch.utils.data import DataLoader

import cmtmae_mm
from bench.setting import Setting, Work, repeated
from cmtmae_mm.models import CMTMAEViT
from cmtmae_mm.runtime.devices import best_device, keep_freed_memory
from cmtmae_mm.runtime.workers import loader_workers
from cmtmae_mm.weights.encoder_file import write_encoder
from cmtmae_mm.weights.spec import EncoderWeights

IMAGES, BATCH = 64, 32


def _exported(setting: Setting) -> Path:
    """In timm's form, which both read. Its weights do not matter."""
    if not (folder := setting.scratch / "embedder").exists():
        vit, file = CMTMAEViT("deit-small", 224, 14), setting.scratch / "embedder.safetensors"
        write_encoder(file, EncoderWeights(vit.spec(), vit.state_dict()))
        cmtmae_mm.export(file, "timm", folder)
    return folder


def plain(setting: Setting) -> Work:
    model: Any = timm.create_model(f"local-dir:{_exported(setting)}", pretrained=True)
    model.to(device := best_device()).eval()
    transform: Callable = timm.data.create_transform(**timm.data.resolve_model_data_config(model))

    def load(paths: list[Path]) -> torch.Tensor:
        return torch.stack([transform(Image.open(path).convert("RGB")) for path in paths])

    photos: Any = setting.photos(IMAGES)
    loader = DataLoader(photos, BATCH, num_workers=loader_workers(), collate_fn=load)

    @torch.inference_mode()
    def step() -> None:
        torch.cat([model.forward_features(x.to(device))[:, 1:].mean(1) for x in loader]).cpu()

    return repeated(step)


def ours(setting: Setting) -> Work:
    keep_freed_memory()  # as `cmtmae` does
    encoder, photos = cmtmae_mm.load_encoder(_exported(setting)), setting.photos(IMAGES)
    return repeated(lambda: cmtmae_mm.embed(encoder, photos))
