"""Trains and scores one arm with one seed. All of it resumes."""

import statistics
from itertools import groupby
from pathlib import Path

import torch
from mmengine.config import Config
from mmpretrain.registry import MODELS

from ablation.arms import ARMS
from ablation.configs import stages_of
from ablation.folder import Folders, Samples, Study, read_scores, save_scores
from ablation.scores import davis_samples, finetuned_samples, probe_samples
from cmtmae_mm.compat.text_files import config_text
from cmtmae_mm.engine.launch import train
from cmtmae_mm.models.encoder import load_encoder
from cmtmae_mm.runtime.devices import best_device
from cmtmae_mm.runtime.files import write_text
from cmtmae_mm.runtime.locks import locked
from cmtmae_mm.weights.checkpoints import Record, read_checkpoint
from cmtmae_mm.weights.encoder_file import ENCODER_FILE, write_encoder
from cmtmae_mm.weights.spec import EncoderWeights

DAVIS_PATCH = 16  # with smaller patches, the frames shrink to as many tokens


def run_arm(name: str, seed: int, study: Study, data: Folders) -> None:
    """Adds what is missing to the run's scores."""
    arm, run = ARMS[name], study.run_folder(name, seed)
    scores = read_scores(run)
    lacks_probes = not scores
    lacks_davis = study.davis and arm.is_main and "davis" not in scores
    lacks_finetuning = study.finetune and arm.is_main and "finetuned" not in scores
    if not (lacks_probes or lacks_davis or lacks_finetuning):
        return
    for needed in filter(None, (arm.training.start, arm.training.teacher)):
        with locked(study.run_folder(needed, seed), wait=True):
            run_arm(needed, seed, study, data)

    print(f"\n{name}, seed {seed}", flush=True)
    source = _train(name, seed, study, data.pretrain)
    encoder = load_encoder(source, study.image_size).to(best_device())
    if lacks_probes:
        time = {}
        if arm.training.stages:
            time["minutes"] = training_minutes(read_checkpoint(Path(source)).record)
        samples = probe_samples(encoder, data, study.probe_images)
        save_scores(run, time | _means(samples), samples)
    if lacks_davis and study.davis:
        # A study with uncentred targets has scored the frames at their full size.
        shrink = min(1, encoder.spec.patch_size / DAVIS_PATCH) if study.has_centred_targets else 1
        samples = davis_samples(encoder, study.davis, run / "davis", shrink)
        save_scores(run, _means(samples), samples)
    if lacks_finetuning:
        samples = finetuned_samples(encoder, data, seed)
        save_scores(run, _means(samples), samples)


def training_minutes(record: Record) -> float:
    """Counts each stage at its median logged speed, which leaves out pauses and the store."""
    seconds = 0.0
    for _, stage in groupby(record.history, lambda row: row["stage"]):
        rows = list(stage)
        speed = statistics.median(row["images_per_second"] for row in rows)
        seconds += rows[-1]["step"] * record.settings["images_per_step"] / speed
    return seconds / 60


def _means(samples: Samples) -> dict[str, float]:
    return {score: statistics.fmean(values) for score, values in samples.items()}


def _train(name: str, seed: int, study: Study, images: Path) -> str:
    """Runs the arm's unfinished stages, and returns its ENCODER."""
    training = ARMS[name].training
    if training.recipe == "teacher":
        return str(study.teacher)
    configs = stages_of(name, seed, study, images)
    if training.stages == 0:
        _write_untrained_encoder(configs[0])
        return configs[0].work_dir
    for config in configs[: training.stages]:
        folder = Path(config.work_dir)
        if not (folder / ENCODER_FILE).exists():
            config_file = folder.with_suffix(".py")
            write_text(config_file, config_text(config))
            train(config_file, study.devices)
    return str(folder)


def _write_untrained_encoder(config: Config) -> None:
    torch.manual_seed(config.randomness.seed)
    backbone = MODELS.build(config.model.backbone)
    backbone.init_weights()
    mean, std = MODELS.build(config.model.data_preprocessor).statistics
    weights = EncoderWeights(backbone.spec(mean, std), backbone.state_dict())
    write_encoder(Path(config.work_dir, ENCODER_FILE), weights)
