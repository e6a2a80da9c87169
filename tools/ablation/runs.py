"""Trains and scores one arm with one seed. All of it resumes."""

from argparse import Namespace
from itertools import pairwise
from pathlib import Path

import torch
from mmpretrain.registry import MODELS

from ablation.arms import ARMS, stage1_owner
from cmtmae_mm.data.files import find_images
from cmtmae_mm.engine.launch import train
from cmtmae_mm.engine.plan import Request, plan
from cmtmae_mm.evaluation.davis.run import segment_videos
from cmtmae_mm.evaluation.davis.scores import score_results
from cmtmae_mm.evaluation.probes import probe
from cmtmae_mm.hardware import best_device
from cmtmae_mm.models.encoder import load_encoder
from cmtmae_mm.weights.atomic import write_text
from cmtmae_mm.weights.checkpoints import read_checkpoint
from cmtmae_mm.weights.encoder_file import (
    ENCODER_FILE,
    IMAGENET_MEAN,
    IMAGENET_STD,
    EncoderWeights,
    write_encoder,
)


def run_arm(name: str, seed: int, study: Namespace) -> dict[str, float]:
    folder = _train(name, seed, study)
    encoder = load_encoder(folder).to(best_device())
    scores = probe(encoder, find_images(study.train), find_images(study.val))._asdict()
    if ARMS[name].stages:
        scores["minutes"] = _training_minutes(folder)
    if study.davis and ARMS[name].on_davis and seed == 0:
        segment_videos(encoder, study.davis, folder / "davis")
        scores["davis"] = 100 * score_results(folder / "davis", study.davis)["J&F"]
    return scores


def _train(name: str, seed: int, study: Namespace) -> Path:
    """Returns the folder that holds the encoder."""
    arm = ARMS[name]
    request = Request(
        images=str(study.train),
        model=study.model,
        recipe=arm.recipe,
        teacher=study.teacher,
        epochs=study.epochs,
        batch_size=study.batch_size,
        image_size=None,
        val=None,
        init=None,
        devices=study.devices,
        seed=seed,
    )
    configs = plan(request).stages
    owners = stage1_owner(name), name
    folders = [study.work_dir / owner / f"seed{seed}_stage{n}" for n, owner in enumerate(owners, 1)]
    if arm.stages == 0:
        torch.manual_seed(seed)
        backbone = MODELS.build(configs[0].model.backbone)
        spec = backbone.spec(IMAGENET_MEAN, IMAGENET_STD)
        write_encoder(folders[0] / ENCODER_FILE, EncoderWeights(spec, backbone.state_dict()))
        return folders[0]
    configs[1].model.alpha, configs[1].stage1_from = arm.alpha, str(folders[0])
    for config, folder in zip(configs[: arm.stages], folders, strict=False):
        config.merge_from_dict({f"model.{key}": value for key, value in arm.changes.items()})
        config.work_dir, config.train_cfg.max_epochs = str(folder), study.epochs / arm.stages
        config.train_dataloader.dataset.views = study.views or None
        config.default_hooks.teacher_store.folder = str(study.work_dir / "teacher_store")
        config.default_hooks.pop("monitor")
        if not (folder / ENCODER_FILE).exists():
            write_text(folder.with_suffix(".py"), config.pretty_text)
            train(folder.with_suffix(".py"), study.devices)
    return folder


def _training_minutes(folder: Path) -> float:
    """From the logged speeds of both stages, so that interruptions and the store do not count."""
    run = read_checkpoint(folder).run
    seconds = 0.0
    for before, row in pairwise([{"stage": 0}, *run["history"]]):
        steps = row["step"] - (before["step"] if before["stage"] == row["stage"] else 0)
        seconds += steps * run["settings"]["the images per step"] / row["images_per_second"]
    return seconds / 60
