"""A `load_model` call on a JPEG file, and the bare network's forward pass."""

import shutil
from pathlib import Path

import torch

import cmtmae_mm
from bench.setting import Setting, Work, repeated
from cmtmae_mm.models import CMTMAEViT
from cmtmae_mm.runtime.devices import best_device
from cmtmae_mm.weights.encoder_file import write_encoder
from cmtmae_mm.weights.model_file import read_model
from cmtmae_mm.weights.spec import EncoderWeights

CALLS = 16  # in a step


def _classifier(setting: Setting) -> Path:
    """A ViT-S/14 with `finetune`'s default sizes. Its weights do not matter."""
    if not (folder := setting.scratch / "classifier").exists():
        for index, photo in enumerate(setting.photos(2)):
            (own := folder / "labelled" / str(index)).mkdir(parents=True)
            shutil.copy(photo, own)
        vit, start = CMTMAEViT("deit-small", 224, 14), folder / "start.safetensors"
        write_encoder(start, EncoderWeights(vit.spec(), vit.state_dict()))
        cmtmae_mm.finetune("classify", start, folder / "labelled", work_dir=folder, epochs=1)
    return folder


def network(setting: Setting) -> Work:
    model, spec = cmtmae_mm.load_model(folder := _classifier(setting)), read_model(folder).spec
    assert spec
    images = torch.randn(1, 3, *spec.image_size, device=best_device())
    return repeated(torch.no_grad()(lambda: [model.network(images).cpu() for _ in range(CALLS)]))


def call(setting: Setting) -> Work:
    model, photos = cmtmae_mm.load_model(_classifier(setting)), setting.photos(CALLS)
    return repeated(lambda: [model(photo) for photo in photos])
