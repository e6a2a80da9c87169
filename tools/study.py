#!/usr/bin/env python
"""Runs the paper's ablations on a labelled folder. Run it again to resume."""

import argparse
import json
import sys
from pathlib import Path

from ablation import summary
from ablation.arms import ARMS
from ablation.runs import run_arm

from cmtmae_mm.data.files import find_images
from cmtmae_mm.data.labels import shared_classes
from cmtmae_mm.engine.lock import locked
from cmtmae_mm.engine.plan import SIZES
from cmtmae_mm.engine.settings import check_unchanged
from cmtmae_mm.errors import Interrupted, UserError
from cmtmae_mm.hardware import keep_freed_memory
from cmtmae_mm.weights.atomic import write_text

FIXED = ("model", "teacher", "epochs", "batch_size", "views")


def parse_arguments() -> argparse.Namespace:
    def folder(text: str) -> Path:
        return Path(text).resolve()

    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--train", type=folder, required=True, help="class folders to pre-train and probe on")
    add("--val", type=folder, required=True, help="class folders to score")
    add("--davis", type=folder, help="a DAVIS root, to score the main arms' first seed")
    add("--work-dir", type=folder, default="work_dirs/study")
    add("--arms", nargs="+", choices=ARMS, default=list(ARMS), metavar="ARM", help=", ".join(ARMS))
    add("--seeds", type=int, default=3)
    add("--model", choices=SIZES, default="mini")
    add("--teacher", help="as for `cmtmae pretrain`")
    add("--epochs", type=float, default=10, help="of both stages together")
    add("--batch-size", type=int, default=64)
    add("--views", type=int, default=1, help="fixed crops an image; 0 runs the teacher every step")
    add("--devices", type=int, default=1)
    return parser.parse_args()


def run_study(study: argparse.Namespace) -> None:
    shared_classes(find_images(study.train), find_images(study.val))
    file = study.work_dir / "results.json"
    settings = {f"--{name.replace('_', '-')}": getattr(study, name) for name in FIXED}
    settings |= {
        f"--{name}": find_images(getattr(study, name)).fingerprint() for name in ("train", "val")
    }
    saved = json.loads(file.read_bytes()) if file.exists() else {"settings": settings, "arms": {}}
    check_unchanged(saved["settings"], settings, study.work_dir)
    for seed in range(study.seeds):  # a first seed of every arm comes before any second one
        for name in study.arms:
            if len(saved["arms"].get(name, [])) == seed and not (seed and ARMS[name].one_seed):
                print(f"\n{name}, seed {seed}", flush=True)
                scores = run_arm(name, seed, study)
                saved["arms"].setdefault(name, []).append(scores)
                write_text(file, json.dumps(saved, indent=1))
    results = {name: saved["arms"][name] for name in ARMS if name in saved["arms"]}
    write_text(study.work_dir / "table.md", summary.table(results))
    summary.plot(results, study.work_dir / "plot.png")
    print(f"\n{summary.table(results)}")


if __name__ == "__main__":
    arguments = parse_arguments()
    keep_freed_memory()
    try:
        with locked(arguments.work_dir):
            run_study(arguments)
    except (UserError, Interrupted) as error:
        print(error, file=sys.stderr)
        sys.exit(getattr(error, "exit_code", 2))
