"""Trains and scores one arm with one seed. All of it resumes."""

import json
import statistics
from argparse import Namespace
from itertools import groupby
from pathlib import Path

import torch
from mmengine.config import Config
from mmpretrain.registry import MODELS

from ablation.arms import ARMS, stage1_owner
from ablation.claims import Results
from ablation.split import Folders
from cmtmae_mm.auto.plan import plan
from cmtmae_mm.auto.request import Request
from cmtmae_mm.auto.sizes import SIZES, shipped_config
from cmtmae_mm.data.sources.folders import find_images
from cmtmae_mm.engine.launch import train
from cmtmae_mm.engine.settings import migrated
from cmtmae_mm.errors import UserError
from cmtmae_mm.evaluation.davis.run import segment_videos
from cmtmae_mm.evaluation.davis.scores import score_results
from cmtmae_mm.evaluation.probes import probe
from cmtmae_mm.models.encoder import load_encoder
from cmtmae_mm.runtime.devices import best_device
from cmtmae_mm.weights.atomic import write_text
from cmtmae_mm.weights.checkpoints import read_checkpoint
from cmtmae_mm.weights.encoder_file import ENCODER_FILE, write_encoder
from cmtmae_mm.weights.spec import EncoderWeights


def run_arm(name: str, seed: int, study: Namespace, data: Folders) -> None:
    """Adds what is missing to the run's `scores.json`."""
    arm, file = ARMS[name], study.work_dir / name / f"seed{seed}" / "scores.json"
    scores = json.loads(file.read_bytes()) if file.exists() else {}
    on_davis = study.davis and arm.on_davis and seed == 0 and "davis" not in scores
    if scores and not on_davis:
        return
    print(f"\n{name}, seed {seed}", flush=True)
    folder = _train(_stages(name, seed, study, data.pretrain), arm.training.stages, study.devices)
    encoder = load_encoder(folder).to(best_device())
    if not scores:
        probed = probe(encoder, find_images(data.train), find_images(data.val))
        scores = {"knn": probed.knn, "linear": probed.linear}
        if arm.training.stages:
            scores["minutes"] = training_minutes(read_checkpoint(folder).run)
        write_text(file, json.dumps(scores))
    if on_davis:
        segment_videos(encoder, study.davis, file.with_name("davis"))
        scores["davis"] = 100 * score_results(file.with_name("davis"), study.davis)["J&F"]
        write_text(file, json.dumps(scores))


def saved_scores(work_dir: Path) -> Results:
    files = {name: sorted(work_dir.glob(f"{name}/seed*/scores.json")) for name in ARMS}
    return {name: [json.loads(f.read_bytes()) for f in files[name]] for name in ARMS if files[name]}


def training_minutes(run: dict) -> float:
    """At each stage's median logged speed, so that pauses and the teacher's store do not count."""
    seconds = 0.0
    for _, stage in groupby(run["history"], lambda row: row["stage"]):
        rows = list(stage)
        speed = statistics.median(row["images_per_second"] for row in rows)
        seconds += rows[-1]["step"] * migrated(run["settings"])["images_per_step"] / speed
    return seconds / 60


def _stages(name: str, seed: int, study: Namespace, images: Path) -> list[Config]:
    training = ARMS[name].training
    adapts = training.recipe == "adapt"  # its defaults are what is studied
    if adapts != bool(study.init):
        raise UserError(f"The arm {name} {'needs' if adapts else 'takes no'} --init.")
    epochs, batch = study.epochs, study.batch_size
    request = Request(
        images=str(images),
        model=None if adapts else study.model,
        recipe=training.recipe,
        teacher=study.teacher,
        epochs=epochs and epochs * training.length,
        batch_size=batch and round(batch * training.batch),
        image_size=None,
        val=None,
        init=study.init,
        devices=study.devices,
        seed=seed,
    )
    first, second = plan(request, study.work_dir).stages
    first.work_dir = str(study.work_dir / stage1_owner(name) / f"seed{seed}/stage1")
    second.work_dir = str(study.work_dir / name / f"seed{seed}/stage2")
    second.model.alpha, second.model.stage1_from = ARMS[name].alpha, first.work_dir
    for config in (first, second):
        config.merge_from_dict({f"model.{key}": value for key, value in training.model.items()})
        config.train_cfg.max_epochs *= 2 / max(1, training.stages)
        config.merge_from_dict(dict(training.config))
        config.optim_wrapper.optimizer.lr *= training.lr
        if not adapts:
            config.train_dataloader.dataset.crops_per_image = training.crops or study.crops or None
        if training.recipe == "fast":  # its loss alone, on the other arms' crops and optimiser
            paper = shipped_config(SIZES[study.model], 1, "paper").optim_wrapper.optimizer
            config.optim_wrapper.optimizer = {**paper, "lr": paper.lr * training.lr}
            del config.train_cfg.store
        config.default_hooks.teacher_store.folder = str(study.work_dir / "teacher_store")
        config.default_hooks.pop("monitor")
    return [first, second]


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
            write_text(folder.with_suffix(".py"), config.pretty_text)
            train(folder.with_suffix(".py"), devices)
    return folder
