"""The inference contenders, all on a ViT-S/14 at 224 px whose weights do not matter."""

import shutil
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
from cmtmae_mm.weights.model_file import read_model
from cmtmae_mm.weights.spec import EncoderWeights

EMBEDDED_IMAGES = 64  # in a step
TIMM_BATCH_SIZE = 32
CALLS = 16  # in a step, with one image each


def timm_loop(setting: Setting) -> Work:
    """Embeds JPEG files with timm and a DataLoader."""
    device = best_device()
    model: Any = timm.create_model(f"local-dir:{_timm_export(setting)}", pretrained=True)
    model.to(device).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))

    def load(paths: list[Path]) -> torch.Tensor:
        return torch.stack([transform(Image.open(path).convert("RGB")) for path in paths])

    photos: Any = setting.photos(EMBEDDED_IMAGES)
    loader = DataLoader(photos, TIMM_BATCH_SIZE, num_workers=loader_workers(), collate_fn=load)

    @torch.inference_mode()
    def step() -> None:
        features = [model.forward_features(images.to(device))[:, 1:].mean(1) for images in loader]
        torch.cat(features).cpu()

    return repeated(step)


def embed(setting: Setting) -> Work:
    """Embeds the same files with `cmtmae_mm.embed`."""
    keep_freed_memory()  # as `cmtmae` does
    encoder = cmtmae_mm.load_encoder(_timm_export(setting))
    photos = setting.photos(EMBEDDED_IMAGES)
    return repeated(lambda: cmtmae_mm.embed(encoder, photos))


def bare_network(setting: Setting) -> Work:
    """Runs a classifier's network on an input that is already on the device."""
    folder = _classifier(setting)
    network = cmtmae_mm.load_model(folder).network
    spec = read_model(folder).spec
    assert spec
    image = torch.randn(1, 3, *spec.image_size, device=best_device())

    @torch.no_grad()
    def step() -> None:
        for _ in range(CALLS):
            network(image).cpu()

    return repeated(step)


def model_call(setting: Setting) -> Work:
    """Calls that classifier, as `load_model` gives it, on one JPEG file at a time."""
    model = cmtmae_mm.load_model(_classifier(setting))
    photos = setting.photos(CALLS)

    def step() -> None:
        for photo in photos:
            model(photo)

    return repeated(step)


def _timm_export(setting: Setting) -> Path:
    folder = setting.scratch / "embedder"
    if not folder.exists():
        cmtmae_mm.export(_encoder_file(setting), "timm", folder)
    return folder


def _classifier(setting: Setting) -> Path:
    """Returns the work folder of a classifier with `finetune`'s default sizes."""
    folder = setting.scratch / "classifier"
    if not folder.exists():
        labelled = folder / "labelled"
        for label, photo in enumerate(setting.photos(2)):
            class_folder = labelled / str(label)
            class_folder.mkdir(parents=True)
            shutil.copy(photo, class_folder)
        cmtmae_mm.finetune("classify", _encoder_file(setting), labelled, work_dir=folder, epochs=1)
    return folder


def _encoder_file(setting: Setting) -> Path:
    file = setting.scratch / "vit-s.safetensors"
    if not file.exists():
        vit = CMTMAEViT("deit-small", img_size=224, patch_size=14)
        write_encoder(file, EncoderWeights(vit.spec(), vit.state_dict()))
    return file
