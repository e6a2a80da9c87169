#!/usr/bin/env python
"""Runs the paper's ablations on a labelled folder. Run it again to resume.

Copies of the command, one for each core or GPU, share the work.
"""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ablation import summary
from ablation.arms import ABLATIONS, ADAPTING, ARMS, FROM_MAE, READINGS, TUNING, stage1_owner
from ablation.configs import check_arm
from ablation.folder import Folders, Study, fix_settings, saved_samples, saved_scores, split_images
from ablation.runs import run_arm

from cmtmae_mm.data.sources.folders import find_images
from cmtmae_mm.errors import Interrupted, UserError
from cmtmae_mm.labels.class_folders import shared_classes
from cmtmae_mm.pretraining.sizing import SIZES
from cmtmae_mm.runtime.devices import keep_freed_memory
from cmtmae_mm.runtime.files import write_text
from cmtmae_mm.runtime.locks import FolderInUse, locked

MAE, CLIP = "facebook/vit-mae-base", "ViT-B-16:openai"
MAE_IMAGE_SIZE = 224
EPOCHS, BATCH_SIZE = 10, 64  # unless the adapt recipe chooses them


def main(arguments: Sequence[str] | None = None) -> int:
    study = parse_arguments(arguments)
    keep_freed_memory()
    # The processes of several devices import `ablation.readings` too.
    import_paths = [str(Path(__file__).resolve().parent), os.getenv("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, import_paths))
    try:
        run_study(study)
    except UserError as error:
        print(error, file=sys.stderr)
        return 2
    except Interrupted as stop:
        print(stop, file=sys.stderr)
        return stop.exit_code
    return 0


def parse_arguments(arguments: Sequence[str] | None = None) -> Study:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.from_mae and options.model:
        parser.error("--from-mae takes its model from --init, so leave out --model")
    if options.readings and options.arms:
        parser.error("--readings is a list of arms, so leave out --arms")
    if options.tune and options.images:
        parser.error("--tune gives the number of images, so leave out --images")
    for name in ("image_size", "images", "probe_images"):
        value = getattr(options, name)
        if value is not None and value < 1:
            parser.error(f"--{name.replace('_', '-')} must be above zero")

    study = Study(**{name: value for name, value in vars(options).items() if value is not None})
    if study.from_mae or not study.init:
        study.epochs = study.epochs or EPOCHS
        study.batch_size = study.batch_size or BATCH_SIZE
    if study.from_mae:
        study.init = study.init or MAE
        study.teacher = study.teacher or CLIP
        study.image_size = study.image_size or MAE_IMAGE_SIZE
    return study


def _parser() -> argparse.ArgumentParser:
    def folder(text: str) -> Path:
        return Path(text).resolve()

    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--train", type=folder, required=True, help="class folders to pre-train and probe on")
    scoring = parser.add_mutually_exclusive_group(required=True)
    scoring.add_argument("--val", type=folder, help="class folders to score")
    scoring.add_argument(
        "--tune",
        type=int,
        metavar="N",
        help="run the tuning arms: score half of --train, and pre-train on N images of the rest",
    )
    add("--davis", type=folder, help="a DAVIS root, to score the main arms")
    add("--finetune", action="store_true", help="also score the main arms after fine-tuning")
    add("--work-dir", type=folder, default="work_dirs/study")
    add("--arms", nargs="+", choices=ARMS, metavar="ARM", help=", ".join(ARMS))
    add("--from-mae", action="store_true", help=f"run the arms that continue {MAE} under CLIP")
    add("--readings", action="store_true", help="run other readings of what the paper leaves open")
    add("--seeds", type=int, help=f"default: {Study.seeds}")
    add("--model", choices=SIZES, help=f"default: {Study.model}")
    add("--image-size", type=int, metavar="N", help="default: the model's")
    add("--images", type=int, metavar="N", help="pre-train on this many of --train")
    add("--probe-images", type=int, metavar="N", help="probe on this many of each folder")
    add("--teacher", help="as for `cmtmae pretrain`")
    add("--init", metavar="ENCODER", help="run the adapting arms from it, or --from-mae's")
    add("--epochs", type=float, help=f"of both stages (default: {EPOCHS}, or the adapt recipe's)")
    add("--batch-size", type=int, help=f"default: {BATCH_SIZE}, or the adapt recipe's")
    add("--crops", type=int, help="fixed crops an image; 0 runs the teacher every step")
    add("--devices", type=int)
    return parser


def run_study(study: Study) -> None:
    arms = _chosen_arms(study)
    for name in arms:
        check_arm(name, study)
    with locked(study.work_dir, wait=True):
        settings = fix_settings(study)
        data = split_images(study)
    study = replace(study, has_centred_targets=settings["targets"] == "centred")
    shared_classes(find_images(data.train), find_images(data.val))  # or refuses, before any run
    for seed in range(study.seeds):  # a first seed of every arm comes before any second one
        _run_seed(arms, seed, study, data)
    with locked(study.work_dir, wait=True):
        tables = _write_summary(study.work_dir, settings)
    print(f"\n{tables}")


def _chosen_arms(study: Study) -> list[str]:
    if study.arms:
        return study.arms
    if study.readings:
        return list(READINGS)
    if study.from_mae:
        return list(FROM_MAE)
    if study.init:
        return list(ADAPTING)
    return list(ABLATIONS if study.val else TUNING)


def _run_seed(arms: list[str], seed: int, study: Study, data: Folders) -> None:
    """The arms that share a stage 1 go to whichever copy of the command locks it first."""
    arms_by_owner: dict[str, list[str]] = {}
    for name in arms:
        if seed == 0 or not ARMS[name].one_seed:
            arms_by_owner.setdefault(stage1_owner(name), []).append(name)
    for owner, names in arms_by_owner.items():
        try:
            with locked(study.run_folder(owner, seed)):
                for name in names:
                    run_arm(name, seed, study, data)
        except FolderInUse:
            print(f"Another copy has seed {seed} of {owner}; the table may lack it.")


def _write_summary(work_dir: Path, settings: dict[str, Any]) -> str:
    """Writes the results, the tables and the plot, and returns the tables."""
    results = saved_scores(work_dir)
    content = {"settings": settings, "arms": results}
    write_text(work_dir / "results.json", json.dumps(content, indent=1) + "\n")
    tables = summary.tables(results, saved_samples(work_dir))
    write_text(work_dir / "table.md", tables)
    summary.plot(results, work_dir / "plot.png")
    return tables


if __name__ == "__main__":
    sys.exit(main())
