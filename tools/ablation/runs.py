"""Trains and scores one arm with one seed. All of it resumes."""

import json
import statistics
from argparse import Namespace
from itertools import groupby
from pathlib import Path

import torch
from mmengine.config import Config
from mmpretrain.registry import MODELS

from ablation.arms import ARMS, shown
from ablation.claims import Results
from ablation.configs import stages_of
from ablation.scores import Samples, davis_samples, finetuned_samples, probe_samples
from ablation.split import Folders
from cmtmae_mm.compat.text_files import config_text
from cmtmae_mm.engine.launch import train
from cmtmae_mm.models.encoder import load_encoder
from cmtmae_mm.runtime.devices import best_device
from cmtmae_mm.runtime.files import write_text
from cmtmae_mm.runtime.locks import locked
from cmtmae_mm.weights.checkpoints import Record, read_checkpoint
from cmtmae_mm.weights.encoder_file import ENCODER_FILE, write_encoder
from cmtmae_mm.weights.spec import EncoderWeights

SCORES_FILE, SAMPLES_FILE = "scores.json", "samples.json"
DAVIS_PATCH = 16  # with smaller patches, the frames shrink to as many tokens


def run_arm(name: str, seed: int, study: Namespace, data: Folders) -> None:
    """Adds what is missing to the run's scores."""
    arm, run = ARMS[name], study.work_dir / name / f"seed{seed}"
    scores = _read(run / SCORES_FILE)
    on_davis = study.davis and arm.is_main and "davis" not in scores
    fine_tunes = study.finetune and arm.is_main and "finetuned" not in scores
    if scores and not on_davis and not fine_tunes:
        return
    for needed in filter(None, (arm.training.start, arm.training.teacher)):
        with locked(study.work_dir / needed / f"seed{seed}", wait=True):
            run_arm(needed, seed, study, data)
    print(f"\n{shown(name)}, seed {seed}", flush=True)
    if arm.training.recipe == "teacher":
        source = study.teacher
    else:
        stages = stages_of(name, seed, study, data.pretrain)
        source = _train(stages, arm.training.stages, study.devices)
    encoder = load_encoder(source, study.image_size).to(best_device())
    if not scores:
        if arm.training.stages:
            scores["minutes"] = training_minutes(read_checkpoint(source).record)
        _add(probe_samples(encoder, data, study.probe_images), scores, run)
    if on_davis:
        shrink = 1 if study.has_old_targets else min(1, encoder.spec.patch_size / DAVIS_PATCH)
        _add(davis_samples(encoder, study.davis, run / "davis", shrink), scores, run)
    if fine_tunes:
        _add(finetuned_samples(encoder, data, seed), scores, run)


def _add(samples: Samples, scores: dict[str, float], run: Path) -> None:
    scores |= {score: statistics.fmean(values) for score, values in samples.items()}
    write_text(run / SAMPLES_FILE, json.dumps(_read(run / SAMPLES_FILE) | samples))
    write_text(run / SCORES_FILE, json.dumps(scores))


def _read(file: Path) -> dict:
    return json.loads(file.read_bytes()) if file.exists() else {}


def saved_scores(work_dir: Path) -> Results:
    files = {name: sorted(work_dir.glob(f"{name}/seed*/{SCORES_FILE}")) for name in ARMS}
    return {name: list(map(_read, files[name])) for name in ARMS if files[name]}


def saved_samples(work_dir: Path) -> dict[str, Samples]:
    """Of each arm's first seed."""
    return {name: own for name in ARMS if (own := _read(work_dir / name / "seed0" / SAMPLES_FILE))}


def training_minutes(run: Record) -> float:
    """At each stage's median logged speed, so that pauses and the teacher's store do not count."""
    seconds = 0.0
    for _, stage in groupby(run.history, lambda row: row["stage"]):
        rows = list(stage)
        speed = statistics.median(row["images_per_second"] for row in rows)
        seconds += rows[-1]["step"] * run.settings["images_per_step"] / speed
    return seconds / 60


def _train(configs: list[Config], stages: int, devices: int) -> Path:
    """Returns the folder that holds the encoder."""
    folder = Path(configs[0].work_dir)
    if stages == 0:
        torch.manual_seed(configs[0].randomness.seed)
        backbone = MODELS.build(configs[0].model.backbone)
        backbone.init_weights()
        spec = backbone.spec(*MODELS.build(configs[0].model.data_preprocessor).statistics)
        write_encoder(folder / ENCODER_FILE, EncoderWeights(spec, backbone.state_dict()))
    for config in configs[:stages]:
        folder = Path(config.work_dir)
        if not (folder / ENCODER_FILE).exists():
            write_text(folder.with_suffix(".py"), config_text(config))
            train(folder.with_suffix(".py"), devices)
    return folder
