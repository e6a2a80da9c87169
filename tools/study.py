#!/usr/bin/env python
"""Runs the paper's ablations on a labelled folder. Run it again to resume.

Copies of the command, one for each core or GPU, share the work.
"""

import argparse
import json
import sys
from pathlib import Path

from ablation import summary
from ablation.arms import ABLATIONS, ADAPTING, ARMS, TUNING, stage1_owner
from ablation.runs import run_arm, saved_scores
from ablation.settings import fix_settings
from ablation.split import Folders, hold_out

from cmtmae_mm.auto.sizes import SIZES
from cmtmae_mm.data.labels.class_folders import shared_classes
from cmtmae_mm.data.sources.folders import find_images
from cmtmae_mm.errors import Interrupted, UserError
from cmtmae_mm.runtime.devices import keep_freed_memory
from cmtmae_mm.runtime.locks import FolderInUse, locked
from cmtmae_mm.weights.atomic import write_text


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
    add("--davis", type=folder, help="a DAVIS root, to score the main arms' first seed")
    add("--work-dir", type=folder, default="work_dirs/study")
    add("--arms", nargs="+", choices=ARMS, metavar="ARM", help=", ".join(ARMS))
    add("--seeds", type=int, default=3)
    add("--model", choices=SIZES, default="mini")
    add("--teacher", help="as for `cmtmae pretrain`")
    add("--init", metavar="ENCODER", help="run the adapting arms, from this encoder")
    add("--epochs", type=float, help="of both stages (default: 10, or the adapt recipe's)")
    add("--batch-size", type=int, help="default: 64, or the adapt recipe's")
    add(
        "--crops",
        "--views",
        type=int,
        default=1,
        help="fixed crops an image; 0 runs the teacher every step",
    )
    add("--devices", type=int, default=1)
    study = parser.parse_args()
    if not study.init:
        study.epochs, study.batch_size = study.epochs or 10, study.batch_size or 64
    return study


def run_study(study: argparse.Namespace) -> None:
    with locked(study.work_dir, wait=True):
        settings = fix_settings(study)
        if study.val:
            data = Folders(study.train, study.train, study.val)
        else:
            data = hold_out(study.train, study.tune, study.work_dir / "split")
    shared_classes(find_images(data.train), find_images(data.val))
    arms = study.arms or (ADAPTING if study.init else ABLATIONS if study.val else TUNING)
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
        write_text(study.work_dir / "table.md", summary.tables(results))
        summary.plot(results, study.work_dir / "plot.png")
    print(f"\n{summary.tables(results)}")


if __name__ == "__main__":
    arguments = parse_arguments()
    keep_freed_memory()
    try:
        run_study(arguments)
    except (UserError, Interrupted) as error:
        print(error, file=sys.stderr)
        sys.exit(getattr(error, "exit_code", 2))
