#!/usr/bin/env python
"""Runs the paper's ablations on a labelled folder. Run it again to resume.

Copies of the command, one for each core or GPU, share the work.
"""

import argparse
import json
import os
import sys
from pathlib import Path

from ablation import summary
from ablation.arms import (
    ABLATIONS,
    ADAPTING,
    ARMS,
    FROM_MAE,
    READINGS,
    TUNING,
    key_of,
    shown,
    stage1_owner,
)
from ablation.configs import check_arm
from ablation.runs import run_arm, saved_samples, saved_scores
from ablation.settings import fix_settings
from ablation.split import Folders, hold_out, link

from cmtmae_mm.data.sources.folders import find_images
from cmtmae_mm.errors import Interrupted, UserError
from cmtmae_mm.labels.class_folders import shared_classes
from cmtmae_mm.pretraining.recipes import SIZES
from cmtmae_mm.runtime.devices import keep_freed_memory
from cmtmae_mm.runtime.files import write_text
from cmtmae_mm.runtime.locks import FolderInUse, locked

MAE, CLIP = "facebook/vit-mae-base", "ViT-B-16:openai"


def parse_arguments() -> argparse.Namespace:
    def folder(text: str) -> Path:
        return Path(text).resolve()

    parser = argparse.ArgumentParser(description=__doc__)
    add, add_scoring = parser.add_argument, parser.add_mutually_exclusive_group(required=True)
    add("--train", type=folder, required=True, help="class folders to pre-train and probe on")
    add_scoring.add_argument("--val", type=folder, help="class folders to score")
    add_scoring.add_argument(
        "--tune",
        type=int,
        metavar="N",
        help="run the tuning arms: score half of --train, and pre-train on N images of the rest",
    )
    add("--davis", type=folder, help="a DAVIS root, to score the main arms")
    add("--finetune", action="store_true", help="also score the main arms after fine-tuning")
    add("--work-dir", type=folder, default="work_dirs/study")
    add("--arms", nargs="+", type=key_of, choices=ARMS, metavar="ARM", help=shown(", ".join(ARMS)))
    add("--from-mae", action="store_true", help=f"run the arms that continue {MAE} under CLIP")
    add("--readings", action="store_true", help="run other readings of what the paper leaves open")
    add("--seeds", type=int, default=3)
    add("--model", choices=SIZES, help="default: mini")
    add("--image-size", type=int, metavar="N", help="default: the model's")
    add("--images", type=int, metavar="N", help="pre-train on this many of --train")
    add("--probe-images", type=int, metavar="N", help="probe on this many of each folder")
    add("--teacher", help="as for `cmtmae pretrain`")
    add("--init", metavar="ENCODER", help="run the adapting arms from it, or --from-mae's")
    add("--epochs", type=float, help="of both stages (default: 10, or the adapt recipe's)")
    add("--batch-size", type=int, help="default: 64, or the adapt recipe's")
    add(
        "--crops",
        type=int,
        default=1,
        help="fixed crops an image; 0 runs the teacher every step",
    )
    add("--devices", type=int, default=1)
    study = parser.parse_args()
    if study.from_mae and study.model:
        parser.error("--from-mae takes its model from --init, so leave out --model")
    if study.readings and study.arms:
        parser.error("--readings is a list of arms, so leave out --arms")
    if study.tune and study.images:
        parser.error("--tune gives the number of images, so leave out --images")
    for name in ("image_size", "images", "probe_images"):
        if (value := getattr(study, name)) is not None and value < 1:
            parser.error(f"--{name.replace('_', '-')} must be above zero")
    if study.from_mae or not study.init:
        study.epochs, study.batch_size = study.epochs or 10, study.batch_size or 64
    if study.from_mae:
        study.init, study.teacher = study.init or MAE, study.teacher or CLIP
        study.image_size = study.image_size or 224
    study.model = study.model or "mini"
    return study


def chosen_arms(study: argparse.Namespace) -> list[str]:
    groups = (
        *((study.arms, study.arms), (study.readings, READINGS), (study.from_mae, FROM_MAE)),
        *((study.init, ADAPTING), (study.val, ABLATIONS), (study.tune is not None, TUNING)),
    )
    arms = next(list(group) for wanted, group in groups if wanted)
    for name in arms:
        check_arm(name, study)
    return arms


def run_study(study: argparse.Namespace) -> None:
    arms = chosen_arms(study)
    with locked(study.work_dir, wait=True):
        settings = fix_settings(study)
        if study.val:
            some = study.images and find_images(study.train).spread(study.images)
            images = link(some, study.work_dir / "split/pretrain") if some else study.train
            data = Folders(images, study.train, study.val)
        else:
            data = hold_out(study.train, study.tune, study.work_dir / "split")
    shared_classes(find_images(data.train), find_images(data.val))
    for seed in range(study.seeds):  # a first seed of every arm comes before any second one
        wanted = [name for name in arms if not (seed and ARMS[name].one_seed)]
        for owner in dict.fromkeys(map(stage1_owner, wanted)):
            try:
                with locked(study.work_dir / owner / f"seed{seed}"):
                    for name in (name for name in wanted if stage1_owner(name) == owner):
                        run_arm(name, seed, study, data)
            except FolderInUse:
                print(f"Another copy has seed {seed} of {owner}; the table may lack it.")
    with locked(study.work_dir, wait=True):
        results = saved_scores(study.work_dir)
        raw = {"settings": settings, "arms": results}
        write_text(study.work_dir / "results.json", json.dumps(raw, indent=1) + "\n")
        tables = summary.tables(results, saved_samples(study.work_dir))
        write_text(study.work_dir / "table.md", tables)
        summary.plot(results, study.work_dir / "plot.png")
    print(f"\n{tables}")


if __name__ == "__main__":
    arguments = parse_arguments()
    keep_freed_memory()
    # The processes of several devices import `ablation.readings` too.
    os.environ["PYTHONPATH"] = os.pathsep.join(
        [sys.path[0], *filter(None, [os.getenv("PYTHONPATH")])]
    )
    try:
        run_study(arguments)
    except (UserError, Interrupted) as error:
        print(error, file=sys.stderr)
        sys.exit(getattr(error, "exit_code", 2))
