"""The benchmark configs around a tiny encoder, for runs of a fraction of a second."""

import copy

import pytest
import torch
from PIL import Image

from cmtmae_mm.engine.config import load_config
from cmtmae_mm.models import CMTMAEViT
from cmtmae_mm.weights.encoder_file import write_encoder
from cmtmae_mm.weights.spec import IMAGENET_MEAN, IMAGENET_STD, EncoderWeights
from tests.support import ARCH

WIDTH = ARCH["embed_dims"]
FOUR_BLOCKS = ARCH | dict(num_layers=4)  # UPerNet reads four
CLASSIFIER = {
    "model.backbone.img_size": 16,
    "model.head.in_channels": WIDTH,
    "train_dataloader.batch_size": 2,
    "train_dataloader.dataset.pipeline.1.scale": 16,
    "val_dataloader.dataset.pipeline.2.crop_size": 16,
    "test_dataloader.dataset.pipeline.2.crop_size": 16,
    "train_cfg.max_epochs": 1,
}
SHRINKING = {
    "linear_vit-mini_imagenette": CLASSIFIER | {"model.neck.input_features": WIDTH},
    "finetune_vit-mini_imagenette": CLASSIFIER,
    "mask-rcnn_vit-mini_coco": {
        "model.neck.in_channels": WIDTH,
        "model.train_cfg.rcnn.sampler.num": 8,
        "model.test_cfg": dict(rpn=dict(max_per_img=4), rcnn=dict(score_thr=0.0, max_per_img=2)),
        "train_dataloader.dataset.pipeline.3.scale": (64, 64),
        "val_dataloader.dataset.pipeline.1.scale": (64, 64),
        "train_cfg.max_iters": 1,
    },
    "upernet_vit-mini_ade20k": {
        "model.neck.embed_dim": WIDTH,
        "model.decode_head": dict(in_channels=[WIDTH] * 4, channels=8),
        "model.auxiliary_head": dict(in_channels=WIDTH, channels=8),
        "model.data_preprocessor.size": (32, 32),
        "train_dataloader.dataset.pipeline.3.crop_size": (32, 32),
        "train_cfg.max_iters": 1,
    },
}
LIBRARIES = {"mask-rcnn": "mmdet", "upernet": "mmseg"}


def tiny_config(task, data, folder, options=None):
    """The task's mini config, which reads `data` and keeps its encoder and its run in `folder`."""
    pytest.importorskip(LIBRARIES.get(task, "mmpretrain"))
    encoder = folder / "encoder.safetensors"
    if not encoder.exists():
        torch.manual_seed(0)
        vit = CMTMAEViT(FOUR_BLOCKS, 16, 8)
        spec = vit.spec(IMAGENET_MEAN, IMAGENET_STD)
        write_encoder(encoder, EncoderWeights(spec, vit.state_dict()))
    name = next(name for name in SHRINKING if name.startswith(task))
    config = load_config(f"benchmarks/{name}.py", {"data_root": str(data)})
    config.model.backbone.arch = FOUR_BLOCKS
    config.model.backbone.init_cfg.checkpoint = str(encoder)
    config.optim_wrapper.precision = "fp32"
    config.work_dir = str(folder / "run")
    for key, value in (*SHRINKING[name].items(), *(options or {}).items()):
        config.merge_from_dict({key: copy.deepcopy(value)})  # merging takes `_delete_` out
    return config


def class_folders(root, names, copies=2):
    """`train` and `val`, in which the images of the i-th class have the grey level 20 * i."""
    for split in ("train", "val"):
        for index, name in enumerate(names):
            (root / split / name).mkdir(parents=True)
            for number in range(copies):
                Image.new("RGB", (24, 24), (20 * index,) * 3).save(
                    root / split / name / f"{number}.png"
                )
    return root
